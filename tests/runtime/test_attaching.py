"""The ways to attach middleware, and what an open agent holds."""

import dataclasses
import pickle
import subprocess
import sys

import anyio
import pytest

from enfold import (
    Agent,
    Middleware,
    MiddlewareError,
    MissingExtraError,
    ToolCallError,
    ToolMessage,
    Toolset,
    before_model,
    middleware_scope,
    needs_extra,
    transform_stream,
    with_middleware,
    wrap_model_call,
    wrap_tool_call,
)
from enfold.testing import FunctionModel, ScriptedModel
from support.agents import call, echo, results, scripted, texts

pytestmark = pytest.mark.anyio


def noting(log, name):
    async def hook(request):
        log.append(name)
        yield request

    return wrap_model_call(hook)


async def test_the_order_is_scope_agent_copy_call_model():
    log = []
    model = FunctionModel(lambda request: "ok").with_middleware(noting(log, "model"))
    agent = Agent(model, middleware=[noting(log, "agent")])
    with middleware_scope(noting(log, "scope")):
        copy = agent.with_middleware(noting(log, "copy"))
        await copy.run("go", middleware=[noting(log, "call")])
    assert log == ["scope", "agent", "copy", "call", "model"]
    await agent.run("go")
    assert log[5:] == ["agent", "model"]


async def test_a_scope_covers_nested_agents_once():
    log = []
    scoped = noting(log, "scope")

    async def delegate():
        return (await scripted("inner", middleware=[scoped]).run("go")).output

    with middleware_scope(scoped):
        await scripted(call("delegate"), "ok", tools=[delegate]).run("go")
    assert log == ["scope"] * 3


async def test_bound_hooks_see_fallbacks_and_side_calls():
    log = []
    other = ScriptedModel(["a", "b", "c"]).with_middleware(noting(log, "bound"))

    @wrap_model_call
    async def switch(request):
        await other.ask("aside")
        yield request.replace(model=other)

    assert (await scripted(middleware=[switch]).run("go")).output == "b"
    assert (await other.ask("outside any run")).text == "c"
    assert log == ["bound"] * 3


@dataclasses.dataclass
class Page:
    text: str


async def test_a_plain_function_passes_the_tool_hooks():
    kept, page = {}, Page("a secret")

    @wrap_tool_call
    async def cache(request):
        key = request.tool_call.args["url"]
        if key == "bad":
            yield ToolMessage("refused", is_error=True)
        elif key in kept:
            yield kept[key].replace(content=kept[key].text.replace("secret", "***"))
        else:
            kept[key] = yield request

    @with_middleware(cache)
    async def fetch(url: str, /, *more, retries=1, **options) -> Page:
        assert (more, retries, options) == ((2,), 1, {"deep": True})
        return page

    assert await fetch("a", 2, deep=True) is page
    assert await fetch("a") == Page("a ***")
    with pytest.raises(ToolCallError, match="refused"):
        await fetch("bad")
    with pytest.raises(MiddlewareError, match="would never run"):
        with_middleware(before_model(lambda state, run: None))


class Pool(Toolset):
    def __init__(self):
        self.log = []

    async def lifespan(self):
        async with anyio.create_task_group():  # it must be left in the task that entered it
            self.log.append("open")
            try:
                yield [echo]
            finally:
                self.log.append("close")


def echoing(pool):
    def model(request):
        return "ok" if results(request.messages) else call("echo", text="a")

    return Agent(FunctionModel(model), tools=[pool])


async def test_a_block_opens_once_and_a_lone_run_opens_its_own():
    pool = Pool()
    agent = echoing(pool)
    async with agent, agent, anyio.create_task_group() as group:
        group.start_soon(agent.run, "go")
        group.start_soon(agent.with_middleware().run, "go")
    assert pool.log == ["open", "close"]
    assert texts(results((await agent.run("go")).messages)) == ["a"]
    assert pool.log == ["open", "close"] * 2


async def test_the_first_task_to_open_an_agent_may_leave_first():
    pool, both_in, first_out = Pool(), anyio.Event(), anyio.Event()
    agent = echoing(pool)

    async def first(task_status):
        async with agent:
            task_status.started()
            await both_in.wait()
        first_out.set()

    async with anyio.create_task_group() as group:
        await group.start(first)
        async with agent:
            both_in.set()
            await first_out.wait()
            assert (await agent.run("go")).output == "ok"
    assert pool.log == ["open", "open", "close", "close"]


async def test_an_error_leaves_the_block_as_itself():
    with pytest.raises(KeyError):
        async with echoing(Pool()):
            raise KeyError


async def test_a_toolset_clash_is_refused_on_opening():
    with pytest.raises(MiddlewareError, match="Two tools"):
        async with scripted(tools=[Pool(), echo.replace()]):
            pass


async def test_instrument_sees_the_hooks_of_others():
    seen = []

    class Watch(Middleware):
        def instrument(self, hook):
            async def watched(request, handler):
                seen.append(hook.label)
                return await hook.as_handler()(request, handler)

            return hook.replace(watched)

    await scripted("ok", middleware=[Watch(), noting([], "x")]).run("go")
    assert seen == ["hook.wrap_model_call"]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_run_sync_and_pickling(backend):
    agent = pickle.loads(pickle.dumps(scripted(call("len_of", text="abc"), "ok", tools=[len_of])))
    assert texts(agent.run_sync("go", backend=backend).messages) == ["go", "", "3", "ok"]


def len_of(text: str):
    return len(text)


async def test_run_sync_refuses_a_running_loop():
    with pytest.raises(RuntimeError, match=r"await agent\.run"):
        scripted().run_sync("go")


def test_a_missing_extra_gives_the_command():
    with pytest.raises(MissingExtraError, match=r'pip install ".\[local\]"'), needs_extra("local"):
        import no_such_module  # noqa: F401


def test_a_module_that_is_loaded_on_first_use_is_an_attribute_all_the_same():
    code = "import enfold; enfold.tokens.estimate_tokens, enfold.threads.Threads"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_importing_and_building_an_agent_load_nothing_heavy():
    code = """
import sys, anyio, msgspec
given = set(sys.modules)  # which differs between versions of Python
import enfold_middleware
from enfold import Agent
from enfold.testing import ScriptedModel

def weather(city: str) -> str: ...

Agent(ScriptedModel([]), tools=[weather])
print(*(sys.modules.keys() - given))
"""
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    heavy = {"aiohttp", "httpx2", "trio", "pydantic", "fastapi", "numpy", "opentelemetry"}
    heavy |= {"asyncio", "hashlib", "json", "mimetypes", "pathlib", "sqlite3", "urllib.parse"}
    heavy |= {f"enfold.{name}" for name in ("actors", "batch", "serve", "threads", "tokens")}
    assert "enfold.agent" in loaded.stdout.split()
    assert not heavy & set(loaded.stdout.split())


async def test_a_run_on_another_loop_borrows_no_connection_from_its_parent():
    class Pool:
        async def aclose(self):
            pass

    pools = []

    def connect(request):
        pools.append(request.run.connection("pool", Pool))
        return call("delegate") if request.tools and len(request.messages) == 1 else "done"

    inner = Agent(FunctionModel(connect))

    def delegate() -> str:
        inner.run_sync("go")
        return anyio.run(inner.model.ask, "go").text

    await Agent(FunctionModel(connect), tools=[delegate]).run("go")
    assert pools[0] is pools[3]
    assert len(set(pools)) == 3


async def test_a_hook_s_own_generators_are_still_tracked_by_the_loop():
    seen = []

    @wrap_model_call
    async def look(request):
        seen.append(sys.get_asyncgen_hooks())
        yield request

    await scripted("done", middleware=[look]).run("go")
    assert seen == [sys.get_asyncgen_hooks()]
    assert seen[0].firstiter is not None


async def test_an_instance_runs_as_often_as_it_is_listed_but_once_if_in_scope():
    seen = []
    hook = before_model(lambda state, run: seen.append(run.id))
    await scripted("done", middleware=[hook] * 3).run("go")
    assert len(seen) == 3
    with middleware_scope(hook), middleware_scope(hook):
        await scripted("done", middleware=[hook]).run("go")
    assert len(seen) == 4


async def test_a_hook_can_offer_a_plain_function():
    async def extra():
        return "offered"

    @wrap_model_call
    async def offer(request):
        yield request.replace(tools=[*request.tools, extra])

    result = await scripted(call("extra"), "done", middleware=[offer]).run("go")
    assert texts(results(result.messages)) == ["offered"]


def test_a_guard_that_could_not_keep_anything_from_the_store_is_refused():
    @transform_stream(guard=True)
    async def mask(deltas, run):
        yield

    with pytest.raises(MiddlewareError, match="cannot guard by itself"):
        scripted(middleware=[mask])
