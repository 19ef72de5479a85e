"""Files that a row sends with its prompt. Each is read only when its row is about to run."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..._values.files import from_base64
from ...messages import File, Image
from ..tables import as_text

_LIMIT = 50 * 2**20  # bytes; no provider takes more in a request
_SIGNATURES = {
    rb"\x89PNG\r\n": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF....WEBP": "image/webp",
    rb"%PDF-": "application/pdf",
}


class Attachment:
    """A cell's file: a path, an image's web address, a `data:` URL, or the bytes themselves.

    A file that cannot be sent raises a `ValueError`, which says why.
    """

    def __init__(self, cell: Any) -> None:
        self.name = ""
        if isinstance(cell, Mapping):  # as Hugging Face's data sets hold images
            self.name = Path(as_text(cell.get("path"))).name
            cell = cell.get("bytes") or cell.get("path")
        self._content: bytes | str | Path = cell if isinstance(cell, bytes) else as_text(cell)

    def locate(self, folder: Path, roots: Sequence[Path] | None) -> str:
        """Find the file from `folder`, and return a digest of its content.

        A table may come from anyone, so a path in it has to lead to a file below one of `roots`,
        and not to a hidden one such as `.env`.
        """
        given = self._content
        if isinstance(given, str) and not given.startswith(("http://", "https://", "data:")):
            path = folder / given if (folder / given).exists() else Path(given)
            self.name, self._content = path.name, path.resolve()
            if roots is not None and not any(_is_in_view(self._content, one) for one in roots):
                raise ValueError(
                    f"the file {given[:200]!r} is hidden, or is outside the input's folder and the "
                    "current one. Name its folder with --file-root, or file_root in Python."
                )
        content = self._read()
        return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()

    def _read(self) -> bytes | str:
        if not isinstance(path := self._content, Path):
            return path
        try:
            if not path.is_file():
                raise ValueError(f"there is no file {str(path)[:200]!r}.")
            if path.stat().st_size > _LIMIT:
                raise ValueError(f"the file {self.name!r} has over {_LIMIT >> 20} MiB. Split it.")
            return path.read_bytes()
        except OSError as error:
            raise ValueError(f"cannot read {self.name!r}: {error.strerror}.") from None

    def load(self) -> File | Image:
        content = self._read()
        if isinstance(content, str):
            return from_base64(content, None, None) if content[0] == "d" else Image(content)
        kinds = (kind for mark, kind in _SIGNATURES.items() if re.match(mark, content, re.DOTALL))
        try:
            return from_base64(base64.b64encode(content).decode(), next(kinds, None), self.name)
        except ValueError:  # Its name tells no type. If it is not text either, the run refuses it.
            return File(content, "text/plain", self.name)


def _is_in_view(path: Path, root: Path) -> bool:
    if not path.is_relative_to(root):
        return False
    return not any(part.startswith(".") for part in path.relative_to(root).parts)
