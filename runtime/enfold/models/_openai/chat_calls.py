"""The tool calls of a Chat Completions reply, however the server marks their pieces."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from .._common.arguments import Arguments, opens
from .._common.wire import SIGN_OF_LIFE, Deltas, StreamedCalls, encode


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class CallPiece(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None


class OpenCall:
    def __init__(self) -> None:
        self.id = self.name = ""
        self.arguments = Arguments()
        self.extra: Any = None
        self.index = -1  # its place in the reply, once it has a name or arguments

    def is_followed_by(self, call_id: str, name: str, text: str) -> bool:
        """Whether a piece starts another call. Some servers give every call the same index."""
        if not (name and self.name):
            return False
        if call_id and self.id and call_id != self.id:
            # Others give every piece a new id, and repeat the name.
            continues = name == self.name and text and not opens(text) and self.arguments.pieces
            return not continues or self.arguments.are_whole()
        if name != self.name:
            return self.arguments.are_whole()
        if not (opens(text) and self.arguments.are_whole()):
            return False
        return not (call_id and call_id == self.id and self.arguments.are_resent_by(text))


class ChatCalls:
    def __init__(self, streamed: StreamedCalls) -> None:
        self._streamed = streamed
        self._calls: list[OpenCall] = []
        self._call_at: dict[int | None, OpenCall] = {}

    def add(self, piece: CallPiece) -> Deltas:
        function = piece.function or _Function()
        name, arguments = function.name or "", function.arguments or ""
        text = arguments if isinstance(arguments, str) else encode(arguments).decode()
        call = self._call_for(piece, name, text)
        call.id = call.id or piece.id or ""
        call.extra = piece.extra_content or call.extra
        # Some servers send the name in pieces, and others repeat it in every chunk.
        if name != call.name:
            call.name += name
        shown = call.arguments.add(text)
        if not (call.name or call.arguments.pieces):  # some servers send calls that stay empty
            return SIGN_OF_LIFE
        call.index = self._streamed.begin(call, call.id, call.name).index
        return self._streamed.add(call, shown)

    def _call_for(self, piece: CallPiece, name: str, text: str) -> OpenCall:
        call = self._call_at.get(piece.index)
        if piece.id and not name and (piece.index is None or call is None):
            call = next((known for known in self._calls if known.id == piece.id), call)
        if call is None and text and not (name or piece.id) and self._calls:
            # Some servers count the pieces and not the calls, or number only the first piece.
            last = self._calls[-1]
            if last.name and not (opens(text) and last.arguments.are_whole()):
                return last
        if call is None or call.is_followed_by(piece.id or "", name, text):
            call = self._call_at[piece.index] = OpenCall()
            self._calls.append(call)
        return call

    def flush(self) -> Deltas:
        rests = [(call, call.arguments.rest()) for call in self._calls]
        return [delta for call, rest in rests if rest for delta in self._streamed.add(call, rest)]

    def finished(self) -> list[OpenCall]:
        return sorted((call for call in self._calls if call.index >= 0), key=lambda c: c.index)
