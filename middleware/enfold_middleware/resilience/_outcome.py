"""Recognizing the errors after which nobody knows whether a call had its effect.

They are known by the names of their classes and bases, so that no library is imported and
one that is not listed here is covered too if it uses the usual words.
"""

from __future__ import annotations

import errno
import re
import socket

_CUT_SHORT = re.compile(
    "timeout|timedout|tooslow|deadline"
    "|connection(reset|aborted|closed|lost|done)|disconnect|broken(pipe|resource)|closedresource"
    "|endofstream|eoferror|sslzeroreturn|incompleteread|chunkedencoding|clientpayload"
    "|protocolerror|readerror|writeerror",
    re.IGNORECASE,
)
# Libraries raise these for a lost connection, but also for one that was never made.
_MAYBE_CUT_SHORT = re.compile(
    "connection|network|transport|sslerror|rpcerror|operationalerror|interfaceerror", re.IGNORECASE
)
_NETWORK_DOWN = (
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN),
    *(errno.ENETRESET, errno.ENETUNREACH, errno.ENOTCONN),
)
_GATEWAY_GAVE_UP = (502, 504, 524)
_ROLLED_BACK = ("40001", "40P01")  # the SQLSTATEs of a serialization failure and of a deadlock


def outcome_is_unknown(error: BaseException) -> bool:
    """Whether a time-out or a lost connection is among the error and what led to it."""
    errors = _with_causes(error)
    if any(map(_was_cut_short, errors)):
        return True
    return any(
        _is_called(one, _MAYBE_CUT_SHORT) and not any(map(_did_nothing, _with_causes(one)))
        for one in errors
    )


def _was_cut_short(error: BaseException) -> bool:
    if _did_nothing(error.__cause__):  # urllib3 reports a refused connection as a kind of time-out
        return False
    if isinstance(error, OSError) and error.errno in _NETWORK_DOWN:
        return True
    statuses = (
        getattr(source, name, None)
        for source in (error, getattr(error, "response", None))
        for name in ("status", "status_code")
    )
    return _is_called(error, _CUT_SHORT) or any(one in _GATEWAY_GAVE_UP for one in statuses)


def _did_nothing(error: BaseException | None) -> bool:
    never_connected = isinstance(error, ConnectionRefusedError | socket.gaierror)
    return never_connected or getattr(error, "sqlstate", None) in _ROLLED_BACK


def _is_called(error: BaseException, words: re.Pattern[str]) -> bool:
    return any(words.search(kind.__name__) for kind in type(error).__mro__)


def _with_causes(error: BaseException) -> list[BaseException]:
    """The error and those that it wraps. `raise ... from None` hides one but does not undo it."""
    found, seen = [error], {id(error)}
    for one in found:
        members = one.exceptions if isinstance(one, BaseExceptionGroup) else one.args
        for inner in (one.__cause__, one.__context__, *members):
            if isinstance(inner, BaseException) and id(inner) not in seen:
                seen.add(id(inner))
                found.append(inner)
    return found
