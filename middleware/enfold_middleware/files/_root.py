"""A folder that nothing leads out of. All of this blocks, so call it in a thread.

A path is first resolved and checked. It is then opened one name at a time, from the root down,
following no link: so a link that appears after the check, as a shell might make it, leads nowhere.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ._paths import Refused, os_errors, outside, relative

_DEEPEST = 64


class Found(NamedTuple):
    """A file, by its names from the root. `folder` is open until the walk goes on."""

    names: tuple[str, ...]
    folder: int
    info: os.stat_result


class Root:
    def __init__(self, path: str | os.PathLike[str], max_file_size_mb: float) -> None:
        if os.name != "posix":
            raise NotImplementedError("Files on disk need a POSIX system. On Windows, use WSL.")
        self.path = os.path.realpath(path)
        if not os.path.isdir(self.path):
            raise ValueError(f"root_path {self.path} is no folder. Create it first.")
        self.max_bytes = int(max_file_size_mb * 2**20)
        self._spellings = [os.path.join(p, "") for p in (self.path, os.path.abspath(path))]

    def stripped(self, path: str) -> str:
        """A path or a glob without the root's real path, which a shell shows the model."""
        prefix = next((p for p in self._spellings if f"{path}/".startswith(p)), "")
        return path[len(prefix) :]

    def name(self, path: str) -> str:
        """A path as "a/b", with no look at the disk."""
        return relative(self.stripped(path))

    def names(self, path: str) -> tuple[str, ...]:
        """The names that lead to a path, with links resolved."""
        inside = os.path.join(self.path, self.name(path))
        try:
            real = os.path.realpath(inside)
        except UnicodeEncodeError:
            raise Refused(f"This system's locale cannot spell {path!r}. Use ASCII.") from None
        except (OSError, RecursionError):
            raise Refused(f"The links in {path!r} cannot be followed.") from None
        if not f"{real}/".startswith(self._spellings[0]):
            raise outside(path)
        return tuple(filter(None, real[len(self.path) :].split("/")))

    @contextmanager
    def folder(self, names: Sequence[str], *, create: bool = False) -> Iterator[int]:
        folder = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in names:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=folder)
                folder, parent = _open_folder(folder, name), folder
                os.close(parent)
            yield folder
        finally:
            os.close(folder)

    def read(self, path: str) -> bytes:
        *parents, name = self.names(path) or (".",)
        with os_errors(path), self.folder(parents) as folder:
            return self.read_at(folder, name)

    def read_at(self, folder: int, name: str) -> bytes:
        _check_regular(os.stat(name, dir_fd=folder, follow_symlinks=False), name)
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # opening a pipe would wait for ever
        with open(name, "rb", opener=lambda *_: os.open(name, flags, dir_fd=folder)) as file:
            _check_regular(info := os.fstat(file.fileno()), name)
            if info.st_size > self.max_bytes:
                raise Refused(f"{name!r} is over the limit of {self.max_bytes:,} bytes.")
            return file.read(info.st_size or self.max_bytes)

    def write(self, path: str, data: bytes) -> None:
        """Replace the file in one step, so that a failure leaves it as it was."""
        *parents, name = self.names(path) or (".",)
        with os_errors(path), self.folder(parents, create=True) as folder:
            mode = None
            with suppress(FileNotFoundError):
                _check_regular(info := os.stat(name, dir_fd=folder, follow_symlinks=False), name)
                mode = info.st_mode & 0o777
                if not os.access(name, os.W_OK, dir_fd=folder):
                    raise Refused(f"{path!r} is read-only.")
            draft = f".enfold-{os.urandom(8).hex()}"
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            try:
                with open(os.open(draft, flags, 0o666, dir_fd=folder), "wb") as file:
                    if mode is not None:
                        os.fchmod(file.fileno(), mode)
                        with suppress(PermissionError):
                            os.fchown(file.fileno(), info.st_uid, info.st_gid)
                    file.write(data)
                os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=folder)

    def walk(
        self,
        names: tuple[str, ...],
        enter: Callable[[tuple[str, ...]], bool],
        tick: Callable[[], None],
    ) -> Generator[Found]:
        """The regular files at or under `names`, in order. `tick` may raise to stop the walk."""
        with os_errors("/".join(names)), self.folder(names[:-1]) as parent:
            name = names[-1] if names else "."
            info = os.stat(name, dir_fd=parent, follow_symlinks=False)
            if stat.S_ISREG(info.st_mode):
                yield Found(names, parent, info)
            else:
                yield from _walk(_open_folder(parent, name), names, enter, tick)


def _open_folder(parent: int, name: str) -> int:
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


def _check_regular(info: os.stat_result, name: str) -> None:
    if not stat.S_ISREG(info.st_mode):
        kind = "a folder" if stat.S_ISDIR(info.st_mode) else "not a regular file"
        raise Refused(f"{name!r} is {kind}.")


def _walk(
    folder: int,
    names: tuple[str, ...],
    enter: Callable[[tuple[str, ...]], bool],
    tick: Callable[[], None],
) -> Generator[Found]:
    try:
        listed = []
        with os.scandir(folder) as entries:
            for entry in entries:
                tick()
                listed.append(entry.name)
        for name in sorted(listed):
            tick()
            below = (*names, name)
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                info = os.stat(name, dir_fd=folder, follow_symlinks=False)
                if stat.S_ISREG(info.st_mode):
                    yield Found(below, folder, info)
                elif stat.S_ISDIR(info.st_mode) and len(below) <= _DEEPEST and enter(below):
                    yield from _walk(_open_folder(folder, name), below, enter, tick)
    finally:
        os.close(folder)
