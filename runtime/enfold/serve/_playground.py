"""The playground's routes. Its files are the same for every agent, and hold nothing private."""

from __future__ import annotations

from importlib.resources import files
from pathlib import PurePath

from anyio import CapacityLimiter, to_thread
from fastapi import Path, Response
from fastapi.responses import RedirectResponse
from msgspec import Struct

from ._errors import Refusal
from ._policy import Policy
from ._responses import json_response
from ._routing import Caller, Routes

MAX_MARKDOWN = 100_000  # characters in one request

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


class Texts(Struct):
    texts: list[str]


class PlaygroundRoutes:
    def __init__(self, name: str, policy: Policy, *, chat: bool, listing: bool) -> None:
        self._policy, most = policy, policy.limits.max_body_bytes
        self._about = {"name": name, "chat": chat, "listing": listing, "max_body_bytes": most}
        self._parsing = CapacityLimiter(1)  # More threads would only slow the event loop down.
        self._files = {
            file.name: (file.read_bytes(), _TYPES[suffix])
            for file in (files(__package__) / "playground").iterdir()
            if (suffix := PurePath(file.name).suffix) in _TYPES
        }

    def add_to(self, routes: Routes) -> None:
        routes.add("GET", "/playground/about", self.about, documented=False)
        routes.add("POST", "/playground/markdown", self.markdown, documented=False)
        routes.add("GET", "/playground", self.redirect, static=True, documented=False)
        routes.add("GET", "/playground/", self.file, static=True, documented=False)
        name = [("name", str, Path())]
        routes.add(
            "GET", "/playground/{name}", self.file, parameters=name, static=True, documented=False
        )

    async def about(self, caller: Caller) -> Response:
        return json_response(self._about)

    async def markdown(self, caller: Caller) -> Response:
        texts = (await self._policy.read(caller.request, Texts)).texts
        if max(len(texts), sum(map(len, texts))) > MAX_MARKDOWN:
            raise Refusal(413, f"Send at most {MAX_MARKDOWN:,} characters at a time.")
        return await to_thread.run_sync(_parsed, texts, limiter=self._parsing)

    async def redirect(self, caller: Caller) -> Response:
        return RedirectResponse("playground/")

    async def file(self, caller: Caller, name: str = "index.html") -> Response:
        if name not in self._files:
            raise Refusal(404, "Not Found")
        content, media_type = self._files[name]
        return Response(content, headers=_HEADERS, media_type=media_type)


def _parsed(texts: list[str]) -> Response:
    from ._markdown import parse  # A server whose playground nobody opens never loads the parser.

    return json_response([parse(text) for text in texts])
