"""Downloading and converting the default model: a program, whose argument is the file to write.

It runs as a child process because a download in a thread could not be cancelled. It may be
killed at any moment: the file appears by a rename, and the next fetch clears away the rest.
On failure it prints the cause to stdout. Progress goes to stderr.
"""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import hf_hub_download

from ._cache import REPOSITORY, REVISION
from ._convert import FILES, convert


def fetch(target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(target.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        _say(f"Waiting for another process to fetch {REPOSITORY}.")
        lock.acquire()
    work = target.with_suffix(".partial")
    try:
        if not target.exists():
            shutil.rmtree(work, ignore_errors=True)
            _build(work, target)
    finally:
        shutil.rmtree(work, ignore_errors=True)
        lock.release()


def _build(work: Path, target: Path) -> None:
    _say(f"Fetching {REPOSITORY} (712 MB) from Hugging Face. This happens once.")
    for name in FILES:
        hf_hub_download(REPOSITORY, name, revision=REVISION, local_dir=work)
    _say(f"Converting it to {target}")
    draft = work / target.name
    convert(work, draft)
    with draft.open("r+b") as file:
        os.fsync(file.fileno())  # or a power cut could leave a torn file under the final name
    draft.replace(target)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    try:
        fetch(Path(sys.argv[1]))
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        sys.stdout.buffer.write(f"{type(error).__name__}: {error}".encode(errors="replace"))
        sys.exit(1)
