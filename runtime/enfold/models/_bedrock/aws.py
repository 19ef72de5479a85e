"""AWS plumbing: request signing, and the binary framing of its streams."""

from __future__ import annotations

import struct
import threading
from collections.abc import Iterator
from typing import Any
from zlib import crc32

from ..._support.extras import needs_extra
from ...errors import AuthError, BadReplyError, TransportError
from .._common.failures import error_from_body

_PRELUDE = struct.Struct(">III")  # the frame's length, its headers' length, their checksum
_FIXED_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}  # by a header's type


class Signer:
    """Signs requests with the credentials that botocore finds. Its methods block."""

    def __init__(self, profile: str | None) -> None:
        self.profile = profile
        self._lock = threading.Lock()
        self._credentials: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Signer, (self.profile,)  # another process finds credentials of its own

    def sign(self, url: str, body: bytes, region: str | None) -> dict[str, str]:
        if not region:
            raise AuthError("Signing needs a region. Set AWS_REGION, or pass region= or api_key=.")
        with needs_extra("bedrock"):
            from botocore import auth, awsrequest, exceptions, session  # type: ignore[import-untyped,unused-ignore]
        try:
            with self._lock:
                if self._credentials is None:
                    self._credentials = session.Session(profile=self.profile).get_credentials()
            if self._credentials is None:
                raise AuthError(
                    "No API key or AWS credentials. Set AWS_BEARER_TOKEN_BEDROCK, pass api_key=, "
                    "or set up credentials as for the AWS command line."
                )
            credentials = self._credentials.get_frozen_credentials()
        except (exceptions.BotoCoreError, exceptions.ClientError) as error:
            raise AuthError(f"The AWS credentials could not be loaded: {error}") from None
        request = awsrequest.AWSRequest("POST", url, data=body)
        auth.SigV4Auth(credentials, "bedrock", region).add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}


class EventStreamParser:
    """Gives the payload of each event, and raises the `ModelError` of an exception.

    botocore has one too, but with an API key nothing else needs botocore.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        buffer = self._buffer
        buffer += chunk
        while len(buffer) >= _PRELUDE.size:
            length, headers_length, checksum = _PRELUDE.unpack_from(buffer)
            if crc32(buffer[:8]) != checksum or length < headers_length + 16:
                raise BadReplyError("The reply is not an AWS event stream.")
            if len(buffer) < length:
                return
            frame = bytes(buffer[:length])
            del buffer[:length]
            if crc32(frame[:-4]) != int.from_bytes(frame[-4:]):
                raise BadReplyError("An event of the stream is damaged.")
            headers = _headers(frame[12 : 12 + headers_length])
            payload = frame[12 + headers_length : -4]
            if headers.get(":message-type", "event") != "event":
                kind = headers.get(":exception-type") or headers.get(":error-code", "")
                body = payload or headers.get(":error-message")
                raise error_from_body(body, None, {"x-amzn-errortype": kind})
            yield payload

    def close(self) -> Iterator[bytes]:
        if self._buffer:
            raise TransportError("The stream was cut short.")
        return iter(())


def _headers(data: bytes) -> dict[str, str]:
    """The headers whose values are strings."""
    headers, at = {}, 0
    while at < len(data) and (name_end := at + 1 + data[at]) < len(data):
        name, kind, at = data[at + 1 : name_end], data[name_end], name_end + 1
        if kind in _FIXED_SIZES:
            at += _FIXED_SIZES[kind]
        else:
            start = at + 2
            at = start + int.from_bytes(data[at:start])
            headers[name.decode(errors="replace")] = data[start:at].decode(errors="replace")
    return headers
