"""The two places where `Filesystem` keeps files. Both block, and raise `Refused`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Annotated

from enfold import Run

from ._moved import FOLDER, moved_under
from ._paths import Refused, os_errors, printable, relative
from ._root import Root


def _merged(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    try:
        return {**old, **{relative(path): text for path, text in new.items()}}
    except Refused as error:
        raise ValueError(f'The state key "files" has a bad path: {error}') from None


class FilesState:
    files: Annotated[dict[str, str], _merged] = {}  # noqa: RUF012 (each run gets a copy)


class InState:
    """Text by path. A folder exists as long as a path starts with it."""

    def entries(self, run: Run, path: str, tick: Callable[[], None]) -> Iterator[str]:
        files, folder = run.state["files"], relative(path)
        if folder in files:
            raise Refused(f"{path!r}: Not a directory.")
        prefix = f"{folder}/" if folder else ""
        below = [name[len(prefix) :] for name in files if name.startswith(prefix)]
        if folder and not below:
            raise _missing(path)
        for name in below:
            tick()
            first, slash, _ = name.partition("/")
            yield f"{first}/" if slash else _sized(first, len(files[prefix + name].encode()))

    def read(self, run: Run, path: str) -> bytes:
        text: str | None = run.state["files"].get(name := relative(path))
        if text is None:
            _check_no_folder(run.state["files"], name)
            raise _missing(path)
        return text.encode()

    def write(self, run: Run, path: str, data: bytes) -> None:
        files, name = run.state["files"], relative(path)
        _check_no_folder(files, name)
        if any(name.startswith(f"{other}/") for other in files):
            raise Refused(f"{path!r}: Not a directory.")
        run.update(files={name: data.decode()})

    def write_private(self, run: Run, path: str, data: bytes) -> None:
        self.write(run, path, data)


class OnDisk:
    """The files under a root, with the thread's moved results laid over them."""

    def __init__(self, root: Root) -> None:
        self._root = root

    def entries(self, run: Run, path: str, tick: Callable[[], None]) -> Iterator[str]:
        moved = moved_under(run, FOLDER) if self._root.name(path) == FOLDER else {}
        for key, text in moved.items():
            yield _sized(key.removeprefix(f"{FOLDER}/"), len(text.encode()))
        if moved and not os.path.isdir(os.path.join(self._root.path, FOLDER)):
            return
        names = self._root.names(path)
        with os_errors(path), self._root.folder(names) as folder, os.scandir(folder) as entries:
            for entry in entries:
                tick()
                name = printable(entry.name)
                with suppress(FileNotFoundError):
                    if entry.is_symlink():
                        yield f"{name} (link)"
                    elif entry.is_dir(follow_symlinks=False):
                        yield f"{name}/"
                    else:
                        yield _sized(name, entry.stat(follow_symlinks=False).st_size)

    def read(self, run: Run, path: str) -> bytes:
        text = self._moved(run, path)
        return self._root.read(path) if text is None else text.encode()

    def write(self, run: Run, path: str, data: bytes) -> None:
        # Editing a moved result would copy all of it from the state to the disk.
        if self._moved(run, path) is not None:
            raise Refused(f"{path!r} is read-only.")
        self._root.write(path, data)

    def write_private(self, run: Run, path: str, data: bytes) -> None:
        run.update({path: data.decode()})

    def _moved(self, run: Run, path: str) -> str | None:
        name = self._root.name(path)
        return moved_under(run, name).get(name)


def _sized(name: str, size: int) -> str:
    return f"{name} ({size} bytes)"


def _missing(path: str) -> Refused:
    return Refused(f"{path!r}: No such file or directory.")


def _check_no_folder(files: Mapping[str, str], name: str) -> None:
    if not name or any(other.startswith(f"{name}/") for other in files):
        raise Refused(f"{name.rpartition('/')[2] or '.'!r} is a folder.")
