"""What a sweep costs beyond its trials' own work."""

from typing import Any

from benchmarks import trials
from benchmarks.bench import Bench
from benchmarks.launchers.ray import Ray
from benchmarks.table import Row, Series, Target, faster, within
from benchmarks.workload import RANKS, check


def overhead(bench: Bench) -> list[Row]:
    bench.fleet()
    ray = bench.ray()
    _sweep(bench, RANKS)
    _sweep(bench, RANKS, ray=ray)
    rows = []
    for count, target in bench.size(((100, 2), (1000, None)), ((10, 2),)):
        ours, theirs = bench.rounds(3, lambda n=count: _cost(bench, n), lambda n=count: _cost(bench, n, ray=ray))
        peer = Series(theirs, label="Ray Tune, reusing actors,")
        rows.append(faster(f"a no-op trial, of {count:,}", Series(ours), peer, target))
    return rows


def slots(bench: Bench) -> list[Row]:
    bench.fleet()

    def busy_share() -> float:
        _, ran = _sweep(bench, bench.size(60, 4), seconds=1)
        span_s = max(trial["time"] for trial in ran) - min(trial["began"] for trial in ran)
        return 100 * sum(trial["time"] - trial["began"] for trial in ran) / (RANKS * span_s)

    (shares,) = bench.rounds(3, busy_share)
    return [Row("slots kept busy by one-second trials", Series(shares, "%"), target=Target("at least 95%", least=95))]


def growth(bench: Bench) -> list[Row]:
    bench.fleet()
    few, many = bench.size((1000, 10_000), (20, 200))
    small, large = bench.rounds(1, lambda: _cost(bench, few, halving=True), lambda: _cost(bench, many, halving=True))
    return [within(f"a no-op trial under ASHA, of {many:,}", Series(large), Series(small, label=f"of {few:,}:"), 1.1)]


def _cost(bench: Bench, count: int, **options: Any) -> float:
    return _sweep(bench, count, **options)[0] / count


def _sweep(
    bench: Bench, count: int, seconds: float = 0, halving: bool = False, ray: Ray | None = None
) -> tuple[float, list[dict[str, Any]]]:
    """How long `fit()` took, and what each trial noted."""
    workload = bench.workload("sweep")
    arguments = {"journal": str(workload.journal), "count": count, "seconds": seconds, "halving": halving}
    if ray:
        ray.sweep(arguments)
    else:
        trials.run("fleet", **arguments)
    (swept,), ran = workload.entries("swept"), workload.entries("trial")
    check(len(ran) == swept["right"] == count, f"of {count} trials, {len(ran)} ran and {swept['right']} have results")
    # The kernel's numbers for processes come round again, but not within a hundred trials.
    recent = ([trial["process"] for trial in ran[start : start + 100]] for start in range(0, count, 100))
    check(ray or all(len(set(ids)) == len(ids) for ids in recent), "two trials shared a process")
    return swept["time"] - swept["began"], ran
