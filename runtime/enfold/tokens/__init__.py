"""Tokens: how many there are, how to cut results down to fewer, and what they cost.

This serves the loop, batches and the built-in middleware, and is not part of the public API.
"""

from ._estimates import estimate_tokens, fitting, split_text
from ._overflow import Shortener, cut, fair_share, group_end
from ._prices import Prices, checked_prices, cost_of, price_list

__all__ = [
    "Prices",
    "Shortener",
    "checked_prices",
    "cost_of",
    "cut",
    "estimate_tokens",
    "fair_share",
    "fitting",
    "group_end",
    "price_list",
    "split_text",
]
