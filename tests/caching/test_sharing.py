"""Who gets a tool's or a function's entry."""

import dataclasses
import datetime
import itertools
import sys
import textwrap
import uuid
from decimal import Decimal
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import anyio
import httpx2
import msgspec
import pydantic
import pytest
from fastapi import FastAPI, Header

from enfold import Agent, Run, Tool, current_run, with_middleware
from enfold.serve import add_routes
from enfold.testing import FunctionModel
from enfold_middleware import Cache, ToolCallLimit
from support.agents import call

pytestmark = pytest.mark.anyio


@dataclasses.dataclass
class Hidden:
    user: object = dataclasses.field(repr=False, compare=False)


@dataclasses.dataclass
class Unpickled:
    user: str

    def __getstate__(self):
        return {}


class Login(pydantic.BaseModel):
    token: pydantic.SecretStr = pydantic.Field(exclude=True)


class Record(msgspec.Struct):
    user: str


class Session:
    def __init__(self, user="ann"):
        self.user = user

    async def who(self) -> str:
        return self.user


def caller_of(function, *middleware, **args):
    """An agent that calls one tool and answers with its result."""
    tool = function if isinstance(function, Tool) else Tool(function, name="work")

    def reply(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else call(tool.name, **args)

    return Agent(FunctionModel(reply), tools=[tool], middleware=middleware)


def tools_cache(*path, **options):
    return Cache(*path, tools="*", model_calls=False, **options)


def counter():
    numbers = itertools.count(1)

    async def count(run: Run) -> int:
        return next(numbers)

    return count


async def outputs(agent, *runs):
    return "".join([(await agent.run("go", **options)).output for options in runs])


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {"user": n, "roles": {"a", "b"}},
        lambda n: {"user": [1, True, 1.0][n]},
        lambda n: [{1: "a"}, {"1": "a"}][n],
        lambda n: [None, {}][n],
        lambda n: [10**5000 + n],
        lambda n: [Record("a"), {"user": "a"}][n],
        lambda n: Hidden(n),
        lambda n: Unpickled(str(n)),
        lambda n: Login(token=str(n)),
        lambda n: SimpleNamespace(id=uuid.UUID(int=n), home=Path("a"), credit=Decimal(1)),
        lambda n: datetime.datetime(2020, 1, 1 + n, tzinfo=ZoneInfo("UTC")),
    ],
)
async def test_only_equal_contexts_share(make):
    agent = caller_of(counter(), tools_cache())
    assert await outputs(agent, *({"context": make(n)} for n in (0, 1, 0, 1))) == "1212"


async def test_only_the_same_caller_shares():
    async def identity(x_user: str = Header()) -> str:
        return x_user

    app = FastAPI()
    add_routes(app, caller_of(counter(), tools_cache()), identity=identity)
    transport = httpx2.ASGITransport(app)
    async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as client:
        post = partial(client.post, "/threads/t/messages", json={"input": "go"})
        replies = [await post(headers={"x-user": user}) for user in ("ann", "bob", "ann")]
    assert [reply.json()["content"] for reply in replies] == ["1", "2", "1"]


async def test_a_scope_shares_more_widely():
    agent = caller_of(counter(), tools_cache(scope=lambda run: run.context["tenant"]))
    runs = ({"context": {"tenant": tenant, "db": object()}} for tenant in "aab")
    assert await outputs(agent, *runs) == "112"


def cyclic():
    context = {}
    context["self"] = context
    return context


@pytest.mark.parametrize(
    "context", [object(), Session(), Hidden(object()), cyclic(), [*range(10_000)]], ids=type
)
async def test_a_context_that_cannot_be_compared_stays_in_its_thread_or_run(context):
    count, cache = counter(), tools_cache()
    runs = [{"context": context, "thread_id": id} for id in ("a", "b", "a", None, None)]
    assert await outputs(caller_of(count, cache), *runs) == "12134"
    assert await outputs(caller_of(count, cache), runs[0]) == "5"  # another store's thread


@pytest.mark.parametrize("make", [Hidden, Session])
async def test_a_changed_context_is_another_context(make):
    agent, context = caller_of(counter(), tools_cache()), make("ann")
    assert await outputs(agent, {"context": context, "thread_id": "t"}) == "1"
    context.user = "bob"
    assert await outputs(agent, {"context": context, "thread_id": "t"}) == "2"


async def test_a_result_is_not_kept_if_the_context_changed_meanwhile():
    reused = {"user": "ann"}

    async def who(run: Run) -> str:
        reused["user"] = "bob"
        return run.context["user"]

    agent = caller_of(who, tools_cache())
    assert await outputs(agent, {"context": reused}, {"context": {"user": "ann"}}) == "bobann"


async def test_a_tool_that_takes_the_run_depends_on_the_state_but_not_on_the_counts():
    agent = caller_of(counter(), tools_cache(), ToolCallLimit(thread_limit=9))
    runs = ({"thread_id": "t", "state": {"cart": [item]}} for item in "aab")
    assert await outputs(agent, *runs) == "112"


@pytest.mark.parametrize("inner", ["function", "subagent", "run with no context"])
async def test_a_call_inside_a_tool_belongs_to_the_outer_run(inner):
    numbers = itertools.count(1)

    async def count() -> int:
        return next(numbers)

    child, cached = caller_of(count, tools_cache()), with_middleware(Cache())(count)

    async def outer() -> object:
        return await cached() if inner == "function" else (await child.run("go")).output

    agent = caller_of(child.as_tool(), task="go") if inner == "subagent" else caller_of(outer)
    assert await outputs(agent, *({"context": user} for user in "aba")) == "121"
    assert await outputs(agent, *({"context": object(), "thread_id": t} for t in "aba")) == "343"


async def test_a_call_in_flight_is_shared_only_with_an_equal_context():
    started, got, go_on = [], [], anyio.Event()

    async def who(run: Run) -> str:
        started.append(run.context)
        await go_on.wait()
        return run.context

    async def ask(user):
        got.append((user, await outputs(agent, {"context": user})))

    agent = caller_of(who, tools_cache())
    async with anyio.create_task_group() as group:
        for user in "abab":
            group.start_soon(ask, user)
        await anyio.wait_all_tasks_blocked()
        go_on.set()
    assert (sorted(started), sorted(got)) == (["a", "b"], [("a", "a")] * 2 + [("b", "b")] * 2)


async def say(text: str) -> str:
    return text


def closure(user):
    async def who() -> str:
        return user

    return who


@pytest.mark.parametrize(
    "make", [closure, lambda user: Session(user).who, lambda user: partial(say, user)]
)
async def test_functions_of_one_name_never_share_even_when_ids_are_reused(make):
    tools, functions = tools_cache(scope=lambda run: "all"), Cache()
    for user in map(str, range(20)):
        assert await outputs(caller_of(make(user), tools), {}) == user
        assert await with_middleware(functions)(make(user))() == user


async def test_one_objects_method_is_one_function():
    session, cache = Session("ann"), tools_cache()
    assert await outputs(caller_of(session.who, cache), {}) == "ann"
    session.user = "a miss"
    assert await outputs(caller_of(session.who, cache), {}) == "ann"


async def test_subagents_of_one_name_never_share():
    cache = tools_cache()
    for text in "ab":
        child = Agent(FunctionModel(lambda request, text=text: text))
        assert await outputs(caller_of(child.as_tool(), cache, task="go"), {}) == text


async def test_arguments_are_compared_by_what_they_hide_too():
    @with_middleware(Cache())
    async def reveal(login: Login) -> str:
        return login.token.get_secret_value()

    assert [await reveal(Login(token=token)) for token in "ab"] == ["a", "b"]


async def initial() -> str:
    return current_run().context["user"][0]


async def test_the_file_keeps_users_apart_and_holds_no_context(tmp_path):
    for user in "ann-planted", "bob-planted":
        agent = caller_of(initial, tools_cache(tmp_path / "cache.db"))
        assert await outputs(agent, {"context": {"user": user}}) == user[0]
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert (b'"content":"a"' in stored, b"planted" in stored) == (True, False)


async def test_another_process_finds_a_plain_functions_entry_until_its_code_changes(tmp_path):
    program = """
        import anyio, sys
        from enfold import with_middleware
        from enfold_middleware import Cache

        @with_middleware(Cache("cache.db"))
        async def label(tags: set, unit: str = "m") -> str:
            return sys.argv[1] + {!r} if unit in {{"m", "s", "kg"}} else ""

        print(anyio.run(label, {{"x", "y", "z"}}), end="")
    """
    printed = []
    for name, ending in ("first", "."), ("second", "."), ("third", "!"):
        command = [sys.executable, "-c", textwrap.dedent(program).format(ending), name]
        printed.append((await anyio.run_process(command, cwd=tmp_path)).stdout)
    assert printed == [b"first.", b"first.", b"third!"]
