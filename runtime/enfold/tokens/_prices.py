"""What tokens cost, from the price list that ships inside genai-prices."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from typing import Any

from .._api.model import Model
from .._support.extras import needs_extra
from ..messages import Usage

Prices = Mapping[str, Mapping[str, float]]

_RATES = {"input", "output", "cache_read", "cache_write", "cache_write_1h"}
_LISTED = {f"{rate}_mtok": rate for rate in _RATES} | {"requests_kcount": "thousand_requests"}
_FREE = ("local", "ollama")


def cost_of(usage: Usage, model: Model | str, *, prices: Prices | None = None) -> float | None:
    """The US dollars that one request cost, or None if the model's price is unknown.

    Some prices rise with the size of a request, so add up costs, not usages. `prices` go before
    the list: `{"openai:my-model": {"input": 0.5, "output": 2}}`, in dollars per million tokens,
    optionally with "cache_read", "cache_write" and "cache_write_1h". Nothing is fetched from the
    network.

    A `BatchModel` costs half of its model's price, whether that is listed or given.
    """
    if isinstance(model, str):
        return _full_cost(usage, model, prices)
    cost = _full_cost(usage, model.id, prices)
    return cost / 2 if cost and model.batched else cost


def _full_cost(usage: Usage, id: str, prices: Prices | None) -> float | None:
    if prices and id in prices:
        return _at_rates(usage, checked_prices({id: prices[id]})[id])
    provider, _, name = id.partition(":")
    if provider in _FREE and not name.endswith("cloud"):  # Ollama also relays to a paid service
        return 0.0
    snapshot = price_list().data_snapshot.get_snapshot()
    try:
        _, listed = snapshot.find_provider_model(name or id, None, provider if name else None, None)
    except LookupError:
        return None
    # The library's own sum checks the whole price each time, which takes longer than a run does.
    size = max(usage.input_tokens, usage.cache_read_tokens + usage.cache_write_tokens)
    price = vars(listed.get_prices(datetime.now(UTC)))
    rates = {"input": 0.0, "output": 0.0}
    for key, name in _LISTED.items():
        if (rate := price.get(key)) is not None:
            rates[name] = float(rate if isinstance(rate, Decimal) else _tier(rate, size))
    return _at_rates(usage, rates) + rates.get("thousand_requests", 0) / 1000


def _tier(price: Any, input_tokens: int) -> Any:
    """The rate of the highest tier that a request reaches holds for all of its tokens."""
    reached = (tier.price for tier in reversed(price.tiers) if input_tokens > tier.start)
    return next(reached, price.base)


@cache
def price_list() -> Any:
    """Loading takes a while, so middleware call this when they are made, not during a run."""
    with needs_extra("cost"):
        import genai_prices
    genai_prices.data_snapshot.get_snapshot()
    return genai_prices


def checked_prices(prices: Prices | None) -> Prices:
    for id, rates in (prices or {}).items():
        if not (
            isinstance(rates, Mapping)
            and {"input", "output"} <= rates.keys() <= _RATES
            and all(isinstance(rate, int | float) and rate >= 0 for rate in rates.values())
        ):
            raise ValueError(
                f'The price of {id} is {rates!r}. Give {{"input": ..., "output": ...}} in dollars '
                'per million tokens, optionally with "cache_read", "cache_write" and '
                '"cache_write_1h".'
            )
    return prices or {}


def _written_for_an_hour(usage: Usage) -> int:
    return min(usage.cache_write_1h_tokens, usage.cache_write_tokens)


def _at_rates(usage: Usage, rates: Mapping[str, float]) -> float:
    fresh = max(0, usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens)
    long, write = _written_for_an_hour(usage), rates.get("cache_write", rates["input"])
    return (
        fresh * rates["input"]
        + usage.cache_read_tokens * rates.get("cache_read", rates["input"])
        + (usage.cache_write_tokens - long) * write
        + long * rates.get("cache_write_1h", write)
        + usage.output_tokens * rates["output"]
    ) / 1e6
