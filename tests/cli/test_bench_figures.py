"""`enfold bench`: when a cost counts as risen, and the values that it makes up."""

import datetime
import enum
import uuid
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest
from msgspec import Meta

from enfold import OutputSchema
from enfold_cli._errors import UsageError
from enfold_cli.bench._baseline import caveats, read_baseline, regressions
from enfold_cli.bench._examples import example
from enfold_cli.bench._protocol import Batch, Samples, Workload
from enfold_cli.bench._report import Report, summed_up


def report(slowness=1, noise=0.02, crowding=1, **hooks):
    batches = []
    for swing in (1 - noise, 1 - noise, 1, 1 + noise, 1 + noise):
        costs = {label: cost * slowness * swing for label, cost in hooks.items()}
        bare = 100 * slowness
        batches.append(Batch(50 * slowness / crowding, bare, bare + sum(costs.values()), costs))
    loops = {"asyncio": summed_up([Samples(batches, dict.fromkeys(hooks, 5), 5)])}
    return Report(1, "app:agent", "1", "3.11", Workload("", None, "", None, 0, False), loops, [])


@pytest.mark.parametrize(
    ("now", "risen"),
    [
        (report(big=200, small=20, tiny=0.5), []),
        (report(3, big=200, small=20, tiny=0.5), []),
        (report(2, crowding=2, big=200, small=20, tiny=0.5), []),
        (report(0.3, big=200, small=40, tiny=0.5), ["small"]),
        (report(big=240, small=20, tiny=0.5), []),
        (report(big=200, small=20, tiny=2), []),
        (report(noise=0.4, big=280, small=28, tiny=0.5), []),
        (report(big=400, small=20), ["big", "the"]),
        (report(big=200, small=20, new=10), []),
        (report(big=200, small=20, new=200), ["the"]),
    ],
    ids=[
        "the same",
        "a slower machine",
        "a busy machine",
        "a faster machine hides nothing",
        "within the tolerance",
        "under the floor",
        "within the noise",
        "doubled",
        "a cheap new hook",
        "a dear new hook",
    ],
)
def test_what_counts_as_a_rise(now, risen):
    found = regressions(report(big=200, small=20, tiny=0.5), now, 0.25)
    assert [line.split()[1] for line in found.values()] == risen


def test_a_baseline_may_have_a_byte_order_mark_but_not_a_run_of_no_time(tmp_path):
    saved, path = report(big=200), tmp_path / "base.json"
    path.write_bytes(b"\xef\xbb\xbf" + msgspec.json.encode(saved))
    assert read_baseline(path, saved.workload, ["asyncio"]) == saved
    data = msgspec.to_builtins(saved)
    data["loops"]["asyncio"]["bare"]["yardsticks"]["median"] = 0
    path.write_bytes(msgspec.json.encode(data))
    with pytest.raises(UsageError, match="damaged"):
        read_baseline(path, saved.workload, ["asyncio"])


def test_a_comparison_says_what_it_could_not_compare():
    assert caveats(report(a=1, gone=1), report(a=1)) == []
    assert caveats(msgspec.structs.replace(report(a=1), agent="old:agent"), report(b=1)) == [
        "The baseline is of old:agent.",
        "New, so checked only with the whole stack: b.",
    ]


class Colour(enum.Enum):
    RED = "red"


class Tree(msgspec.Struct):
    left: "Tree | None"
    children: "list[Tree]"


class Order(pydantic.BaseModel):
    id: uuid.UUID
    day: datetime.date
    share: float = pydantic.Field(gt=0, lt=1)


@pytest.mark.parametrize(
    "kind",
    [
        Colour,
        Tree,
        Order,
        Literal[3, 4],
        tuple[int, str, bool],
        dict[str, int],
        Annotated[datetime.datetime, Meta(tz=True)],
        Annotated[int, Meta(gt=5, le=6)],
        Annotated[int, Meta(lt=0)],
        Annotated[str, Meta(min_length=20)],
        Annotated[str, Meta(max_length=2)],
        Annotated[list[int], Meta(min_length=3)],
    ],
    ids=str,
)
def test_a_made_up_value_fits_its_type(kind):
    shape = OutputSchema(kind)
    assert shape.parse(msgspec.json.encode(example(shape.schema)).decode()) is not None
