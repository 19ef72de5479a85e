"""`cost_of` does its own sums from the price list, so they are set against the library's."""

import genai_prices
import pytest

from enfold import Usage
from enfold_middleware import cost_of

USAGES = [
    Usage(1000, 100, cache_read_tokens=300, cache_write_tokens=200, cache_write_1h_tokens=50),
    Usage(900_000, 5000, cache_read_tokens=1000),  # past every tier's start
]


@pytest.mark.parametrize("usage", USAGES)
def test_every_listed_model_costs_what_the_library_says(usage):
    names = ["input", "output", "cache_read", "cache_write", "cache_write_1h"]
    tokens = genai_prices.Usage(**{f"{n}_tokens": getattr(usage, f"{n}_tokens") for n in names})
    ours, theirs = {}, {}
    for provider in genai_prices.data_snapshot.get_snapshot().providers:
        for model in provider.models:
            id = f"{provider.id}:{model.id}"
            ours[id] = cost_of(usage, id)
            try:
                price = genai_prices.calc_price(tokens, model.id, provider_id=provider.id)
                theirs[id] = float(price.total_price)
            except LookupError:
                theirs[id] = None
    assert sum(map(bool, theirs.values())) > 500
    assert ours == pytest.approx(theirs)
