"""The job that the options describe."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec

from enfold import Agent
from enfold.batch.jobs import Job, Output, Rows, Template, released_suffixes
from enfold.batch.tables import Files

from .._errors import CommandError, UsageError


def complete(args: argparse.Namespace) -> None:
    """Tell the agent from the inputs, and read the files that options name."""
    args.input = args.input or []
    if args.agent and args.model and not _names_agent(args.agent):
        args.agent, args.input = None, [args.agent, *args.input]
    if not args.input or (args.agent is None) == (args.model is None):
        raise UsageError(
            "Name an agent or a model, and then the input: `enfold batch app:agent in.jsonl`, or "
            "`enfold batch --model openai:gpt-5.5 in.jsonl`. For stdin, the input is `-`."
        )
    if args.prompt_file is not None:
        if args.prompt is not None:
            raise UsageError("Give --prompt or --prompt-file, and not both.")
        args.prompt = _read(args.prompt_file).strip()
    if args.schema is not None:
        try:
            args.schema = msgspec.json.decode(_read(args.schema), type=dict[str, Any])
        except msgspec.DecodeError as error:
            raise UsageError(f"{args.schema} is not a JSON Schema: {error}.") from None
        if not args.schema.keys() & {
            "properties",
            "type",
            "enum",
            "$ref",
            "anyOf",
            "oneOf",
            "allOf",
        }:
            raise UsageError(
                "--schema would accept any answer. Write a JSON Schema, as in "
                '{"type": "object", "properties": {"label": {"type": "string"}}}.'
            )
    named = {"temperature": args.temperature, "max_tokens": args.max_tokens}
    args.settings = {name: value for name, value in named.items() if value is not None}
    args.settings |= dict(args.setting or ())
    if reserved := args.settings.keys() & {"model", "messages", "input", "stream", "api_key"}:
        raise UsageError(f"{reserved.pop()} is no model setting, so --setting cannot give it.")


def _names_agent(word: str) -> bool:
    return re.fullmatch(r".+:[\w.]+", word) is not None and not os.path.exists(word)


def _read(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


@contextmanager
def open_job(args: argparse.Namespace, agent: Agent[Any]) -> Iterator[Job]:
    with ExitStack() as stack:
        output = _output(args, stack)
        file = output if isinstance(output, Output) else None
        files = Files(
            args.input,
            args.format,
            encoding=args.encoding,
            sheet=args.sheet,
            max_row_size=args.max_row_size,
            suffixes=released_suffixes(file),
            output=file.path if file else None,
        )
        if files.documents:
            rows = Rows(Template(args.prompt or "", attach="file"), "file", trust_paths=True)
        else:
            template = None if args.prompt is None else Template(args.prompt)
            rows = Rows(template, args.id_column, file_root=args.file_root)
        stack.callback(rows.close)
        rows.read(files, keep_columns=file is not None and file.is_table)
        if not rows.count:
            raise UsageError(f"{files.name} has no rows.")
        may_pause = args.agent is not None and bool(agent.tools or agent.middleware)
        job = Job(
            agent,
            rows,
            output,
            asked={
                "prompt": args.prompt,
                "system prompt": args.system,
                "schema": args.schema,
            },
            settings=args.settings,
            context=args.context,
            threads=(agent.store.durable or may_pause) and not args.no_threads,
            retry_failed=args.retry_failed,
            limit=args.limit,
        )
        with closing(job):
            job.open(read_only=args.dry_run)
            yield job


def _output(args: argparse.Namespace, stack: ExitStack) -> Output | IO[bytes]:
    path = Path(args.output).expanduser()
    if args.output != "-" and (path.is_file() or not path.exists()):
        return Output(path)
    if args.output == "-" or args.dry_run:
        return sys.stdout.buffer
    try:  # It is a pipe or a device, from which nothing can be resumed.
        return stack.enter_context(path.open("wb", buffering=0))
    except OSError as error:
        raise CommandError(f"Cannot write {path}: {error.strerror}.") from None
