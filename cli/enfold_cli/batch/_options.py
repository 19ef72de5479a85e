"""The options of `enfold batch`."""

from __future__ import annotations

import argparse
from typing import Any

import msgspec

from enfold.batch.tables import FORMATS

from .._arguments import json_of, number_of
from .._loading import TARGET_HELP
from .._loops import add_loop_option
from ._agent import MODEL_RETRIES
from ._provider_batch import add_provider_batch_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, amount = number_of(int), number_of(float)
    add = parser.add_argument
    parser.usage = "enfold batch (AGENT | --model MODEL) INPUT... [-o FILE] [options]"
    # With nargs="?", argparse would not let an option stand between these two.
    add("agent", metavar="AGENT", help=TARGET_HELP).required = False
    inputs = "tables, or a folder or glob of documents; - is stdin"
    add("input", metavar="INPUT", nargs="+", help=inputs).required = False
    outputs = ".jsonl, .csv, .parquet, .xlsx or .gz (default: JSON Lines on stdout, no resume)"
    add("-o", "--output", default="-", metavar="FILE", help=outputs)
    add("--dry-run", action="store_true", help="show the first prompts and the cost; call nothing")
    add("--limit", type=count, metavar="N", help="run only the first N rows")

    add = parser.add_argument_group("what to ask").add_argument
    add("--model", help="a model in place of an agent, such as openai:gpt-5.5")
    add("--prompt", metavar="TEMPLATE", help='the input, from fields: "Summarize: {title}"')
    add("--prompt-file", metavar="FILE", help="the same, from a file")
    add(
        "--schema", metavar="FILE", help="a JSON Schema for the answer, whose fields become columns"
    )
    add("--system", metavar="TEXT", help="the system prompt")
    add("--context", type=json_of(Any), metavar="JSON", help="the context of rows that have none")

    add("--temperature", type=number_of(float, zero=True), metavar="T", help="a model setting")
    add("--max-tokens", type=count, metavar="N", help="the longest reply")
    add("--setting", type=_setting, action="append", metavar="NAME=VALUE", help="any other")

    add = parser.add_argument_group("reading the input").add_argument
    add("--format", choices=FORMATS, help="default: by the file's name, or jsonl")
    add("--id-column", metavar="NAME", help="a column of unique ids")
    add("--file-root", metavar="DIR", help="of the files that {column:file} attaches")
    add("--sheet", metavar="NAME", help="of a workbook (default: the one that has the columns)")
    add("--encoding", default="utf-8", metavar="NAME", help="such as cp1252 (default: utf-8)")
    add("--max-row-size", type=count, default=1_000_000, metavar="N", help="default: 1,000,000")

    add = parser.add_argument_group("limits").add_argument
    add(
        "--concurrency",
        type=count,
        metavar="N",
        help="rows in flight (default: 16, or 10,000 with --provider-batch)",
    )
    add("--requests-per-minute", "--rpm", type=amount, metavar="N", help="for the whole job")
    add("--tokens-per-minute", "--tpm", type=amount, metavar="N", help="for the whole job")
    add("--max-cost", type=amount, metavar="DOLLARS", help="start no row once this is spent")
    add("--token-budget", type=count, metavar="N", help="the same, in tokens")
    add("--price", type=_price, metavar="IN,OUT", help="the model's dollars per million tokens")
    add("--timeout", type=amount, metavar="SECONDS", help="for each row")

    add = parser.add_argument_group("failures and pauses").add_argument
    add(
        "--retries",
        type=number_of(int, zero=True),
        metavar="N",
        help=f"of each model call (default: {MODEL_RETRIES} with --model, none added to an agent)",
    )
    add("--retry-failed", action="store_true", help="run the output's failed rows again")
    add("--keep-going", action="store_true", help="do not stop when most rows fail")
    add("--store", help="keep the rows' threads in this SQLite file or postgresql:// DSN")
    add("--no-threads", action="store_true", help="give rows no thread, so they cannot pause")

    add_provider_batch_arguments(parser)

    add = parser.add_argument_group("scaling out, with enfold[dask]").add_argument
    add("--workers", type=count, metavar="N", help="processes to run the rows in")
    add("--scheduler", metavar="ADDRESS", help="use this Dask cluster's workers")
    add("--redis", metavar="URL", help="share the rate limits here, rather than divide them")

    parser.add_argument("--ordered", action="store_true", help="write results in the input's order")
    add_loop_option(parser)


def _setting(text: str) -> tuple[str, Any]:
    """The value is JSON, or else text."""
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError("give a name and a value, as in top_p=0.9")
    try:
        return name, msgspec.json.decode(value)
    except ValueError:
        return name, value


def _price(text: str) -> dict[str, float]:
    rates = text.split(",")
    if len(rates) != 2:
        raise argparse.ArgumentTypeError("give the input's and the output's, as in 0.25,2")
    return dict(zip(("input", "output"), map(number_of(float, zero=True), rates), strict=True))
