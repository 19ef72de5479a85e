"""One measuring process: `python -m enfold_cli.bench._worker FOLDER` reads FOLDER/config.json."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from enfold import Agent, EnfoldError, Tool, Toolset

from .._errors import CommandError, UsageError
from .._loading import load_agent
from ._batches import Bench
from ._bound import bound_to, rebound
from ._clocks import Clock, run_skipping
from ._protocol import Config, Failure, Samples
from ._stubs import StubTools, replace_caches, replace_stores


def _tools_to_call(wanted: list[str] | None, tools: list[Tool]) -> list[str]:
    if wanted is None:
        return [tool.name for tool in tools if not tool.return_direct][:1]
    names = [tool.name for tool in tools]
    if unknown := [name for name in wanted if name not in names]:
        raise UsageError(f"There is no tool {unknown[0]!r}. Tools: {', '.join(names) or 'none'}.")
    return wanted


async def measure(config: Config, agent: Agent[Any], clock: Clock) -> Samples:
    toolsets = [one for one in agent.tools if isinstance(one, Toolset)]
    names = [one.name for one in (*agent.middleware, *toolsets, *bound_to(agent.model))]
    if unknown := [name for name in config.without if name not in names]:
        raise UsageError(f"--without {unknown[0]} is not among: {', '.join(names) or 'none'}.")
    stack = [one for one in (*agent.middleware, *toolsets) if one.name not in config.without]
    stubs = StubTools(config.workload.result)
    own = stubs.of(one for one in agent.tools if isinstance(one, Tool))
    brought = []
    for one in stack:
        try:
            brought += await stubs.put_into(one)
        except Exception as error:
            raise CommandError(
                f"{one.name} cannot list its tools: {error!r}. Leave it out with --without."
            ) from None
    model = rebound(agent.model, lambda one: None if one.name in config.without else one)
    agent = agent.replace(model=model, tools=own, middleware=stack)
    tools = [*dict.fromkeys(own + brought)]
    calls = _tools_to_call(config.workload.tools, tools)
    return await Bench(config, clock, agent, tools, calls, stubs).measure()


def main(folder: Path) -> None:
    config = msgspec.json.decode((folder / "config.json").read_bytes(), type=Config)
    outcome: Samples | Failure
    try:
        agent = load_agent(config.target)
        replace_stores()
        replace_caches(folder)
        outcome = run_skipping(config.loop, partial(measure, config, agent))
    except EnfoldError as error:
        outcome = Failure(str(error), isinstance(error, UsageError))
    (folder / "outcome.json").write_bytes(msgspec.json.encode(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
