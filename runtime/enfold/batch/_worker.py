"""The functions that run on a Dask worker: the task, and the client's calls beside it."""

from __future__ import annotations

import pickle
import signal
import threading
import time
from typing import Any

import distributed
from msgspec import structs

from ._share import Report, Rows, Share, Terms

_shares: dict[tuple[str, str], Share] = {}  # Several workers may live in one process.


def begin(name: str, setup: bytes, terms: Terms, own_process: bool, dask_worker: Any) -> None:
    if own_process and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the client, which ends us.
    key = name, dask_worker.address
    if (earlier := _shares.get(key)) is not None:
        earlier.terms = structs.replace(terms, stop=True)  # The client took it for lost.
    share = _shares[key] = Share(terms, dask_worker)

    def run() -> None:
        share.run(setup)
        if share.is_abandoned() and _shares.get(key) is share:  # No client will come for it.
            del _shares[key]

    threading.Thread(target=run, name="enfold batch", daemon=True).start()


def check_in(name: str, terms: Terms, dask_worker: Any) -> Report:
    if (share := _shares.get((name, dask_worker.address))) is None:
        return Report("closed")
    report = share.report(terms)
    if report.stage == "closed":
        _shares.pop((name, dask_worker.address), None)
    return report


def run_chunk(name: str, rows: bytes) -> Rows:
    """The task. It returns the items that it has, and the client submits any other rows again."""
    dask: Any = distributed  # It is only partly annotated.
    key, deadline = (name, dask.get_worker().address), time.monotonic() + 1
    while (share := _shares.get(key)) is None or share.stage == "closed":
        if time.monotonic() > deadline:
            return []  # This worker has no part in the batch, or not yet.
        time.sleep(0.02)
    chunk = share.add(pickle.loads(rows))
    # While the task holds its thread, Dask sees a busy worker and keeps other chunks for others.
    # Once the agent has room, giving up the thread lets Dask send the next.
    share.wait_for(chunk.has_made_room)
    if not chunk.is_done.is_set():
        dask.secede()
        share.wait_for(chunk.is_done)
    chunk.returned = time.monotonic()
    return chunk.items
