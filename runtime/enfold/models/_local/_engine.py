"""llama.cpp, loaded once for each file and kept until the process exits.

Everything here blocks, so it is called from a worker thread.
"""

from __future__ import annotations

import atexit
import os
import secrets
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..._support.extras import needs_extra
from ...errors import BadRequestError, MissingExtraError, ServerError

_MAX_THREADS = 8  # memory bandwidth is the limit beyond this
_BATCH = 128  # prompt tokens read between two chances to cancel

_servers: dict[tuple[Path, int], Any] = {}
_loading = threading.Lock()
_owner: int | None = None  # the process that has llama.cpp's threads


def is_loaded(path: Path, context_window: int) -> bool:
    return (path, context_window) in _servers


def load(path: Path, context_window: int) -> None:
    global _owner
    _refuse_fork()
    with _loading:
        if not is_loaded(path, context_window):
            _servers[path, context_window] = _start(path, context_window)
            _owner = os.getpid()


def complete(path: Path, context_window: int, body: bytes, take: Callable[[bytes], bool]) -> None:
    """Pass each chunk of a streamed chat completion to `take`, until that returns True."""
    _refuse_fork()
    try:
        _servers[path, context_window].handle_chat_completions(body, take)
    except ValueError as error:
        raise BadRequestError(str(error)) from None
    except RuntimeError as error:
        raise ServerError(str(error), retryable=False) from None


def _refuse_fork() -> None:
    if _owner not in (None, os.getpid()):
        raise BadRequestError(
            "llama.cpp's threads do not survive a fork, and this process was forked after a model "
            'was loaded. Start processes with "spawn", or fork before the first call.'
        )


def _library() -> Any:
    # OpenMP reads this as it loads. By default its threads spin while they wait for each other,
    # which on a busy machine takes the core from the thread that they are waiting for.
    is_chosen = "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ
    if not is_chosen:
        os.environ["GOMP_SPINCOUNT"] = "1000"
    try:
        with needs_extra("local"):
            import xllamacpp  # type: ignore[import-untyped]
    except ImportError as error:
        if "libgomp" not in str(error):
            raise
        raise MissingExtraError(
            "llama.cpp needs the system's OpenMP library, libgomp. On Debian or Ubuntu, run: "
            "apt-get install libgomp1"
        ) from error
    finally:
        if not is_chosen:
            del os.environ["GOMP_SPINCOUNT"]
    return xllamacpp


def _start(path: Path, context_window: int) -> Any:
    xllamacpp = _library()
    _read_ahead(path)
    params = xllamacpp.CommonParams()
    params.model.path = str(path)
    params.n_ctx = context_window
    params.n_batch = params.n_ubatch = _BATCH
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = min(_cores(), _MAX_THREADS)
    params.cache_ram_mib = 512  # for the prompts of earlier calls; the default is 8 GiB
    params.prefill_assistant = False  # a history that ends in a reply gets a new reply
    params.warmup = params.fit_params = False
    params.verbosity = -1  # its log would quote prompts
    # llama.cpp's server always listens, though enfold calls it directly. Keep others out of it.
    params.hostnames, params.port = ["127.0.0.1"], 0
    params.api_keys = [secrets.token_hex(32)]
    params.ui = params.endpoint_slots = False
    try:
        return xllamacpp.Server(params)
    except RuntimeError:
        raise BadRequestError(
            f"llama.cpp cannot load {path}. The file is damaged, is of an architecture that this "
            "version does not know, or does not fit in memory. If it is the default model, delete "
            "the file and it is fetched again."
        ) from None


def _read_ahead(path: Path) -> None:
    """xllamacpp holds the GIL while it loads, so wait for the disk here, without the GIL."""
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise BadRequestError(f"{path} is not a GGUF file. Name a model in that format.")
            while file.read(2**22):
                pass
    except OSError as error:
        raise BadRequestError(f"Cannot read the GGUF file {path}: {error.strerror}.") from None


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@atexit.register
def _unload() -> None:
    """Stop llama.cpp's threads before its library is torn down under them."""
    if _owner == os.getpid():
        _servers.clear()
