"""Random stacks of built-ins, over a model and tools that misbehave, for several turns."""

import gc
import random
import weakref
from collections import Counter

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider

import enfold_middleware as m
from enfold import (
    Agent,
    AssistantMessage,
    ContextOverflowError,
    EnfoldError,
    Middleware,
    MiddlewareError,
    RateLimitError,
    ServerError,
    StateError,
    ToolCall,
    Usage,
    tool,
)
from enfold.testing import FunctionModel
from support.agents import assert_valid, echo, streamed

pytestmark = pytest.mark.anyio

EMAIL = "bob@example.com"
TEXTS = ["Fine.", f"Ask {EMAIL} now", "darn", "nasty", "好的" * 40, "word " * 80]
ARGUMENTS = {
    "echo": {"text": EMAIL},
    "tool_search": {"query": "say fail"},
    "write_todos": {"todos": [{"content": "a", "status": "pending"}]},
    "task": {"description": "help", "subagent_type": "child"},
    "write_file": {"file_path": "a.txt", "content": "text"},
    "read_file": {"file_path": "a.txt"},
    "glob_search": {"pattern": "*"},
    "save_memory": {"text": EMAIL},
    "search_memory": {"query": "bob"},
    "shell": {"command": "echo hi"},
}
ANSWERS = [m.Approve(), m.Approve(), m.Reject(), m.Respond("done"), m.Edit({"text": "edited"})]


class ToolFailedError(Exception):
    pass


class World:
    """A seeded model and tools, and what they saw."""

    def __init__(self, seed, folder):
        self.rng = random.Random(seed)
        self.folder = folder
        self.model = FunctionModel(self.answer, context_window=600)
        self.spare = FunctionModel(self.answer, name="spare", context_window=600)
        self.histories = []
        self.scope = None

    def tools(self):
        @tool
        async def fail() -> str:
            raise ToolFailedError(EMAIL)

        @tool
        async def big() -> str:
            if self.rng.random() < 0.1:
                self.scope.cancel()
            await anyio.lowlevel.checkpoint()
            return f"{EMAIL} nasty " * 60

        return [echo, fail, big]

    def answer(self, request):
        rng = self.rng
        self.histories.append(request.messages)
        if rng.random() < 0.1:
            raise rng.choice([ServerError(), ContextOverflowError(), RateLimitError(retry_after=0)])
        if request.output is not None:
            return rng.choice(['{"tools": ["echo", "big"], "route": "b", "risk": "low"}', "?"])
        if request.purpose == "summary":
            return "Notes."
        calls = []
        if request.purpose == "reply" and rng.random() < 0.6:
            names = [one.name for one in request.tools] + ["echo", "big"] * 3 + ["unknown"]
            for name in rng.choices(names, k=rng.randint(1, 3)):
                calls.append(ToolCall(rng.choice("abc"), name, ARGUMENTS.get(name, {})))
        return AssistantMessage(rng.choice(TEXTS), calls, Usage(50, 10))


async def moderate(text):
    return "nasty" in text


def makers(world):
    """One way to make each built-in, with options that bring it into play."""
    rng, pick = world.rng, world.rng.choice

    def size():
        return pick([("messages", rng.randint(1, 6)), ("tokens", 100), ("fraction", 0.3)])

    def pii():
        strategy = pick(["redact", "mask", "hash", "reversible", "block"])
        return m.PII("email", strategy=strategy, apply_to_output=True, apply_to_tool_results=True)

    def skills():
        (folder := world.folder / "greet").mkdir(exist_ok=True)
        (folder / "SKILL.md").write_text("---\nname: greet\ndescription: Greets.\n---\nSay hi.")
        return m.Skills(world.folder)

    def specialist(name):
        available = makers(world)
        names = rng.sample(sorted(available.keys() - {"Handoffs"}), rng.randint(0, 6))
        stack = [*(available[one]() for one in names), Witness(world)]
        return Agent(world.spare, tools=world.tools(), middleware=stack, name=name)

    child = {"name": "child", "description": "Helps.", "model": world.spare, "tools": [echo]}
    return {
        "AutoApprove": lambda: m.AutoApprove(world.spare, ["echo"]),
        "Budget": lambda: m.Budget(tokens=1500, exit_behavior=pick(["end", "error"])),
        "Cache": lambda: m.Cache(tools=["echo"]),
        "CircuitBreaker": lambda: m.CircuitBreaker(2),
        "ContentFilter": lambda: m.ContentFilter("darn", strategy=pick(["block", "redact"])),
        "ContextEditing": lambda: m.ContextEditing(
            trigger=80, keep=rng.randint(0, 2), clear_tool_inputs=pick([True, False])
        ),
        "FileSearch": lambda: m.FileSearch(world.folder, use_ripgrep=False),
        "Filesystem": lambda: m.Filesystem(tool_token_limit_before_evict=200),
        "Handoffs": lambda: m.Handoffs([specialist("one"), specialist("other")]),
        "Hedge": lambda: m.Hedge(1e-6),
        "HumanInTheLoop": lambda: m.HumanInTheLoop({"echo": True}),
        "Logging": lambda: m.Logging(content=True),
        "Memory": lambda: m.Memory(key="me"),
        "ModelCallLimit": lambda: m.ModelCallLimit(run_limit=3),
        "ModelFallback": lambda: m.ModelFallback(world.spare),
        "ModelRetry": lambda: m.ModelRetry(initial_delay=0),
        "ModelRouter": lambda: m.ModelRouter({"a": world.model, "b": world.spare}),
        "Moderation": lambda: m.Moderation(
            moderate, check_tool_results=True, exit_behavior=pick(["end", "replace", "error"])
        ),
        "OutputValidator": lambda: m.OutputValidator(lambda answer: len(answer) < 50),
        "PII": pii,
        "Profiler": m.Profiler,
        "PromptCaching": m.PromptCaching,
        "ProviderToolSearch": m.ProviderToolSearch,
        "RateLimit": lambda: m.RateLimit(max_concurrent=2),
        "Sampled": lambda: m.Sampled(0.5, m.TrimMessages(size())),
        "Shell": lambda: m.Shell(world.folder, execution_policy="host"),
        "Skills": skills,
        "SubAgents": lambda: m.SubAgents([child]),
        "Summarization": lambda: m.Summarization(trigger=size(), keep=size()),
        "SystemPrompt": lambda: m.SystemPrompt("Be brief."),
        "Timeout": lambda: m.Timeout(model=60, tool=60, run=60),
        "TodoList": m.TodoList,
        "ToolCallLimit": lambda: m.ToolCallLimit(
            run_limit=2, exit_behavior=pick(["continue", "end", "error"])
        ),
        "ToolEmulator": lambda: m.ToolEmulator(tools=["echo"]),
        "ToolError": lambda: m.ToolError(ToolFailedError),
        "ToolPermission": lambda: m.ToolPermission(deny=["big"]),
        "ToolResultLimit": lambda: m.ToolResultLimit(50),
        "ToolRetry": lambda: m.ToolRetry(initial_delay=0),
        "ToolSearch": lambda: m.ToolSearch(["fail", "echo"]),
        "ToolSelector": lambda: m.ToolSelector(max_tools=2),
        "Tracing": lambda: m.Tracing(tracer_provider=TracerProvider(shutdown_on_exit=False)),
        "TrimMessages": lambda: m.TrimMessages(size()),
        "UsageTracker": m.UsageTracker,
        "When": lambda: m.When(lambda run: rng.random() < 0.5, m.ContextEditing(trigger=50)),
    }


def test_every_built_in_takes_part(tmp_path):
    exported = {name: getattr(m, name) for name in m.__all__}
    classes = {name: one for name, one in exported.items() if isinstance(one, type)}
    built_ins = {name for name, one in classes.items() if issubclass(one, Middleware)}
    assert built_ins == makers(World(0, tmp_path)).keys()


# Hedge cancels a task, whose exception is in a cycle on asyncio.
@pytest.mark.parametrize("name", sorted(makers(World(0, None)).keys() - {"Hedge"}))
async def test_a_finished_run_is_freed_without_the_garbage_collector(name, tmp_path):
    class Watch(Middleware):
        async def wrap_model_attempt(self, request):
            runs.append(weakref.ref(request.run))
            yield request

    def reply(request):
        if request.output is not None:
            return '{"tools": ["echo"], "route": "b", "risk": "low"}'
        is_first = request.purpose == "reply" and request.messages[-1].role == "user"
        return ToolCall("1", "echo", {"text": "hi"}) if is_first else "Fine."

    world, runs = World(0, tmp_path), []
    world.model = world.spare = FunctionModel(reply, context_window=600)
    redacting = {"PII": lambda: m.PII("email", apply_to_output=True)}  # Placeholders hold the run.
    stack = [Watch(), (makers(world) | redacting)[name]()]
    async with Agent(world.model, tools=world.tools(), middleware=stack) as agent:
        gc.disable()
        try:
            await agent.run("Hi", thread_id="t")
            await streamed(agent.stream("Hi", thread_id="u"))
            await anyio.wait_all_tasks_blocked()
            assert runs
            assert not any(run() for run in runs)
        finally:
            gc.enable()


class Witness(Middleware):
    """Innermost. The loop repairs a history after it, and would hide what a built-in broke."""

    def __init__(self, world):
        self.world = world

    async def wrap_model_attempt(self, request):
        self.world.histories.append(request.messages)
        yield request


async def turn(world, agent):
    """One user message, with the answers to any pauses. Returns how the turn ended."""
    rng = world.rng
    said, options = rng.choice(TEXTS), {"thread_id": "t", "discard_pause": True}
    with anyio.CancelScope() as world.scope:
        try:
            if rng.random() < 0.5:
                result = await agent.run(said, **options)
            else:
                _, result = await streamed(agent.stream(said, **options))
            while result.status == "paused" and rng.random() < 0.6:
                answers = {one.id: rng.choice(ANSWERS) for one in result.interrupts}
                result = await agent.resume("t", answers)
        except (MiddlewareError, StateError):
            raise
        except (EnfoldError, ToolFailedError):
            return "failed"
        if result.status != "paused":
            assert_valid(result.messages)
        return result.status
    return "cancelled"


@pytest.mark.parametrize("batch", [0, pytest.param(1, marks=pytest.mark.slow)])
async def test_every_history_sent_to_a_model_is_valid(batch, tmp_path):
    endings, used, sent = Counter(), set(), 0
    for seed in range(batch * 100, batch * 100 + 100):
        world = World(seed, tmp_path)
        available = makers(world)
        names = world.rng.sample(sorted(available), world.rng.randint(2, 12))
        stack = [available[name]() for name in names]
        agent = Agent(
            world.model, tools=world.tools(), middleware=[*stack, Witness(world)], max_steps=8
        )
        try:
            async with agent:
                endings.update([await turn(world, agent) for _ in range(4)])
            for history in world.histories:
                assert_valid(history)
            if "PII" in names:
                assert EMAIL not in repr(await agent.history("t"))
                assert EMAIL not in repr(world.histories)
        except BaseException as error:
            error.add_note(f"seed {seed}: {names}")
            raise
        used.update(names)
        sent += len(world.histories) // 2
    assert used == available.keys()
    assert endings.keys() == {"done", "incomplete", "paused", "failed", "cancelled"}
    assert sent > 700
