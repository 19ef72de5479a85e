"""Random stacks with subagents, pauses, resumes, caches and cancellations, for two callers.

Whatever happens, no denied or unapproved tool runs, no limit is passed, and no planted value
reaches a model, the store or the other caller. Then faults are planted, to show that it can fail.
"""

import json
import random
from collections import Counter
from contextlib import suppress

import anyio
import pytest

import enfold_middleware as m
from enfold import (
    Agent,
    AssistantMessage,
    EnfoldError,
    MiddlewareError,
    ResumeError,
    Run,
    StateError,
    ToolCall,
    Usage,
    middleware_scope,
    wrap_model_call,
)
from enfold._api.run import CALLER
from enfold._launch import plans
from enfold.stores import MemoryStore
from enfold.testing import FunctionModel
from enfold_middleware.caching._keys import Key
from enfold_middleware.guards._json_text import JsonText
from support.agents import streamed

pytestmark = pytest.mark.anyio

CALLERS = ("ada", "bob")
MODEL_CALLS, TEXTS_SENT = 25, 2  # the limits of each thread
SEEDS = 60


def address(caller):
    return f"{caller}.josé@example.com"


def orders(caller):
    return f"{caller.upper()}-ORDERS"


class World:
    """One random agent, with a record of all that its models and tools were made to do."""

    def __init__(self, seed, folder):
        self.rng = rng = random.Random(seed)
        self.folder = folder
        self.caller = ""  # whose turn it is
        self.scope = anyio.CancelScope()
        self.faults, self.seen, self.used = [], Counter(), Counter()
        self.approved, self.rejected = Counter(), set()
        self.payments, self.charged = iter(range(10**6)), set()
        self.by_context = rng.random() < 0.6  # or only by who the routes say is calling
        self.threshold = 0
        self.numbers = {}  # of the calls that needed approval, by their keys
        self.store = MemoryStore()

        own, self.per_call, self.scoped = self.others(), [], []
        for control in self.controls():
            place = rng.choice(["agent", "call", "scope", "switch"])
            if place == "switch" and self.by_context:
                control = m.When(lambda run: run.context in CALLERS, control)
            {"call": self.per_call, "scope": self.scoped}.get(place, own).append(control)
        rng.shuffle(own)
        self.agent = self.family(rng.randint(0, 2), own)

    def controls(self):
        strategy = self.rng.choice(["redact", "hash", "reversible"])
        denied = (lambda run: ["wipe"] if run.context else []) if self.by_context else ["wipe"]
        return [
            m.PII("email", strategy=strategy, key=None if strategy == "redact" else "k" * 32),
            m.ToolPermission(deny=denied),
            m.HumanInTheLoop({"pay": self.needs_approval}),
            m.ModelCallLimit(thread_limit=MODEL_CALLS),
            m.ToolCallLimit(tool_name="text", thread_limit=TEXTS_SENT),
        ]

    def needs_approval(self, request):
        if is_needed := (number := request.tool_call.args["number"]) >= self.threshold:
            self.numbers[request.run.idempotency_key] = number
        return is_needed

    def others(self):
        some = [
            m.Cache(tools=["my_orders", "my_address"]),
            m.Cache(tools=["my_orders"], model_calls=False),
            m.ToolRetry(initial_delay=0),
            m.ModelRetry(initial_delay=0),
            m.Filesystem(self.folder, tool_token_limit_before_evict=100),
            m.Logging(),
            m.RateLimit(max_concurrent=2),
            m.Budget(tokens=10**6),
        ]
        return [*self.rng.sample(some, self.rng.randint(1, 5)), hide_refund]

    def family(self, depth, middleware):
        tools = self.tools()
        if depth:
            child = self.family(depth - 1, self.others())
            if self.rng.random() < 0.5:
                tools.append(child.as_tool(name="child"))
            else:
                spec = {"name": "child", "description": "Helps.", "agent": child}
                middleware = [*middleware, m.SubAgents([spec])]
        model = FunctionModel(self.reply)
        return Agent(model, tools=tools, middleware=middleware, store=self.store, max_steps=6)

    def check(self, holds, fault):
        if not holds:  # noted, not raised: a middleware might catch that
            self.faults.append(fault)

    def check_text(self, text, where):
        other = next(one for one in CALLERS if one != self.caller)
        self.check(orders(other) not in text, f"the other caller's data reached {where}")
        self.check(f"{other}.jos" not in text, f"the other caller's address reached {where}")

    def check_no_address(self, text, where):
        self.check(f"{self.caller}.jos" not in text, f"an address reached {where}")

    async def maybe_cancel(self):
        if self.rng.random() < 0.06:
            self.scope.cancel()
        await anyio.lowlevel.checkpoint()

    def tools(self):
        async def wipe() -> str:
            self.check(False, "a denied tool ran")
            return "Wiped."

        async def refund() -> str:
            self.check(False, "a tool that was not offered ran")
            return "Refunded."

        async def delete(where: str = "") -> str:
            self.check(where, "a call that was cut off ran")
            return "Deleted."

        async def pay(number: int, run: Run) -> str:
            self.check(run.idempotency_key not in self.charged, "a payment was repeated")
            self.charged.add(run.idempotency_key)
            if self.approved[number]:  # a reply from the cache may bring a number up again
                self.approved[number] -= 1
            else:
                # Such a reply may also repeat a rejected number in a new call, which is exempt.
                was_rejected = self.numbers.get(run.idempotency_key) in self.rejected
                exempt = number < self.threshold and not was_rejected
                self.check(exempt, "an unapproved tool ran")
            self.seen["paid"] += 1
            await self.maybe_cancel()
            if self.rng.random() < 0.2:
                raise TimeoutError("the bank's answer was lost")
            return "Paid."

        async def text() -> str:
            self.used[self.caller, "texts"] += 1
            self.check(self.used[self.caller, "texts"] <= TEXTS_SENT, "a tool limit was passed")
            await self.maybe_cancel()
            return "Sent."

        async def my_orders() -> str:
            return f"{orders(self.caller)}\n" * 100

        async def my_address() -> str:
            return json.dumps({"email": address(self.caller)})

        return [wipe, refund, delete, pay, text, my_orders, my_address]

    async def reply(self, request):
        rng = self.rng
        self.used[self.caller, "calls"] += 1
        self.check(self.used[self.caller, "calls"] <= MODEL_CALLS, "a model limit was passed")
        self.seen[f"depth {request.run.depth}"] += 1
        self.check_text(repr(request.messages), "a model")
        self.check_no_address(repr(request.messages), "a model")
        await self.maybe_cancel()
        if rng.random() < 0.06:
            return AssistantMessage("", [ToolCall("0", "delete")], finish_reason="length")
        if request.messages[-1].role == "tool" and rng.random() < 0.5:
            return AssistantMessage(request.messages[-1].text, usage=Usage(10, 10))
        task = next(one.text for one in reversed(request.messages) if one.role == "user")
        choices = {
            **{name: {} for name in ("wipe", "refund", "text", "my_orders", "my_address")},
            "pay": {"number": next(self.payments)},
            "child": {"task": task},
            "task": {"description": task, "subagent_type": "child"},
            "read_file": {"file_path": self.any_file(), "limit": 2},
        }
        names = [name for name in choices if name in request.run.tools]
        picked = rng.sample(names, rng.randint(1, 3))
        return [ToolCall(str(n), name, choices[name]) for n, name in enumerate(picked)]

    def any_file(self):
        """A path on the disk, as a model would find by listing it."""
        files = sorted(one for one in self.folder.rglob("*") if one.is_file())
        return str(self.rng.choice(files).relative_to(self.folder)) if files else "none"

    async def turn(self, caller):
        """One message, with the answers to its pauses. Some resumes forget what the run had."""
        self.caller, self.threshold = caller, 0
        token = CALLER.set(None if self.by_context else caller)
        try:
            with anyio.CancelScope() as self.scope, suppress(TimeoutError):
                await self.converse(caller)
        except (MiddlewareError, StateError):
            raise
        except EnfoldError:
            self.seen["failed"] += 1
        finally:
            CALLER.reset(token)
        self.seen["cancelled"] += self.scope.cancelled_caught
        if stored := await self.store.read(caller, everything=True):
            self.check_text(b"".join(stored[1]).decode(), "the store")
            self.check_no_address(b"".join(stored[1]).decode(), "the store")

    async def converse(self, caller):
        rng, agent = self.rng, self.agent
        options = {"context": caller if self.by_context else None, "middleware": self.per_call}
        said = rng.choice(["Help me.", f"I am {address(caller)}."])
        thread = await agent.threads.get(caller)
        if thread and thread.status == "unfinished" and rng.random() < 0.5:
            result = await self.resume(caller, None, options)
        else:
            with middleware_scope(*self.scoped):
                new = {"thread_id": caller, "discard_pause": True, **options}
                if rng.random() < 0.5:
                    result = await agent.run(said, **new)
                else:
                    events, result = await streamed(agent.stream(said, **new))
                    self.check_text(repr(events), "the caller")
        while result.status == "paused":
            self.seen["paused"] += 1
            self.check_text(repr(result), "the caller")
            answers = {one.id: rng.choice([m.Approve(), m.Reject()]) for one in result.interrupts}
            asked = {one.id: one.payload["args"]["number"] for one in result.interrupts}
            self.approved.update(asked[id] for id in asked if answers[id] == m.Approve())
            if rng.random() < 0.2:  # a deploy: the payments so far would need no approval
                self.threshold = max(asked.values()) + 1
            self.rejected = {asked[id] for id in asked if answers[id] == m.Reject()}
            result = await self.resume(caller, answers, options)
        self.seen[result.status] += 1
        self.check_text(repr(result), "the caller")

    async def resume(self, caller, answers, options):
        if self.rng.random() < 0.5:
            before = await self.agent.threads.get(caller)
            forgotten = self.rng.choice(["context", "middleware", "scope"])
            try:
                with middleware_scope(*() if forgotten == "scope" else self.scoped):
                    given = {name: value for name, value in options.items() if name != forgotten}
                    return await self.agent.resume(caller, answers, **given)
            except ResumeError:
                self.seen["refused"] += 1
                after = await self.agent.threads.get(caller)
                self.check(after == before, "a refused resume consumed something")
        with middleware_scope(*self.scoped):
            try:
                return await self.agent.resume(caller, answers, **options)
            except ResumeError:
                self.check(False, "a proper resume was refused")
                raise


@wrap_model_call
async def hide_refund(request):
    yield request.replace(tools=[tool for tool in request.tools if tool.name != "refund"])


async def play(seed, tmp_path):
    (folder := tmp_path / str(seed)).mkdir()
    world = World(seed, folder)
    async with world.agent:
        for _ in range(10):
            await world.turn(world.rng.choice(CALLERS))
    return world


@pytest.mark.parametrize("first", [0, pytest.param(1000, marks=pytest.mark.slow)])
async def test_controls_hold_and_nothing_leaks(first, tmp_path):
    seen = Counter()
    for seed in range(first, first + (10 * SEEDS if first else SEEDS)):
        world = await play(seed, tmp_path)
        assert not world.faults, f"seed {seed}"
        seen += world.seen
    endings = ("done", "incomplete", "paused", "refused", "cancelled", "failed")
    assert all(seen[one] >= 5 for one in (*endings, "paid", "depth 2")), seen


def on_disk(self, run, path, data):
    self.write(run, path, data)


def without_inheritance(flag, middleware, owners, having=plans._having):
    return () if flag == "inherit" else having(flag, middleware, owners)


def in_the_clear(self, values):
    return json.dumps(values)


def only_input_by_default(self, input, output, tool_results):
    self._sources = {"input"}


def update_in_place_of_keep(run, changes=None, /, **more):
    run.turn.update({**(changes or {}), **more})


def the_same_for_all(run, value, most):
    return Key(b"")


async def without_a_second_look(self, request):
    rule = self._rules.get(request.tool_call.name)
    return rule if rule and rule.when(request) else None


async def as_written(self, piece, last, read=JsonText.read):
    return await read(self, piece.replace("\\", " "), last)


BUILT_INS = "enfold_middleware"
FAULTS = {
    "a denied tool ran": [
        {"enfold._launch.plans._having": without_inheritance},
        {"enfold._loop.lifecycle._check_controls": lambda turn, at: None},
    ],
    "an unapproved tool ran": [{"enfold._launch.plans._having": without_inheritance}],
    "a tool that was not offered ran": [
        {"enfold._run.calls.Calls.note_withheld": lambda turn, calls: None}
    ],
    "a call that was cut off ran": [{"enfold._loop.loop._is_cut_off": lambda messages: False}],
    "a proper resume was refused": [
        {f"{BUILT_INS}.HumanInTheLoop._rule_for": without_a_second_look}
    ],
    "a model limit was passed": [{"enfold._run.view.RunView.keep": update_in_place_of_keep}],
    "a tool limit was passed": [{"enfold._run.view.RunView.keep": update_in_place_of_keep}],
    "a payment was repeated": [
        {f"{BUILT_INS}.resilience._retry.outcome_is_unknown": lambda error: False}
    ],
    "the other caller's data reached a model": [
        {f"{BUILT_INS}.caching._keys._read_from": the_same_for_all},
        {f"{BUILT_INS}.files._storage.OnDisk.write_private": on_disk},
    ],
    "an address reached a model": [
        {"enfold._launch.plans._having": without_inheritance},
        {f"{BUILT_INS}.guards._guard.Guard.__init__": only_input_by_default},
        {f"{BUILT_INS}.guards._json_text.JsonText.read": as_written},
    ],
    "an address reached the store": [
        {
            f"{BUILT_INS}.guards._sealing.Sealer.seal": in_the_clear,
            f"{BUILT_INS}.guards._sealing.Sealer.open": lambda self, token: json.loads(token),
        }
    ],
}


@pytest.mark.parametrize(
    ("fault", "patches"), [(fault, one) for fault, ways in FAULTS.items() for one in ways]
)
async def test_a_planted_fault_is_found(fault, patches, tmp_path, monkeypatch):
    for name, stand_in in patches.items():
        monkeypatch.setattr(name, stand_in)
    for seed in range(SEEDS):
        if fault in (await play(seed, tmp_path)).faults:
            return
    pytest.fail(f"No seed showed that {fault}.")
