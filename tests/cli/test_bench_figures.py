"""`enfold bench`: when a cost counts as risen, and the values that it makes up."""

import datetime
import enum
import random
import uuid
from collections import Counter
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest
from msgspec import Meta
from msgspec.structs import replace

from enfold import OutputSchema
from enfold_cli._errors import UsageError
from enfold_cli.bench._baseline import caveats, read_baseline, regressions
from enfold_cli.bench._chart import draw
from enfold_cli.bench._examples import example
from enfold_cli.bench._protocol import HookBatch, RunBatch, Samples, Time, Workload
from enfold_cli.bench._report import Report, summed_up
from enfold_cli.bench._tables import as_text


def report(slowness=1, crowding=1, seed=0, **hooks):
    """600 runs on a machine whose speed and crowding drift. A number is a hook that computes."""
    draws, samples = random.Random(seed), Samples(calls=dict.fromkeys(hooks, 600), runs=600)
    histograms = {label: Counter() for label in hooks}
    for start in range(0, 600, 10):
        speed = slowness * draws.uniform(0.9, 1.1)
        machine = {"speed": speed, "run": speed * crowding * draws.uniform(0.9, 1.1)}
        means = {}
        for label, cost in hooks.items():
            cost = cost if callable(cost) else usual(cost)
            times = [cost(n, machine, draws) for n in range(start, start + 10)]
            histograms[label].update(map(sum, times))
            means[label] = Time(*(sum(part) / 10 for part in zip(*times, strict=True)))
        bare, added = 100 * machine["run"], sum(time.cpu for time in means.values())
        samples.hook_batches.append(HookBatch(50 * speed, 10, bare, means))
        samples.run_batches.append(RunBatch(50 * speed, 10, bare, bare + added))
    samples.histograms = histograms
    workload = Workload("", None, "", None, 0, False)
    return Report(1, "app:agent", "1", "3.11", workload, {"asyncio": summed_up([samples])}, [])


def usual(us, follows="speed"):
    return lambda n, machine, draws: (us * machine.get(follows, 1) * draws.uniform(0.98, 1.02), 0)


def blocking(us):
    return lambda n, machine, draws: (machine["speed"], us)


def spiking(us, follows="speed"):
    return lambda n, machine, draws: (1 + us * machine.get(follows, 1) * (n % 100 == 0), 0)


def risen(was, now, tolerance=0.1):
    return [line.split()[1] for line in regressions(was, now, tolerance).values()]


@pytest.mark.parametrize(
    ("kind", "machines"),
    [
        (lambda share: usual(150 * share), [{"slowness": 3}, {"slowness": 0.3}, {"crowding": 2}]),
        (lambda share: usual(150 * share, "run"), [{"slowness": 3}, {"crowding": 0.6}]),
        (lambda share: usual(150 * share, "nothing"), [{"slowness": 0.85}, {"slowness": 1.15}]),
        (lambda share: blocking(5000 * share), [{"slowness": 3}, {"slowness": 0.3}]),
        (lambda share: spiking(20_000 * share), []),
        (lambda share: spiking(20_000 * share, "nothing"), [{"slowness": 1.15}]),
    ],
    ids=["computing", "memory", "polling", "blocking", "spikes", "polling spikes"],
)
def test_a_tolerance_of_ten_percent_passes_five_and_fails_twenty_five(kind, machines):
    was = report(hook=kind(1))
    for seed, machine in enumerate([{}, {}, *machines], 1):
        assert risen(was, report(seed=seed, **machine, hook=kind(1.05))) == []
        assert "hook" in risen(was, report(seed=seed, **machine, hook=kind(1.25)))


def undecided(us, crowding):
    """In a batch it keeps step a little better with the run than with the yardstick."""

    def cost(n, machine, draws):
        ripple = machine["run"] / machine["speed"] / crowding
        return us * machine["speed"] * ripple**0.6, 0

    return cost


@pytest.mark.parametrize("seed", range(1, 6))
def test_a_unit_that_is_barely_steadier_does_not_displace_the_yardstick(seed):
    def measured(us, crowding, seed):
        return report(crowding=crowding, seed=seed, hook=undecided(us, crowding))

    assert risen(measured(200, 1, 0), measured(200, 0.85, seed)) == []
    assert "hook" in risen(measured(200, 1, 0), measured(240, 1.1, seed))
    assert "hook" in risen(measured(100, 1, 0), measured(120, 1.3, seed))
    # A small hook may be one that suffers from crowding, though its batches do not show it.
    assert risen(measured(30, 1, 0), measured(39, 1.3, seed)) == []


@pytest.mark.parametrize(
    ("now", "names"),
    [
        ({"big": 200, "tiny": 1}, []),
        ({"big": 400}, ["big", "the"]),
        ({"big": 200, "new": 5}, []),
        ({"big": 200, "new": 200}, ["the"]),
        ({"big": 200, "new": blocking(500)}, ["the"]),
        ({"big": 200, "tiny": spiking(20_000)}, ["tiny", "the"]),
    ],
    ids=["under the floor", "doubled", "new and cheap", "new", "new and blocking", "now spiking"],
)
def test_what_counts_as_a_rise(now, names):
    assert risen(report(big=200, tiny=0.5), report(seed=1, **now)) == names


def test_spikes_that_come_by_chance_raise_no_alarm():
    def chance(n, machine, draws):
        return 1 + 20_000 * (draws.random() < 0.02), 0

    reports = [report(seed=seed, hook=chance) for seed in range(6)]
    assert not any(risen(was, now) for was in reports for now in reports)


def test_a_faster_runtime_does_not_make_hooks_look_dearer():
    was = report(hook=usual(50, "run"))
    now = report(crowding=0.5, hook=usual(100, "run"))
    assert risen(was, now) == ["hook"]
    assert risen(was, replace(now, enfold="2")) == risen(was, replace(now, tools=["a"])) == []


def test_a_baseline_with_medians_alone_still_compares(tmp_path):
    def cost(us):
        spread = dict.fromkeys(["low", "median", "high"], us)
        return {"us": spread, "yardsticks": dict.fromkeys(spread, us / 50)}

    loop = {"runs": 9, "yardstick_us": 50, "bare": cost(100), "whole": cost(151), "added": cost(51)}
    loop["hooks"] = {"hook": cost(50), "io": cost(1)}
    now, path = report(hook=50, io=blocking(500)), tmp_path / "base.json"
    path.write_bytes(msgspec.json.encode(replace(now, loops={"asyncio": loop})))
    was = read_baseline(path, now.workload, ["asyncio"])
    assert risen(was, now) == []
    assert "hook" in risen(was, report(hook=65))
    assert "--save anew" in caveats(was, now)[0]


def test_blocking_and_spikes_are_pointed_out():
    text = as_text([report(busy=5000, io=blocking(10_000), rare=spiking(20_000))])
    table, _, notes = (part.splitlines() for part in text.split("\n\n"))
    assert table[2].split() == ["io", "1", "1.0", "1.0", "10000", "10001"]
    assert [note.split()[:3] for note in notes] == [
        ["io", "blocks", "the"],
        ["rare", "has", "spikes:"],
    ]


def test_two_stacks_stand_side_by_side(tmp_path):
    old = replace(report(both=usual(100, "nothing"), before=10), agent="app:old")
    new = report(both=usual(150, "nothing"), after=blocking(500))
    rows = {line.split()[0]: line.split() for line in as_text([old, new]).splitlines() if line}
    assert [rows[name][-1] for name in ("both", "before", "after")] == ["+50%", "gone", "new"]
    assert rows["app:agent:"][1:3] == ["after", "blocks"]
    draw([old, new], tmp_path / "both.svg")
    assert all(
        name in (tmp_path / "both.svg").read_text() for name in ("app:old", "before", "after")
    )
    draw([report()], tmp_path / "no hooks.svg")


def test_a_sweep_names_the_hook_that_grows():
    short, long = report(flat=500, grows=20), report(flat=700, grows=2020)
    long = replace(long, workload=replace(long.workload, history=1000))
    notes = as_text([short, long]).split("\n\n")[-1]
    assert notes.startswith("grows grows with the history, by 2.0") and "flat" not in notes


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
    assert caveats(replace(report(a=1), agent="old:agent"), report(b=1)) == [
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
