"""The part of a `Budget` that many runs share, in a `Tally`."""

from __future__ import annotations

import logging
import random
from collections.abc import Mapping

import anyio

from enfold import StoreError
from enfold.stores import Tally

logger = logging.getLogger("enfold.budgets")

Amounts = Mapping[str, float]


class Charge:
    """One request's cost. Its input is counted first, in case the process dies meanwhile."""

    def __init__(self, tally: Tally, expected: Amounts) -> None:
        self.tally, self._expected = tally, expected

    async def open(self, limits: Amounts, reply: Amounts) -> str | None:
        """Count the input, and hold room for the reply. Return the unit that lacks room, if any.

        Room that is only held may come free, so it is waited for.
        """
        delay = 0.01
        while not await self.tally.add(self._expected, limits=limits, hold=reply):
            totals = await self.tally.totals()
            for unit, limit in limits.items():
                if totals.get(unit, 0) + self._expected[unit] > limit:
                    return unit
            await anyio.sleep(delay * random.uniform(0.5, 1.5))
            delay = min(delay * 2, 0.5)
        return None

    async def close(self, spent: Amounts) -> None:
        """Put what was really spent in place of the estimate."""
        try:
            await self.tally.add({u: spent.get(u, 0) - was for u, was in self._expected.items()})
        except StoreError as error:  # It must not cost the run its reply, or hide a cancellation.
            logger.warning("A request is counted by its estimated input only. %s", error)
