"""What a sweep costs beyond its trials' own work."""

import functools
import operator
import statistics
from collections.abc import Callable
from typing import Any

from benchmarks.bench import FLEET, FLOOR, RAY, RAY_TUNED, Bench
from benchmarks.table import Row, Series, Target, faster, within
from benchmarks.workload import RANKS, check

Launch = Callable[[dict[str, Any]], None]


def overhead(bench: Bench) -> list[Row]:
    fleet, ray, count = bench.fleet(on_s3=False), bench.ray(), bench.size(100, 10)
    _sweep(bench, ray.sweep, RANKS, reuse=True)
    sides = {
        FLEET: lambda: _cost(bench, functools.partial(fleet.sweep, torch=False), count),
        "reused": lambda: _cost(bench, functools.partial(fleet.sweep, torch=False), count, reuse=True),
        FLOOR: lambda: _cost(bench, functools.partial(fleet.sweep, torch=False, library=""), count),
        RAY: lambda: _cost(bench, ray.sweep, bench.size(6, 2)),
        RAY_TUNED: lambda: _cost(bench, ray.sweep, count, reuse=True),
    }
    took = bench.compare(5, operator.call, sides)
    name, ours, reused = f"a no-op trial, of {count}", took.pop(FLEET), took.pop("reused").named("")
    return [
        within(name, ours, took.pop(FLOOR)),
        *(faster(name, ours, peer, {RAY_TUNED: 2.5}.get(label)) for label, peer in took.items()),
        faster("the same, with `reuse_actors`", reused, took[RAY_TUNED], 4),
    ]


def variants(bench: Bench) -> list[Row]:
    in_folder, on_s3, ray = bench.fleet(on_s3=False), bench.fleet(), bench.ray()
    _sweep(bench, ray.sweep, RANKS, reuse=True)

    def compare(count: int, rounds: int, sides: dict[str, Launch]) -> list[Row]:
        ours = [functools.partial(_cost, bench, launch, count) for launch in sides.values()]
        *costs, theirs = bench.rounds(rounds, *ours, functools.partial(_cost, bench, ray.sweep, count, reuse=True))
        return [
            faster(f"a no-op trial, of {count:,}{note}", Series(cost), Series(theirs, label=RAY_TUNED))
            for note, cost in zip(sides, costs, strict=True)
        ]

    dearer = {
        ", forked with torch": functools.partial(in_folder.sweep, torch=True),
        ", stored on S3": functools.partial(on_s3.sweep, torch=False),
    }
    longer = {"": functools.partial(in_folder.sweep, torch=False)}
    return compare(bench.size(100, 10), 5, dearer) + compare(bench.size(1000, 20), 2, longer)


def slots(bench: Bench) -> list[Row]:
    launch = functools.partial(bench.fleet().sweep, torch=True)

    def busy_share() -> float:
        _, ran = _sweep(bench, launch, bench.size(60, 4), seconds=1)
        span_s = max(trial["time"] for trial in ran) - min(trial["began"] for trial in ran)
        return 100 * sum(trial["time"] - trial["began"] for trial in ran) / (RANKS * span_s)

    (shares,) = bench.rounds(3, busy_share)
    return [Row("slots kept busy by one-second trials", Series(shares, "%"), target=Target("at least 95%", least=95))]


def growth(bench: Bench) -> list[Row]:
    launch = functools.partial(bench.fleet(on_s3=False).sweep, torch=False)
    few, many = bench.size((1000, 10_000), (20, 200))

    def both() -> tuple[float, float]:
        """The machine's speed drifts over the minutes that the large sweep takes, so small ones stand on each side."""
        costs = [_cost(bench, launch, count, halving=True) for count in (few, few, many, few, few)]
        return costs.pop(2), statistics.mean(costs)

    large, small = zip(*bench.rounds(1, both)[0], strict=True)
    return [within(f"a no-op trial under ASHA, of {many:,}", Series(large), Series(small, label=f"of {few:,}:"), 1.1)]


def _cost(bench: Bench, launch: Launch, count: int, **options: Any) -> float:
    return _sweep(bench, launch, count, **options)[0] / count


def _sweep(
    bench: Bench, launch: Launch, count: int, seconds: float = 0, halving: bool = False, reuse: bool = False
) -> tuple[float, list[dict[str, Any]]]:
    """How long `fit()` took, and what each trial noted."""
    workload = bench.workload("sweep")
    launch({"journal": str(workload.journal), "count": count, "seconds": seconds, "halving": halving, "reuse": reuse})
    (swept,), ran = workload.entries("swept"), workload.entries("trial")
    check(len(ran) == swept["right"] == count, f"of {count} trials, {len(ran)} ran and {swept['right']} have results")
    # The kernel's numbers for processes come round again, but not within a hundred trials.
    recent = ([trial["process"] for trial in ran[start : start + 100]] for start in range(0, count, 100))
    if reuse:
        check(count <= 2 * RANKS or len({trial["process"] for trial in ran}) < count, "no process was reused")
    else:
        check(all(len(set(ids)) == len(ids) for ids in recent), "two trials shared a process")
    return swept["time"] - swept["began"], ran
