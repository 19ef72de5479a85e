"""Where the default model is kept, and getting it there."""

from __future__ import annotations

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import anyio

from ..._support.extras import needs_extra
from ...errors import TransportError

REPOSITORY = "ibm-granite/granite-4.0-350m"
REVISION = "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2"
NAME = "granite-4.0-350m"


def default_path() -> Path:
    with needs_extra("local"):
        from platformdirs import user_cache_path
    folder = os.environ.get("ENFOLD_CACHE") or user_cache_path("enfold", appauthor=False)
    return Path(folder).expanduser().absolute() / f"{NAME}-Q8_0.gguf"


async def fetch(target: Path) -> None:
    """Download and convert the default model, unless it is there. Cancelling stops either."""
    if await anyio.Path(target).exists():
        return
    # Check for the extra before the download, without paying for its imports.
    with needs_extra("local"):
        for module in ("xllamacpp", "filelock", "gguf", "huggingface_hub"):
            if find_spec(module) is None:
                raise ModuleNotFoundError(name=module)
    # -P: a gguf.py in the working directory must not be imported in place of the package.
    command = [sys.executable, "-P", "-m", f"{__package__}._fetch", str(target)]
    child = await anyio.run_process(
        command,
        stdin=subprocess.DEVNULL,
        stderr=None,
        check=False,
        env={"HF_HUB_DISABLE_TELEMETRY": "1", **os.environ},
    )
    if child.returncode:
        cause = child.stdout.decode(errors="replace") or f"exit code {child.returncode}"
        raise TransportError(
            f"Could not fetch {REPOSITORY} into {target.parent} ({cause.strip()}). It takes "
            "access to Hugging Face and 1.1 GB of disk. Set ENFOLD_CACHE for another folder, or "
            'name a GGUF file that you have with "local:PATH".',
            model=f"local:{NAME}",
        )
