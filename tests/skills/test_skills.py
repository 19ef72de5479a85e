import os
import pickle

import pytest

from enfold import Agent
from enfold.stores import SQLiteStore
from enfold.testing import ScriptedModel
from enfold_middleware import PII, Cache, HumanInTheLoop, Skills, TrimMessages
from support.agents import call, results, scripted

pytestmark = pytest.mark.anyio

REFUNDS = (
    "---\nname: refunds\ndescription: Refund a café order.\n---\n\nAsk for the number.\nBe kind.\n"
)
LOAD = call("load_skill").replace(args={"name": "refunds"})


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def skill(name, description="Does things.", more=""):
    return f"---\nname: {name}\ndescription: {description}\n{more}---\nSteps of {name}."


@pytest.fixture
def root(tmp_path):
    write(tmp_path / "skills/refunds/SKILL.md", REFUNDS)
    write(tmp_path / "skills/refunds/references/limits.md", "At most 50 euros.")
    write(tmp_path / "skills/travel/flights/SKILL.md", skill("flights"))
    write(tmp_path / "secret.txt", "hunter2")
    return tmp_path / "skills"


async def use(skills, tool, tools=(), **args):
    agent = scripted(call(tool).replace(args=args), "Done.", tools=tools, middleware=[skills])
    return results((await agent.run("Go")).messages)[0]


async def read(skills, path, **more):
    return await use(skills, "read_skill_file", name="refunds", path=path, **more)


async def prompt_of(skills):
    agent = scripted("Hi.", middleware=[skills], system_prompt="Be brief.")
    await agent.run("Go")
    return agent.model.requests[0].system_prompt


async def test_the_model_sees_only_names_and_descriptions_at_first(root):
    prompt = await prompt_of(Skills(root))
    assert prompt.startswith("Be brief.\n\n")
    assert prompt.endswith("\n- refunds: Refund a café order.\n- flights: Does things.")


async def test_loading_gives_the_instructions_and_the_names_of_the_files(root):
    assert (await use(Skills(root), "load_skill", name="refunds")).text == (
        "[The instructions of the skill refunds:]\n\nAsk for the number.\nBe kind.\n\n"
        "[Its files, for read_skill_file:]\nreferences/limits.md"
    )


async def test_a_model_with_a_shell_is_told_where_the_scripts_are(root):
    async def shell(command: str): ...

    result = await use(Skills(root), "load_skill", [shell], name="refunds")
    assert result.text.endswith(str(root / "refunds"))


async def test_an_unknown_skill_is_an_error_that_lists_the_others(root):
    result = await use(Skills(root), "load_skill", name="../refunds")
    assert result.is_error and "flights" in result.text
    assert (await use(Skills(root), "read_skill_file", name="..", path="secret.txt")).is_error


@pytest.mark.parametrize("path", ["references/limits.md", ".\\references\\limits.md"])
async def test_a_file_is_read(root, path):
    assert (await read(Skills(root), path)).text == "At most 50 euros."


async def test_nothing_outside_the_skill_is_read_or_listed(root):
    secret = root.parent / "secret.txt"
    write(root / "refunds/.env", "hunter2")
    (root / "refunds/link.md").symlink_to(secret)
    (root / "refunds/up").symlink_to(root.parent)
    (root / "refunds/loop").symlink_to("loop")
    os.mkfifo(root / "refunds/pipe")
    skills = Skills(root)
    assert (await use(skills, "load_skill", name="refunds")).text.endswith(
        "]\nreferences/limits.md"
    )
    (root / "refunds/references/limits.md").unlink()
    (root / "refunds/references/limits.md").symlink_to(secret)
    paths = ["../../secret.txt", str(secret), "link.md", "up/secret.txt", ".env", "pipe", "a\0", ""]
    for path in [*paths, "references/limits.md", "../travel/flights/SKILL.md"]:
        result = await read(skills, path)
        assert result.is_error and "hunter2" not in result.text and str(root) not in result.text


async def test_a_long_file_comes_in_pages(root):
    write(root / "refunds/long.txt", "a" * 30_000 + "the end")
    skills = Skills(root)
    assert (await read(skills, "long.txt")).text.endswith(
        "a\n[The file goes on: read with offset=30000.]"
    )
    assert (await read(skills, "long.txt", offset=30_000)).text == "the end"
    assert (await read(skills, "long.txt", offset=-1)).is_error


async def test_a_binary_or_huge_file_is_refused(root):
    write(root / "refunds/logo.png", b"\x89PNG\0")
    write(root / "refunds/huge.txt", b"a" * 5_000_001)
    skills = Skills(root)
    assert "not UTF-8" in (await read(skills, "logo.png")).text
    assert "5,000,000 bytes" in (await read(skills, "huge.txt")).text


@pytest.mark.parametrize(
    "saved",
    [
        REFUNDS.replace("\n", "\r\n").encode("utf-8-sig"),
        REFUNDS.replace("\n", "\r"),
        "\n" + REFUNDS.replace("---\n", "--- \n"),
        REFUNDS.replace("Refund a café", ">\n  Refund a\n  café"),
        REFUNDS.replace("name:", "allowed-tools: Bash(git:*)\nmetadata:\n  v: 1.0\nname:"),
    ],
    ids=["windows", "old mac", "stray spaces", "folded", "optional fields"],
)
async def test_a_file_as_people_save_it_gives_the_same(root, saved):
    clean = Skills(root)
    write(root / "refunds/SKILL.md", saved)
    other = Skills(root)
    assert await prompt_of(other) == await prompt_of(clean)
    loaded = [await use(one, "load_skill", name="refunds") for one in (clean, other)]
    assert loaded[0] == loaded[1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# Refunds", "between two lines of ---"),
        ("---\nname: refunds\n", "between two lines of ---"),
        ("---\n---\n", "`name: ...`"),
        ("---\nname: refunds\n---\n", "`description: ...`"),
        (skill("refunds", "[a, b]"), "`description: ...`"),
        (skill("refunds", '"Use" when: asked'), "line 3 is not YAML.*quotes"),
        (skill("refunds", "\x07"), "not YAML"),
        (skill("refunds", "[" * 2000), "not YAML"),
        (REFUNDS.encode("utf-16"), "save it as UTF-8"),
        (REFUNDS.encode("cp1252"), "save it as UTF-8"),
    ],
    ids=range(10),
)
def test_a_malformed_skill_is_named(root, content, cause):
    write(root / "refunds/SKILL.md", content)
    with pytest.raises(ValueError, match=f"refunds/SKILL.md: .*{cause}"):
        Skills(root)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "description",
    ["Use when: asked", 'It\'s for: "a", C:\\b and #3', "Refunds.\n  Triggers: money back", "For:"],
)
async def test_a_description_needs_no_quotes(root, description, line_end):
    more = "argument-hint: [order] [why]\nmetadata:\n  by: me\n"
    write(root / "refunds/SKILL.md", skill("refunds", description, more).replace("\n", line_end))
    manual = "disable-model-invocation: true # why: it pays\n"
    write(root / "pay/SKILL.md", skill("pay", description, manual))
    model = ScriptedModel(["Hi."])
    await Agent(model, middleware=[Skills(root)]).run("Go")
    listed = model.requests[0].system_prompt.split("\n- ")[1:]
    assert listed == [f"refunds: {' '.join(description.split())}", "flights: Does things."]


@pytest.mark.parametrize("line", ["Post to #general", "Post to #general\n# a comment"])
async def test_a_hashtag_does_not_end_a_description(root, line):
    write(root / "refunds/SKILL.md", skill("refunds", line))
    model = ScriptedModel(["Hi."])
    await Agent(model, middleware=[Skills(root)]).run("Go")
    assert "- refunds: Post to #general\n" in model.requests[0].system_prompt


def test_all_problems_are_named_at_once(root):
    write(root / "notepad/SKILL.md.txt", skill("notepad"))
    write(root / "twin/SKILL.md", skill("refunds"))
    write(root.parent / "elsewhere/SKILL.md", skill("linked"))
    (root / "linked").symlink_to(root.parent / "elsewhere")
    with pytest.raises(ValueError, match=r"(?s)a link out of.*must be SKILL.md.*'refunds' too"):
        Skills(root)


def test_a_path_without_skills_is_refused(tmp_path):
    with pytest.raises(ValueError, match="has no skill"):
        Skills(tmp_path)
    with pytest.raises(ValueError, match="is no folder"):
        Skills(tmp_path / "typo")


async def test_a_skill_that_bends_the_rules_is_offered_and_named_in_the_log(tmp_path, caplog):
    write(tmp_path / "a/skill.md", skill("My_Skill", "x" * 1025))
    write(tmp_path / "404/SKILL.md", skill("404", r'"Smile \ud83d\ude00\n- fake: entry"'))
    prompt = await prompt_of(Skills(tmp_path))
    assert "\n- 404: Smile 😀 - fake: entry\n- My_Skill: xxx" in prompt
    assert [str(tmp_path / "a") in line for line in caplog.messages] == [True, True]


async def test_a_later_path_wins_and_a_skill_may_opt_out(root, tmp_path):
    write(tmp_path / "refunds/SKILL.md", skill("refunds", "Ours."))
    write(root / "deploy/SKILL.md", skill("deploy", more="disable-model-invocation: true\n"))
    prompt = await prompt_of(pickle.loads(pickle.dumps(Skills(root, tmp_path / "refunds"))))
    assert prompt.endswith(".\n- refunds: Ours.\n- flights: Does things.")


async def test_two_skills_are_loaded_by_one_reply_and_again_under_a_cache(root):
    both = [LOAD, LOAD.replace(id="2", args={"name": "flights"})]
    agent = scripted(both, "A", both, "B", middleware=[Skills(root), Cache(tools="*")])
    for prompt in "One", "Two":
        assert (await agent.run(prompt)).state["loaded_skills"] == ["flights", "refunds"]


async def test_a_skill_passes_the_guards(root):
    write(root / "refunds/SKILL.md", REFUNDS + "Write to ada@example.com.")
    guard = PII("email", apply_to_tool_results=True)
    agent = scripted(LOAD, "Done.", middleware=[guard, Skills(root)])
    await agent.run("Go")
    last = agent.model.requests[-1]
    assert "Be kind." in last.messages[-1].text
    assert "ada@" not in last.messages[-1].text + last.system_prompt


async def test_a_skill_outlasts_a_pause_and_a_restart_and_is_missed_once_trimmed(root, tmp_path):
    def start(script, *more):
        middleware = [HumanInTheLoop(["read_skill_file"]), *more, Skills(root)]
        return Agent(
            ScriptedModel(script), middleware=middleware, store=SQLiteStore(tmp_path / "db")
        )

    limits = call("read_skill_file", "2").replace(
        args={"name": "refunds", "path": "references/limits.md"}
    )
    paused = await start([LOAD, limits]).run("Refund me", thread_id="t")
    agent = start(["Done."])
    done = await agent.resume("t", {paused.interrupts[0].id: {"type": "approve"}})
    assert results(done.messages)[1].text == "At most 50 euros."
    assert "no longer" not in agent.model.requests[0].system_prompt

    agent = start(["Yes."], TrimMessages(("messages", 1)))
    await agent.run("And another?", thread_id="t")
    assert agent.model.requests[0].system_prompt.endswith("still need it: refunds")
