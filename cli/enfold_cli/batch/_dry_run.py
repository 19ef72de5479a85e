"""`--dry-run`: what a job would ask, and about what that would cost."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

from enfold import File, Image, Model, Usage, UserMessage
from enfold.batch import BatchInput
from enfold.batch.jobs import Job
from enfold_middleware import estimate_tokens

from .._terminal import as_text, one_line, safe

_SHOWN_ROWS, _SHOWN_CHARACTERS = 3, 2000
_ASSUMED_REPLY = 200  # tokens


def dry_run(
    job: Job,
    price: Callable[[Model, Usage], SupportsFloat | None] | None,
    settings: Mapping[str, Any],
) -> None:
    count = tokens = 0
    problem = None
    if job.agent.system_prompt:
        _show("system prompt", job.agent.system_prompt)
    for rows in job.pending():
        for row in rows:
            if not isinstance(row, BatchInput):
                problem = problem or row.error
                continue
            message = _as_message(row.input)
            count, tokens = count + 1, tokens + estimate_tokens([message])
            if count <= _SHOWN_ROWS:
                _show(f"row {row.tag[1]}", "\n".join(map(_described, message.content)))
    counts = {"to run": count, "with a result": job.totals.rows, "that cannot run": job.rows.bad}
    counts["past --limit"] = job.rows.count - sum(counts.values())
    parts = (f"{n:,} {words}" for words, n in counts.items() if n or words == "to run")
    print(f"{job.rows.count:,} rows: {', '.join(parts)}.")
    if problem is not None:
        print(f"The first that cannot run is {one_line(str(problem), 300)}")
    if count:
        reply, basis = _reply_tokens(job, settings)
        usage = Usage(tokens // count + _shared_tokens(job), reply)
        print(
            f"Each has about {usage.input_tokens:,} tokens of input, and {reply:,} of output "
            f"({basis}), if it takes one model call."
        )
        if (cost := price and price(job.agent.model, usage)) is None:
            print(f"The price of {job.agent.model.id} is unknown. For a cost, give --price.")
        else:
            total = float(cost) * count
            print(f"Estimated cost: ${total:,.{4 if total < 1 else 2}f}.")


def _as_message(given: Any) -> UserMessage:
    """Messages in a row's `input` are shown, and counted, as their JSON."""
    if isinstance(given, list) and all(isinstance(part, str | File | Image) for part in given):
        return UserMessage(given)
    return UserMessage([as_text(given)])


def _described(part: str | File | Image) -> str:
    if isinstance(part, File):
        return f"[the file {part.name}, {len(part.data):,} bytes]"
    return part if isinstance(part, str) else "[an image]"


def _show(title: str, text: str) -> None:
    more = "..." if len(text) > _SHOWN_CHARACTERS else ""
    print(f"--- {one_line(title, 100)}\n{safe(text[:_SHOWN_CHARACTERS])}{more}\n")


def _shared_tokens(job: Job) -> int:
    """Those that every request has, beside the row's own."""
    plan = job.agent.runner.plans.plain
    shared: list[Any] = [job.agent.system_prompt, plan.output and plan.output.schema]
    shared += [[tool.name, tool.description, tool.parameters] for tool in plan.tools.values()]
    return sum(estimate_tokens(as_text(one)) for one in shared if one)


def _reply_tokens(job: Job, settings: Mapping[str, Any]) -> tuple[int, str]:
    if job.totals.output_tokens:
        done = job.totals.statuses["done"]
        return round(job.totals.output_tokens / done), f"the mean of the {done:,} done"
    if isinstance(most := settings.get("max_tokens"), int):
        return most, "the most that --max-tokens allows"
    return _ASSUMED_REPLY, "a guess; run some rows with --limit to measure it"
