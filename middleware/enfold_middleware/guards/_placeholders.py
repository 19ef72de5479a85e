"""Placeholders that can be turned back into the values that they stand for."""

from __future__ import annotations

import operator
import re
import secrets
from collections.abc import Callable, Mapping, MutableMapping
from typing import Annotated, TypedDict

from enfold import Run

from ._patterns import PatternDetector
from ._scanning import Rewriter

Vault = Callable[[Run], MutableMapping[str, str]]

_ANY = re.compile(r"\[\w+_[0-9a-f]{6}\]")


class PlaceholderState(TypedDict):
    pii_placeholders: Annotated[dict[str, str], operator.or_]


class Placeholders:
    """Those of one kind of value, kept in the run's state or else in `vault(run)`.

    They are random, not numbered: parallel tool calls, some of them on the far side of a pause,
    cannot agree on the next number.
    """

    def __init__(self, label: str, vault: Vault | None) -> None:
        self._label = label
        self._vault = vault
        self._detectors = [PatternDetector(rf"\[{label}_[0-9a-f]{{6}}\]", needs="[")]

    def _known(self, run: Run) -> Mapping[str, str]:
        return run.state.get("pii_placeholders", {}) if self._vault is None else self._vault(run)

    def hide(self, value: str, run: Run, new: dict[str, str]) -> str:
        """The value's placeholder. If it has yet to be kept, it is put into `new`."""
        known = self._known(run)
        if self not in run.locals:
            mine = (one for one in known if one[1:-8] == self._label)
            run.locals[self] = {known[one]: one for one in mine}
        by_value: dict[str, str] = run.locals[self]
        value = _ANY.sub(lambda inner: known.get(inner[0], inner[0]), value)  # an email in a URL
        placeholder = by_value.get(value)
        while placeholder is None:
            fresh = f"[{self._label}_{secrets.token_hex(3)}]"
            if fresh not in known and fresh not in new:
                placeholder = by_value[value] = fresh
        if placeholder not in known:
            new[placeholder] = value
        return placeholder

    def keep(self, new: dict[str, str], run: Run) -> None:
        if self._vault is not None:
            self._vault(run).update(new)
        elif new:
            run.update(pii_placeholders=new)

    def in_vault(self, text: str, run: Run) -> dict[str, str]:
        vault = {} if self._vault is None else self._vault(run)
        return {one: vault[one] for one in _ANY.findall(text) if one in vault}

    def restorer(self, run: Run) -> Rewriter:
        return Rewriter(self._detectors, lambda found: self._known(run).get(found, found))
