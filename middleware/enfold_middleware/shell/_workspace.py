"""The temporary folder of a run that was given no workspace. All of this blocks."""

from __future__ import annotations

import os
import stat
import tempfile
from hashlib import sha256
from pathlib import Path

from ._launch import ShellError


def _path(owner: str) -> Path:
    """The same after a pause or a crash, so that a resumed run finds its files."""
    name = f"enfold-shell-{sha256(owner.encode()).hexdigest()[:24]}"
    return Path(tempfile.gettempdir()).resolve() / name


def _is_ours(path: Path) -> bool:
    info = path.lstat()
    return stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid()


def make(owner: str) -> Path:
    path = _path(owner)
    path.mkdir(mode=0o700, exist_ok=True)
    if not _is_ours(path):
        raise ShellError(f"{path} is not this user's folder. Remove it, or pass workspace_root.")
    return path


def remove(owner: str) -> None:
    path = _path(owner)
    if os.path.lexists(path) and _is_ours(path):
        # Unlike a bare rmtree, this also removes what a command has made read-only.
        with tempfile.TemporaryDirectory(dir=path.parent, ignore_cleanup_errors=True) as trash:
            path.chmod(0o700)
            path.rename(Path(trash, "workspace"))
