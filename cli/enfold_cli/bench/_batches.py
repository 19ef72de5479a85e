"""Timing the scripted run in batches, inside a measuring process."""

from __future__ import annotations

import gc
import json
import sys
import threading
import traceback
from collections.abc import Iterator
from functools import partial
from time import perf_counter, perf_counter_ns, process_time, process_time_ns
from typing import Any

import anyio

from enfold import Agent, Middleware, OutputError, Tool

from .._errors import CommandError
from ._bound import rebound
from ._clocks import Clock
from ._protocol import MOST_DELAY, Config, HookBatch, RunBatch, Samples, Time
from ._script import Script
from ._stopwatch import Stopwatch, Timed
from ._stubs import close_network, replace_models

TRIES = 5
LEAST_BATCHES = 3
BATCH_SIZES = (1, 2, 5, 10)  # short, so that the machine keeps one speed for most of a batch
HOOKS_SHARE = 0.7  # of the time; the rest is for whole runs
RUN_SECONDS = 3600  # on the skipping clock
MAX_JUMP_THRESHOLD = 5.0  # the real seconds that the loop stays idle before its clock skips

# On Windows the CPU clock ticks too rarely to time one run.
_cpu_ns = perf_counter_ns if sys.platform == "win32" else process_time_ns


def yardstick() -> float:
    """The microseconds of a fixed piece of plain Python, which owes nothing to enfold."""

    def words(count: int) -> Any:
        for n in range(count):
            yield {"role": "user", "text": f"word {n}", "n": n}

    start = _cpu_ns()
    for _ in range(10):
        rows = sorted(words(40), key=lambda row: row["text"])
        " ".join(row["text"].upper() for row in json.loads(json.dumps(rows))).split()
    return (_cpu_ns() - start) / 1e4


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
        self._samples = Samples(tools=[tool.name for tool in tools], called=calls)
        self._script = Script(config, agent, calls)
        self._failures: list[str] = []
        self._refused = 0
        self._blocked_seconds = 0.0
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
                # The timed runs follow each other with no whole run between them. Otherwise a cost
                # that comes in every nth run could fall mostly on the runs that are not timed.
                seconds = self._config.seconds
                for _ in self._batches(count, seconds * HOOKS_SHARE):
                    await self._time_hooks(count)
                for _ in self._batches(count, seconds * (1 - HOOKS_SHARE)):
                    await self._time_whole_runs(count)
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
        fitting = self._config.seconds / LEAST_BATCHES / seconds
        return max((size for size in BATCH_SIZES if size <= fitting), default=1)

    def _batches(self, count: int, seconds: float) -> Iterator[None]:
        """Yield once for each batch of `count` runs. Time lost to other processes is made up."""
        end = process_time() + self._blocked_seconds + seconds
        deadline = perf_counter() + seconds * MOST_DELAY
        runs = 0
        while (
            runs < LEAST_BATCHES * count
            or (process_time() + self._blocked_seconds < end and perf_counter() < deadline)
            or (runs > 50 and runs % 100)  # The slowest 1% should be a whole number of runs.
        ):
            yield
            runs += count
            gc.collect()

    async def _time_hooks(self, count: int) -> None:
        await self._watch.calibrate()
        speed = yardstick()
        runs, bare = [], 0.0
        for _ in range(count):
            bare += await self._time_run(self._bare) / count
            await self._time_run(self._timed)
            runs.append(self._watch.take())
        speed = (speed + yardstick()) / 2
        means = {}
        for label in runs[-1]:
            times = [run[label] for run in runs if label in run]
            cpu, blocked = map(sum, zip(*times, strict=True))
            means[label] = Time(cpu / count, blocked / count)
            self._blocked_seconds += blocked / 1e6
            histogram = self._samples.histograms.setdefault(label, {})
            for time in times:
                rounded = float(f"{sum(time):.3g}")
                histogram[rounded] = histogram.get(rounded, 0) + 1
        self._samples.hook_batches.append(HookBatch(speed, count, bare, means))

    async def _time_whole_runs(self, count: int) -> None:
        speed = yardstick()
        await self._time_run(self._bare)  # The first run after other work is slower.
        bare = sum([await self._time_run(self._bare) for _ in range(count)]) / count
        whole = sum([await self._time_run(self._whole) for _ in range(count)]) / count
        self._samples.run_batches.append(RunBatch((speed + yardstick()) / 2, count, bare, whole))
        # These runs are not timed hook by hook, so take them to block as the latest timed ones did.
        hooks = self._samples.hook_batches[-1].hooks.values()
        self._blocked_seconds += count * sum(time.blocked for time in hooks) / 1e6

    async def _time_run(self, agent: Agent[Any]) -> float:
        """The CPU microseconds of a run that ends well. Those that fail are counted, not timed."""
        for _ in range(TRIES):
            # Move the clock on, so that every run starts with its rate limits refilled.
            self._clock.jump(60)
            self._watch.take()
            self._samples.runs += agent is self._timed
            try:
                with anyio.move_on_after(RUN_SECONDS):
                    start = _cpu_ns()
                    await self._script.run(agent)
                    return (_cpu_ns() - start) / 1e3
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
        if not self._watch.scheduler.knows_queueing:
            samples.notes.append("On this system, time lost to other processes counts as well.")
        if script.pauses:
            samples.notes.append("The run pauses and is resumed, so some hooks run again.")
        if not script.answered:
            samples.notes.append("The run ends before the model has answered.")
        return samples


_NETWORK = (
    "A connection was refused, since measuring uses no network. "
    "Pass --allow-network, or leave that middleware out with --without."
)
