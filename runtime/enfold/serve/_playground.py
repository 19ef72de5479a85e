"""The playground's files. They are the same for every agent, and hold nothing private."""

from __future__ import annotations

from importlib.resources import files
from pathlib import PurePath

from fastapi import Path, Response
from fastapi.responses import RedirectResponse

from ._errors import Refusal
from ._responses import json_response
from ._routing import Caller, Routes

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # No inline script, no other site, no frame around the Approve button, and no HTML from strings.
    "content-security-policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


class PlaygroundRoutes:
    def __init__(self, name: str, *, chat: bool, listing: bool) -> None:
        self._about = {"name": name, "chat": chat, "listing": listing}
        self._files = {
            file.name: (file.read_bytes(), _TYPES[suffix])
            for file in (files(__package__) / "playground").iterdir()
            if (suffix := PurePath(file.name).suffix) in _TYPES
        }

    def add_to(self, routes: Routes) -> None:
        routes.add("GET", "/playground/about", self.about, documented=False)
        routes.add("GET", "/playground", self.redirect, static=True, documented=False)
        routes.add("GET", "/playground/", self.file, static=True, documented=False)
        name = [("name", str, Path())]
        routes.add(
            "GET", "/playground/{name}", self.file, parameters=name, static=True, documented=False
        )

    async def about(self, caller: Caller) -> Response:
        return json_response(self._about)

    async def redirect(self, caller: Caller) -> Response:
        return RedirectResponse("playground/")

    async def file(self, caller: Caller, name: str = "index.html") -> Response:
        if name not in self._files:
            raise Refusal(404, "Not Found")
        content, media_type = self._files[name]
        return Response(content, headers=_HEADERS, media_type=media_type)
