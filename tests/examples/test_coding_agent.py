import pickle

import pytest

from enfold import AssistantMessage
from enfold.testing import ScriptedModel
from support.agents import assert_valid, call, results, texts
from support.files import make
from support.shell import needs_bubblewrap

pytestmark = [pytest.mark.anyio, needs_bubblewrap]

PROJECT = {
    "lib/sum.sh": "add() { echo $(($1 - $2)); }\n",
    "test.sh": '. lib/sum.sh; [ "$(add 2 3)" = 5 ] && echo passed\n',
}


def todos(status):
    return call("write_todos", todos=[{"content": "Fix add", "status": status}])


def fixing():
    return ScriptedModel(
        [
            todos("in_progress"),
            [call("shell", "1", command="sh test.sh"), call("grep_search", "2", pattern=r"add\(")],
            [
                call("edit_file", "1", file_path="lib/sum.sh", old_string="-", new_string="+"),
                call("shell", "2", command="sh test.sh"),
            ],
            call("task", description="Review lib/sum.sh", subagent_type="reviewer"),
            call("read_file", file_path="lib/sum.sh"),  # the reviewer's two replies
            "No faults.",
            todos("completed"),
            "Fixed the sign.",
        ]
    )


async def test_it_fixes_a_failing_test_and_has_it_reviewed(example, tmp_path):
    names, model = example("coding_agent.py"), fixing()
    await names["work"](names["build_agent"](model, make(tmp_path, PROJECT)), "Fix the test")
    history, review = model.requests[-1].messages, model.requests[5]
    _, failed, found, _, passed, verdict, _ = texts(results(history))
    assert [failed, found, passed, verdict] == [
        "[exit code 1]",
        "lib/sum.sh",
        "passed",
        "No faults.",
    ]
    assert "$1 + $2" in review.messages[-1].text
    assert {tool.name for tool in review.tools} == {"ls", "read_file", "glob_search", "grep_search"}
    assert_valid(history)


async def test_it_can_be_sent_to_another_process(example, tmp_path):
    agent = example("coding_agent.py")["build_agent"](fixing(), make(tmp_path, PROJECT))
    result = await pickle.loads(pickle.dumps(agent)).run("Fix the test")
    assert "passed" in texts(results(result.messages))


def test_the_script_reports_as_it_works(example, tmp_path, monkeypatch, capsys):
    model = fixing()
    monkeypatch.setattr("enfold.agent.resolve_model", lambda name: model)
    example("coding_agent.py", "--model", "any", make(tmp_path, PROJECT), "Fix the test")
    printed = capsys.readouterr().out
    assert "* shell {'command': 'sh test.sh'}\n" in printed
    assert printed.endswith("Fixed the sign.\n[completed] Fix add\n")
    assert "+" in (tmp_path / "lib/sum.sh").read_text()


def test_the_script_fails_when_the_reply_is_cut_off(example, tmp_path, monkeypatch):
    model = ScriptedModel([AssistantMessage("I have", finish_reason="length")])
    monkeypatch.setattr("enfold.agent.resolve_model", lambda name: model)
    with pytest.raises(SystemExit, match="not finished: length"):
        example("coding_agent.py", "--model", "any", tmp_path, "Fix the test")
