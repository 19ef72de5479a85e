"""`--provider-batch`. Beside the output `NAME`, it adds these files:

- `NAME.batches`, the record of the `BatchModel`
- `NAME.threads`, the rows' threads, for an agent that needs them and has no durable store
"""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from enfold import Agent, Model, ModelError, WrappedModel, models
from enfold.batch.jobs import Output
from enfold.stores import SQLiteStore

from .._arguments import number_of
from .._errors import CommandError, UsageError
from .._loops import run_on
from .._terminal import one_line, tell


def add_provider_batch_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("half price, within a day, at OpenAI or Anthropic").add_argument
    add("--provider-batch", action="store_true", help="send model calls through the batch API")
    add("--poll-interval", type=number_of(float), default=30, metavar="SECONDS", help="default: 30")
    add("--cancel-batches", action="store_true", help="cancel this job's running batches, and exit")


def with_provider_batch(agent: Agent[Any], args: argparse.Namespace) -> Agent[Any]:
    """The agent to run. One that has a `BatchModel` of its own keeps it."""
    record = _record_of(args)
    if not (args.provider_batch or args.cancel_batches or agent.model.batched):
        if record is not None and record.exists() and not args.dry_run:
            raise UsageError(
                f"{record} has requests that were sent to the provider's batch API. To collect "
                "them, add --provider-batch. To pay for them again instead, delete that file."
            )
        return agent
    if args.workers or args.scheduler:
        raise UsageError("One process sends a provider's batches. Drop --workers and --scheduler.")
    if args.no_threads:
        raise UsageError("A provider's batches need threads to be resumed. Drop --no-threads.")
    if record is None and args.dry_run:
        record = Path("unused.batches")  # A dry run only needs the model's price.
    if record is None:
        raise UsageError("A provider's batches take hours, so give a file to resume from: -o FILE.")
    if not agent.model.batched:
        agent = agent.replace(model=_batched(agent.model, record, args.poll_interval))
    may_change = args.agent is not None and bool(agent.tools or agent.middleware)
    if may_change and not agent.store.durable:
        agent = agent.replace(store=SQLiteStore(record.with_suffix(".threads")))
    return agent


def _record_of(args: argparse.Namespace) -> Path | None:
    path = Path(args.output).expanduser()
    if args.output == "-" or (path.exists() and not path.is_file()):
        return None
    return Output(path).beside("batches")


def _batched(model: Model, record: Path, interval: float) -> Model:
    if isinstance(model, WrappedModel) and model.middleware:
        return _batched(model.model, record, interval).with_middleware(*model.middleware)
    try:
        return models.BatchModel(model, record, gather=min(5, interval), poll_interval=interval)
    except ValueError as error:
        raise UsageError(str(error)) from None


def cancel_batches(agent: Agent[Any], args: argparse.Namespace) -> None:
    model = agent.model
    while not isinstance(model, models.BatchModel):
        assert isinstance(model, WrappedModel)
        model = model.model
    try:
        with _showing_log():
            count = run_on(args.loop, model.cancel)
    except ModelError as error:
        raise CommandError(one_line(str(error), 400)) from None
    tell(
        f"Cancelled {count} batch(es). Without --cancel-batches, the job collects what was "
        "answered, and sends the rest again."
    )


@contextmanager
def reporting_batches(agent: Agent[Any], args: argparse.Namespace) -> Iterator[None]:
    """Show each batch as it leaves and ends, and afterwards say what is left."""
    if not agent.model.batched or (record := _record_of(args)) is None:
        yield
        return
    with _showing_log():
        yield
    if record.exists():
        tell(
            f"Keep {record.name}: it has what was sent, so that it is not paid for again. Running "
            "batches go on at the provider. To stop them, add --cancel-batches."
        )


class _Teller(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(sys.stderr):
            tell(one_line(record.getMessage(), 400))


@contextmanager
def _showing_log() -> Iterator[None]:
    logger, handler = logging.getLogger("enfold.provider_batches"), _Teller()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
