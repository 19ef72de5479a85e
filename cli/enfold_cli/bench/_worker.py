"""One measuring process: `python -m enfold_cli.bench._worker FOLDER` does the job in FOLDER."""

from __future__ import annotations

import gc
import json
import sys
import threading
import traceback
from functools import partial
from pathlib import Path
from time import perf_counter, process_time_ns
from typing import Any

import anyio
import msgspec

from enfold import Agent, EnfoldError, Hook, Middleware, Model, OutputError, Tool, Toolset

from .._errors import CommandError, UsageError
from .._loading import load_agent
from ._clocks import Clock, run_skipping
from ._job import Batch, Failure, Job, Samples
from ._script import Script
from ._stand_ins import StandInTools, close_network, replace_models, replace_storage
from ._stopwatch import Stopwatch

TRIES = 5
LEAST_BATCHES = 3
MOST_RUNS = 20  # in a batch; a cost that comes more rarely than this can slip past the median
RUN_SECONDS = 3600  # on the skipping clock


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

    def __init__(self, job: Job, clock: Clock, agent: Agent[Any], tools: list[Tool], last: Any):
        self._job, self._clock, self._watch = job, clock, Stopwatch()
        self._samples = Samples(tools=_tools_to_call(job.workload.tools, tools))
        self._script = Script(job, agent, self._samples.tools)
        self._failures: list[str] = []
        self._refused = 0
        self._watch.untimed.add(id(last))
        self._whole = agent.with_middleware(last)
        self._timed = agent.replace(
            model=_rebound(agent.model, self._watch),
            middleware=[self._watch, *agent.middleware, last],
        )
        self._bare = agent.replace(model=_rebound(agent.model), tools=tools, middleware=[last])
        replace_models(self._script.reply)
        if not job.allow_network:
            close_network(self._note_refusal)

    async def measure(self) -> Samples:
        try:
            async with self._whole:  # its copies share what is open
                count = await self._rehearse()
                gc.freeze()
                gc.disable()  # a collection would be charged to whichever hook it fell in
                end, batches = perf_counter() + self._job.seconds, self._samples.batches
                while len(batches) < LEAST_BATCHES or perf_counter() < end:
                    batches.append(await self._batch(count))
                    gc.collect()
        except CommandError:
            raise
        except Exception as error:
            raise CommandError(self._explain(error, "Opening or closing the agent")) from None
        return self._summed_up()

    async def _rehearse(self) -> int:
        """Let hooks do what they do only once, and return how many runs make a batch."""
        # A jump must not time out a thread or a connection that is merely at work.
        self._clock.autojump_threshold = 5 if self._job.allow_network else 0.25
        await self._succeed(self._timed)
        if not self._job.allow_network:
            self._clock.autojump_threshold = 0.05 if threading.active_count() > 1 else 0
        start = perf_counter()
        for agent in (self._bare, self._whole, self._timed):
            await self._succeed(agent)
        seconds = perf_counter() - start
        for account in self._watch.accounts.values():
            account.calls = 0
        self._samples.runs = 0
        return max(1, min(MOST_RUNS, int(self._job.seconds / LEAST_BATCHES / seconds)))

    async def _batch(self, count: int) -> Batch:
        speed = yardstick()
        bare = [await self._succeed(self._bare) for _ in range(count)]
        whole = [await self._succeed(self._whole) for _ in range(count)]
        await self._watch.calibrate()
        hooks: dict[str, float] = {}
        for _ in range(count):
            await self._succeed(self._timed)
            for label, time in self._watch.take().items():
                hooks[label] = hooks.get(label, 0) + time / count / 1e3
        return Batch((speed + yardstick()) / 2, sum(bare) / count, sum(whole) / count, hooks)

    async def _succeed(self, agent: Agent[Any]) -> float:
        """The CPU microseconds of a run that ends well. Those that fail are counted, not timed."""
        for _ in range(TRIES):
            self._clock.jump(60)  # every run finds its rate limits rested
            self._watch.take()
            self._samples.runs += agent is self._timed
            try:
                with anyio.move_on_after(RUN_SECONDS):
                    start = process_time_ns()
                    await self._script.play(agent)
                    return (process_time_ns() - start) / 1e3
                raise CommandError("A run never ended: a hook waits for what does not come.")
            except CommandError:
                raise
            except Exception as error:
                self._failures.append(self._explain(error, "The run"))
            finally:
                await agent.threads.delete(self._script.thread_id)
        raise CommandError(self._failures[-1])

    def _note_refusal(self) -> None:
        self._refused += 1

    def _explain(self, error: BaseException, otherwise: str) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        labels = (account.label for raised, account in self._watch.raised if raised is error)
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
        samples.calls = {one.label: one.calls for one in self._watch.accounts.values()}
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


class _Timed(Middleware):
    """A middleware that is bound to a model, where `instrument` does not reach."""

    def __init__(self, bound: Middleware, watch: Stopwatch) -> None:
        self._bound, self._watch, self.models = bound, watch, bound.models

    def hooks(self) -> list[Hook]:
        return [self._watch.instrument(hook) for hook in self._bound.hooks()]


def _rebound(model: Any, watch: Stopwatch | None = None) -> Model:
    """The model with its bound middleware timed by `watch`, or else without them."""
    if not (isinstance(getattr(model, "model", None), Model) and hasattr(model, "middleware")):
        return model  # type: ignore[no-any-return]
    inner = _rebound(model.model, watch)
    return (
        inner.with_middleware(*(_Timed(one, watch) for one in model.middleware)) if watch else inner
    )


def _tools_to_call(wanted: list[str] | None, tools: list[Tool]) -> list[str]:
    if wanted is None:
        return [tool.name for tool in tools if not tool.return_direct][:1]
    names = [tool.name for tool in tools]
    if unknown := [name for name in wanted if name not in names]:
        raise UsageError(f"There is no tool {unknown[0]!r}. Tools: {', '.join(names) or 'none'}.")
    return wanted


async def measure(job: Job, agent: Agent[Any], clock: Clock) -> Samples:
    toolsets = [one for one in agent.tools if isinstance(one, Toolset)]
    names = [one.name for one in (*agent.middleware, *toolsets)]
    if unknown := [name for name in job.without if name not in names]:
        raise UsageError(f"--without {unknown[0]} is not among: {', '.join(names) or 'none'}.")
    stack = [one for one in (*agent.middleware, *toolsets) if one.name not in job.without]
    stand_ins = StandInTools(job.workload.result)
    own = stand_ins.of(one for one in agent.tools if isinstance(one, Tool))
    brought = []
    for one in stack:
        try:
            brought += await stand_ins.put_into(one)
        except Exception as error:
            raise CommandError(
                f"{one.name} cannot list its tools: {error!r}. Leave it out with --without."
            ) from None
    agent = agent.replace(tools=own, middleware=stack)
    return await Bench(job, clock, agent, [*dict.fromkeys(own + brought)], stand_ins).measure()


def main(folder: Path) -> None:
    job = msgspec.json.decode((folder / "job.json").read_bytes(), type=Job)
    outcome: Samples | Failure
    try:
        agent = load_agent(job.target)
        replace_storage(folder)
        outcome = run_skipping(job.loop, partial(measure, job, agent))
    except EnfoldError as error:
        outcome = Failure(str(error), isinstance(error, UsageError))
    (folder / "outcome.json").write_bytes(msgspec.json.encode(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
