"""A result that is moved out of the history belongs to its thread."""

import re

import pytest

from enfold import Agent, tool
from enfold.testing import FunctionModel
from enfold_middleware import Cache, FileSearch, Filesystem, Timeout
from support.agents import call, results, scripted, texts
from support.files import make, use
from support.timing import workers_busy

pytestmark = pytest.mark.anyio

FOLDER = "large_tool_results"


@tool
async def statement() -> str:
    return "\n".join(["top", *["-"] * 500, "planted", *["-"] * 500])


class Threads:
    def __init__(self, root, *more):
        files = [Filesystem(root, tool_token_limit_before_evict=100), FileSearch(root)]
        model = FunctionModel(lambda r: "done" if r.messages[-1].role == "tool" else self.call)
        self.agent = Agent(model, tools=[statement], middleware=[*files, *more])

    async def use(self, thread_id, name, **args):
        self.call = call(name, **args)
        return results((await self.agent.run("go", thread_id=thread_id)).messages)[-1].text

    async def moved(self, thread_id):
        return re.search(rf"{FOLDER}/\w+\.txt", await self.use(thread_id, "statement"))[0]

    async def look(self, thread_id, path):
        return [
            await self.use(thread_id, "ls", path=FOLDER),
            await self.use(thread_id, "read_file", file_path=path, offset=501, limit=1),
            await self.use(
                thread_id, "grep_search", pattern="pl", path=path, output_mode="content"
            ),
            await self.use(thread_id, "grep_search", pattern="pl", path=FOLDER),
        ]


@pytest.mark.parametrize("cached", [False, True])
async def test_only_its_thread_reaches_it_and_it_goes_with_the_thread(tmp_path, cached):
    threads = Threads(tmp_path, *[Cache(tools="*", model_calls=False)] * cached)
    path = await threads.moved("ann")
    listed, read, line, file = await threads.look("ann", path)
    assert listed.startswith(path.partition("/")[2]) and read.startswith("502\tplanted")
    assert (line, file) == (f"{path}:502:planted", path)
    assert all("No such file" in text for text in await threads.look("bob", path))
    assert not [*tmp_path.iterdir()]  # so a shell or a search of the root finds nothing
    await threads.agent.threads.delete("ann")
    assert all("No such file" in text for text in await threads.look("ann", path))


async def test_an_edit_does_not_put_it_on_the_disk(tmp_path):
    threads = Threads(tmp_path)
    path = f"{tmp_path}/{await threads.moved('t')}"
    told = await threads.use("t", "edit_file", file_path=path, old_string="top", new_string="x")
    assert ("read-only" in told, [*tmp_path.iterdir()]) == (True, [])


async def test_a_file_that_an_older_thread_has_on_disk_still_opens(tmp_path):
    files = Filesystem(make(tmp_path, {f"{FOLDER}/old.txt": "kept"}))
    assert texts(await use(files, call("read_file", file_path=f"{FOLDER}/old.txt"))) == ["1\tkept"]


async def test_the_wait_for_a_thread_is_not_part_of_a_listings_time(tmp_path):
    stack = [Filesystem(make(tmp_path, {"a": ""}), timeout=0.3), Timeout(tool=0.3)]
    async with workers_busy(0.5):
        result = await scripted(call("ls"), "done", middleware=stack).run("go")
    assert texts(results(result.messages)) == ["a (0 bytes)"]


async def test_a_subagent_reads_those_of_its_own_thread_only(tmp_path):
    def reader(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else call("read_file", file_path=last.text, limit=1)

    stack = [Filesystem(tmp_path), Cache(tools="*", model_calls=False)]
    threads = Threads(tmp_path)
    child = Agent(FunctionModel(reader), middleware=stack).as_tool(name="reader")
    threads.agent = threads.agent.replace(tools=[statement, child])
    path = await threads.moved("ann")
    assert (await threads.use("ann", "reader", task=path)).startswith("1\ttop")
    assert "No such file" in await threads.use("bob", "reader", task=path)
