"""Timing the scripted run in batches, inside a measuring process."""

from __future__ import annotations

import gc
import json
import threading
import traceback
from functools import partial
from time import perf_counter, process_time_ns
from typing import Any

import anyio

from enfold import Agent, Middleware, OutputError, Tool

from .._errors import CommandError
from ._bound import rebound
from ._clocks import Clock
from ._protocol import Batch, Config, Samples
from ._script import Script
from ._stopwatch import Stopwatch, Timed
from ._stubs import close_network, replace_models

TRIES = 5
LEAST_BATCHES = 3
MOST_RUNS = 20  # in a batch; a cost that comes more rarely than this can slip past the median
RUN_SECONDS = 3600  # on the skipping clock
MAX_JUMP_THRESHOLD = 5.0  # the real seconds that the loop stays idle before its clock skips


def yardstick() -> float:
    """The microseconds of a fixed piece of plain Python, which owes nothing to enfold."""

    def words(count: int) -> Any:
        for n in range(count):
            yield {"role": "user", "text": f"word {n}", "n": n}

    start = process_time_ns()
    for _ in range(10):
        rows = sorted(words(40), key=lambda row: row["text"])
        " ".join(row["text"].upper() for row in json.loads(json.dumps(rows))).split()
    return (process_time_ns() - start) / 1e4


class Bench:
    """The same run on three agents in turn: with no middleware, with all, and with all timed."""

    def __init__(
        self,
        config: Config,
        clock: Clock,
        agent: Agent[Any],
        tools: list[Tool],
        calls: list[str],
        stubs: Middleware,
    ) -> None:
        self._config, self._clock, self._watch = config, clock, Stopwatch()
        self._samples = Samples(tools=calls)
        self._script = Script(config, agent, calls)
        self._failures: list[str] = []
        self._refused = 0
        last = [stubs, self._script]
        self._watch.untimed.update(map(id, last))
        self._whole = agent.with_middleware(*last)
        self._timed = agent.replace(
            model=rebound(agent.model, partial(Timed, self._watch)),
            middleware=[self._watch, *agent.middleware, *last],
        )
        self._bare = agent.replace(
            model=rebound(agent.model, lambda _: None), tools=tools, middleware=last
        )
        replace_models(self._script.reply)
        if not config.allow_network:
            close_network(self._note_refusal)

    async def measure(self) -> Samples:
        try:
            async with self._whole:  # its copies share what is open
                count = await self._warm_up()
                gc.freeze()
                gc.disable()  # a collection would be charged to whichever hook it fell in
                end, batches = perf_counter() + self._config.seconds, self._samples.batches
                while len(batches) < LEAST_BATCHES or perf_counter() < end:
                    batches.append(await self._batch(count))
                    gc.collect()
        except CommandError:
            raise
        except Exception as error:
            raise CommandError(self._explain(error, "Opening or closing the agent")) from None
        return self._summed_up()

    async def _warm_up(self) -> int:
        """Let hooks do what they do only once, and return how many runs make a batch."""
        # Wait before skipping the clock, or work in a thread or on a connection could time out.
        self._clock.autojump_threshold = MAX_JUMP_THRESHOLD if self._config.allow_network else 0.25
        await self._time_run(self._timed)
        if self._clock.autojump_threshold == 0.25:
            self._clock.autojump_threshold = 0.05 if threading.active_count() > 1 else 0
        start = perf_counter()
        for agent in (self._bare, self._whole, self._timed):
            await self._time_run(agent)
        seconds = perf_counter() - start
        for timer in self._watch.timers.values():
            timer.calls = 0
        self._samples.runs = 0
        return max(1, min(MOST_RUNS, int(self._config.seconds / LEAST_BATCHES / seconds)))

    async def _batch(self, count: int) -> Batch:
        speed = yardstick()
        bare, whole = await self._mean(self._bare, count), await self._mean(self._whole, count)
        await self._watch.calibrate()
        hooks: dict[str, float] = {}
        for _ in range(count):
            await self._time_run(self._timed)
            for label, time in self._watch.take().items():
                hooks[label] = hooks.get(label, 0) + time / count / 1e3
        return Batch((speed + yardstick()) / 2, bare, whole, hooks)

    async def _mean(self, agent: Agent[Any], count: int) -> float:
        await self._time_run(agent)  # the first run after other work is slower, whatever its stack
        return sum([await self._time_run(agent) for _ in range(count)]) / count

    async def _time_run(self, agent: Agent[Any]) -> float:
        """The CPU microseconds of a run that ends well. Those that fail are counted, not timed."""
        for _ in range(TRIES):
            # Move the clock on, so that every run starts with its rate limits refilled.
            self._clock.jump(60)
            self._watch.take()
            self._samples.runs += agent is self._timed
            try:
                with anyio.move_on_after(RUN_SECONDS):
                    start = process_time_ns()
                    await self._script.run(agent)
                    return (process_time_ns() - start) / 1e3
                failure = "A run never ended: a hook waits for what does not come."
                if not self._raise_jump_threshold():
                    raise CommandError(failure)
            except CommandError:
                raise
            except Exception as error:
                failure = self._explain(error, "The run")
                if not (isinstance(error, TimeoutError) and self._raise_jump_threshold()):
                    self._failures.append(failure)
            finally:
                await agent.threads.delete(self._script.thread_id)
        raise CommandError(failure)

    def _raise_jump_threshold(self) -> bool:
        """The clock may have skipped to a deadline while a thread or a process was at work."""
        before = self._clock.autojump_threshold
        self._clock.autojump_threshold = min(max(0.05, 5 * before), MAX_JUMP_THRESHOLD)
        return before < MAX_JUMP_THRESHOLD

    def _note_refusal(self) -> None:
        self._refused += 1

    def _explain(self, error: BaseException, otherwise: str) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        labels = (timer.label for raised, timer in self._watch.raised if raised is error)
        where = traceback.extract_tb(error.__traceback__)[-1]
        advice = "Fit the run to it (see --help), or leave a middleware out with --without."
        if self._refused:
            advice = _NETWORK
        elif isinstance(error, OutputError):
            advice = "Give a valid answer with --reply."
        return (
            f"{next(labels, '') or otherwise} raised {type(error).__name__} at {where.filename}:"
            f"{where.lineno}: {str(error).rstrip('.')}. {advice}"
        )

    def _summed_up(self) -> Samples:
        samples, script = self._samples, self._script
        samples.calls = {one.label: one.calls for one in self._watch.timers.values()}
        if self._failures:
            samples.notes.append(f"Some runs failed, and are left out. {self._failures[0]}")
        elif self._refused:
            samples.notes.append(_NETWORK)
        if script.pauses:
            samples.notes.append("The run pauses and is resumed, so some hooks run again.")
        if not script.answered:
            samples.notes.append("The run ends before the model has answered.")
        return samples


_NETWORK = (
    "A connection was refused, since measuring uses no network. "
    "Pass --allow-network, or leave that middleware out with --without."
)
