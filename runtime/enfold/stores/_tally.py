"""`Tally`: sums that all threads and processes of a store share, period by period."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Literal

from ._base import Store
from ._tally_rows import Addition, tally_rows_of

Period = Literal["hour", "day", "week", "month"] | float | timedelta

HOLD_FOR = 60  # seconds
_DAY = 86_400
_SECONDS = {"hour": 3600, "day": _DAY, "week": 7 * _DAY}
_A_MONDAY = 4 * _DAY


class Tally:
    """Named sums in a store, such as what a tenant has used today.

    Make one for each use: it stays in the period in which it was made, so that a correction reaches
    the sums that it corrects. Old periods are erased. A store that is not SQL has its tallies in
    memory, and evicts none.

    Args:
        name: All tallies with this name and period are one.
        period: "hour", "day", "week" or "month" of the calendar in UTC, or a length, in seconds or
            as a `timedelta`. Each starts at zero. With None, the sums never reset.
    """

    def __init__(self, store: Store, name: str, *, period: Period | None = None) -> None:
        length = self.check_period(period)
        self._rows = tally_rows_of(store)
        self._ends = _end_of(length, time.time())
        identity = f"{length} {self._ends} {name}"
        self._id = sha256(identity.encode("utf-8", "surrogatepass")).digest()
        self._hold: tuple[int, Mapping[str, float]] | None = None

    @staticmethod
    def check_period(period: Period | None) -> float | str | None:
        """Raise unless it is a period. Return it in seconds, if it has a fixed length."""
        if isinstance(period, timedelta):
            period = period.total_seconds()
        if period is None or period == "month":
            return period
        seconds = _SECONDS.get(period) if isinstance(period, str) else period
        if type(seconds) not in (int, float) or not seconds or not 0.001 <= seconds <= 1e10:
            raise ValueError(
                f'period is {period!r}. Give "hour", "day", "week", "month", or a length above '
                "zero, in seconds or as a timedelta."
            )
        return float(seconds)

    @property
    def resets_at(self) -> datetime | None:
        """When the period ends."""
        return None if self._ends is None else datetime.fromtimestamp(self._ends, UTC)

    async def totals(self) -> dict[str, float]:
        """The sums, without what is only held."""
        return (await self._rows.read_tally(self._id)).totals

    async def add(
        self,
        amounts: Mapping[str, float],
        *,
        limits: Mapping[str, float] | None = None,
        hold: Mapping[str, float] | None = None,
    ) -> bool:
        """Add all of the amounts, or none if that would pass a limit. Return whether it did.

        Amounts may be negative. The write runs to its end even in a cancelled scope.

        Args:
            hold: What may have to be added later. It counts against the limits of others until
                this tally's next `add`, or for a minute, in case this process dies.
        """
        amounts, limits, hold = dict(amounts), dict(limits or {}), dict(hold or {})
        for unit, amount in (*amounts.items(), *limits.items(), *hold.items()):
            if not isinstance(unit, str) or not math.isfinite(amount):
                raise ValueError(f"A tally has finite numbers by name, not {unit!r}: {amount!r}.")
        now = time.time()
        # Holds that lapse within the same five seconds share one item of the row.
        mine = (math.ceil((now + HOLD_FOR) / 5) * 5, hold) if hold else None
        addition = Addition(amounts, limits, now, hold=mine, release=self._hold)
        if added := await self._rows.add_to_tally(self._id, self._ends, addition):
            self._hold = mine
        return added


def _end_of(length: float | str | None, now: float) -> float | None:
    if length is None:
        return None
    if isinstance(length, str):
        today = datetime.fromtimestamp(now, UTC)
        year, month = divmod(today.year * 12 + today.month, 12)
        return datetime(year, month + 1, 1, tzinfo=UTC).timestamp()
    return _A_MONDAY + ((now - _A_MONDAY) // length + 1) * length
