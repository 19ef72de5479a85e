"""Reading and changing files, on disk and in the state alike."""

import os
import re

import pytest

from enfold import Agent, Image, task_group, tool
from enfold.stores import MemoryStore, SQLiteStore
from enfold.testing import FunctionModel
from enfold_middleware import PII, Approve, Filesystem, HumanInTheLoop
from support.agents import call, results, scripted, texts
from support.files import make, use

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["disk", "state"])
def root(request, tmp_path):
    return tmp_path if request.param == "disk" else None


def write(path, content):
    return call("write_file", file_path=path, content=content)


def read(path, **more):
    return call("read_file", file_path=path, **more)


def edit(path, old, new, **more):
    return call("edit_file", file_path=path, old_string=old, new_string=new, **more)


async def test_write_edit_read_and_list(root):
    got = await use(
        Filesystem(root),
        call("ls"),
        write("/src/a.py", "one\n二\n"),
        write("empty", ""),
        edit("src/a.py", "one", "1"),
        read("./src/../src/a.py"),
        read("empty"),
        call("ls"),
        call("ls", path="src/"),
    )
    assert not any(result.is_error for result in got)
    assert texts([got[0], *got[4:]]) == [
        "[The folder is empty.]",
        "1\t1\n2\t二",
        "[The file is empty.]",
        "empty (0 bytes)\nsrc/",
        "a.py (6 bytes)",
    ]


async def test_what_cannot_be_done_is_explained_and_changes_nothing(root):
    problems = [
        (read("none"), "No such file"),
        (read("d"), "is a folder"),
        (read("d/f", offset=1), "past its end"),
        (read("a\0b"), "NUL"),
        (read("x" * 5000), "4096"),
        (call("ls", path="none"), "No such file"),
        (call("ls", path="d/f"), "Not a directory"),
        (write("d", "x"), "is a folder"),
        (write("/", "x"), "is a folder"),
        (write("d/f/g", "x"), "Not a directory"),
        (write("d/f", "x" * 2000), "over the limit"),
        (write("../f", "x"), "outside the root"),
        (edit("d/f", "a", "b"), "3 times"),
        (edit("d/f", "aa", "b"), "2 times"),
        (edit("d/f", "z", "b"), "not in the file"),
        (edit("d/f", "", "b"), "empty"),
        (edit("d/f", "a", "b" * 600, replace_all=True), "over the limit"),
    ]
    _, *got, last = await use(
        Filesystem(root, max_file_size_mb=0.001),
        write("d/f", "aaa"),
        *(one for one, _ in problems),
        read("d/f"),
    )
    for result, (_, words) in zip(got, problems, strict=True):
        assert result.is_error
        assert words in result.text
        assert str(root) not in result.text
    assert last.text == "1\taaa"


async def test_following_the_notes_reads_every_character(root):
    lines = ["short", "x" * 95 + "y" * 130, "", *map(str, range(30))]

    def reader(request):
        if len(request.messages) == 1:
            return write("f", "\n".join(lines))
        place = dict(re.findall(r"(offset|column)=(\d+)", request.messages[-1].text))
        if place or len(request.messages) == 3:
            return read("f", limit=20, **{key: int(value) for key, value in place.items()})
        return "done"

    agent = Agent(FunctionModel(reader), middleware=[Filesystem(root, max_output_chars=100)])
    pages = texts(results((await agent.run("go")).messages))[1:]
    seen = [""] * len(lines)
    for number, text in re.findall(r"^(\d+)\t(.*)", "\n".join(pages), re.MULTILINE):
        seen[int(number) - 1] += text
    assert seen == lines
    assert max(map(len, pages)) < 170


@pytest.mark.parametrize("paused", [False, True])
async def test_the_changes_of_one_reply_build_on_each_other(root, paused):
    calls = [write("f", "a b"), edit("f", "a", "A"), edit("f", "b", "B"), read("f")]
    calls = [one.replace(id=str(n)) for n, one in enumerate(calls)]
    approval = HumanInTheLoop({"edit_file": paused})
    agent = scripted(calls, "done", middleware=[Filesystem(root), approval])
    result = await agent.run("go", thread_id="t")
    while result.interrupts:
        result = await agent.resume("t", {result.interrupts[0].id: Approve()})
    assert results(result.messages)[-1].text == "1\tA B"


async def test_state_files_are_seeded_stored_and_private_to_their_thread(tmp_path):
    def agent(*script):
        return scripted(
            *script, "ok", middleware=[Filesystem()], store=SQLiteStore(tmp_path / "db")
        )

    await agent(write("b", "2")).run("go", thread_id="t", state={"files": {"/a": "1"}})
    later = await agent(edit("a", "1", "one")).run("go", thread_id="t")
    assert later.state["files"] == {"a": "one", "b": "2"}
    assert (await agent().run("go", thread_id="other")).state["files"] == {}


async def test_an_edit_on_disk_keeps_line_ends_and_mode_and_spares_other_encodings(tmp_path):
    make(tmp_path, {"dos": "a\r\nb\r\n", "latin": b"caf\xe9 a", "binary": b"\0\1"})
    (tmp_path / "dos").chmod(0o750)
    os.mkfifo(tmp_path / "pipe")
    done, *refused = await use(
        Filesystem(tmp_path),
        edit("dos", "a\nb", "a\nx\nb"),
        edit("latin", " a", " b"),
        read("binary"),
        read("pipe"),
        write("pipe", "x"),
    )
    assert not done.is_error
    assert all(result.is_error for result in refused)
    assert (tmp_path / "dos").read_bytes() == b"a\r\nx\r\nb\r\n"
    assert (tmp_path / "dos").stat().st_mode & 0o777 == 0o750
    assert (tmp_path / "latin").read_bytes() == b"caf\xe9 a"
    assert sorted(os.listdir(tmp_path)) == ["binary", "dos", "latin", "pipe"]


async def test_concurrent_runs_lose_no_edit(tmp_path):
    files = Filesystem(make(tmp_path, {"f": "".join(f"<{n}>" for n in range(20))}))
    async with task_group() as group:
        for n in range(20):
            group.start_soon(use, files, edit("f", f"<{n}>", "x"))
    assert (tmp_path / "f").read_text() == "x" * 20


async def test_a_listing_is_capped_in_size_and_time(tmp_path):
    make(tmp_path, {f"file{n}": "" for n in range(50)})
    (large,) = await use(Filesystem(tmp_path, max_output_chars=40), call("ls"))
    assert large.text.startswith("file0 (0 bytes)\nfile1 (0 bytes)\n[Partial")
    (slow,) = await use(Filesystem(tmp_path, timeout=1e-9), call("ls"))
    assert slow.text.startswith("[Partial: the listing was stopped")


@tool
async def dump() -> list:
    """Give a lot."""
    return [
        "\n".join(["first", *["ada@example.com"] * 200, "last"]),
        Image("data:image/png;base64,"),
    ]


def follow_the_preview(request):
    last = request.messages[-1]
    if last.role == "user":
        return call("dump")
    path = re.search(r"large_tool_results/\w+\.txt", last.text)
    return read(path[0]) if path else "done"


@pytest.mark.parametrize("guard_first", [False, True])
async def test_a_large_result_is_moved_to_a_file_once_guards_have_seen_it(root, guard_first):
    stack = [
        Filesystem(root, tool_token_limit_before_evict=100),
        PII("email", apply_to_tool_results=True),
    ]
    store = MemoryStore()
    stack = stack[::-1] if guard_first else stack
    agent = Agent(FunctionModel(follow_the_preview), tools=[dump], middleware=stack, store=store)
    await agent.run("go", thread_id="t")
    preview, whole = results(await agent.history("t"))
    assert len(preview.text) < 300
    assert ("\nfirst" in preview.text, preview.text.endswith("last")) == (True, True)
    assert isinstance(preview.content[1], Image)
    assert whole.text.count("[REDACTED_EMAIL]") == 200
    stored = (await store.read("t", everything=True))[1]
    stored += [path.read_bytes() for path in root.rglob("*.txt")] if root else []
    assert b"ada@" not in b"".join(stored)


async def test_a_result_that_cannot_be_moved_is_kept(tmp_path, caplog):
    files = Filesystem(tmp_path, tool_token_limit_before_evict=9, max_file_size_mb=0.001)
    result = await scripted(call("dump"), "done", tools=[dump], middleware=[files]).run("go")
    assert results(result.messages)[0].text.count("ada@") == 200
    assert "stays in the history" in caplog.text


async def test_options_choose_the_tools_and_their_words():
    files = Filesystem(
        tools=["read_file"], custom_tool_descriptions={"read_file": "Look."}, system_prompt="Read."
    )
    agent = scripted("done", middleware=[files])
    await agent.run("go")
    (request,) = agent.model.requests
    assert [(one.name, one.description) for one in request.tools] == [("read_file", "Look.")]
    assert request.system_prompt == "Read."
    with pytest.raises(ValueError, match="No file tool"):
        Filesystem(tools=["rm"])
    with pytest.raises(ValueError, match="Without read_file"):
        Filesystem(tools=["ls"])
    with pytest.raises(ValueError, match="no folder"):
        Filesystem("/no/such/folder")
