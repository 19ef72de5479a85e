"""Upgrading a job of format 1, which knew a result by its row's id and the input as a whole."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Iterator
from typing import Any

import msgspec

from .._items import BatchInput
from ..tables import TableError
from ._output import Manifest, Output, digest_of, replacing
from ._rows import Rows


def _as_read_then(rows: Rows) -> Iterator[tuple[str, list[Any]]]:
    """Each row's key, and the row as format 1 had it. An empty row had no position then."""
    position = 0
    for page in rows.pages:
        for key, id, given in zip(page.keys, page.ids, page.inputs, strict=True):
            if key is not None:
                one = given if isinstance(given, BatchInput) else BatchInput(given)
                yield key, [position if id is None else id, one.input, one.thread_id, one.context]
                position += 1


def check_fingerprint(output: Output, manifest: Manifest, rows: Rows, settings: list[Any]) -> None:
    encode = msgspec.json.Encoder(order="sorted", enc_hook=repr).encode
    digest = hashlib.sha256(encode(settings))
    for _, row in _as_read_then(rows):
        digest.update(encode(row))
    if digest.hexdigest() != manifest.fingerprint:
        raise TableError(
            f"{output.path} was begun by an earlier enfold, and the input, the prompt, the system "
            "prompt or the context has changed since. Run it once as it was, after which its rows "
            "may change. Or choose another output."
        )


def first_ids(output: Output, manifest: Manifest, rows: Rows) -> Iterator[tuple[str, str]]:
    """The key and the id that each row had in format 1, where the id also named its thread."""
    if manifest.format == 1:
        yield from ((key, str(row[0])) for key, row in _as_read_then(rows))
    elif output.ids.exists():
        with output.ids.open("rb") as file:
            yield from map(msgspec.json.Decoder(tuple[str, str]).decode, file)


def upgrade(output: Output, manifest: Manifest, rows: Rows, asked: dict[str, Any]) -> None:
    """The manifest changes last, so after a kill this is simply done again."""
    with replacing(output.ids, like=output.path) as file:
        file.writelines(
            msgspec.json.encode(one) + b"\n" for one in first_ids(output, manifest, rows)
        )
    if output.results != output.path:  # It holds JSON Lines, whatever its name says.
        with replacing(output.results, like=output.path) as file, output.path.open("rb") as lines:
            shutil.copyfileobj(lines, file)
        manifest.written = [digest_of(output.path)]
    manifest.format, manifest.fingerprint, manifest.asked = 2, "", asked
    output.save(manifest)
