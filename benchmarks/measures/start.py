"""From submitting a job to its first all-reduce."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.launchers.command import torchrun
from benchmarks.table import Row, Series, faster
from benchmarks.workload import RANKS, ROOT, Workload, check


def reduced_at(workload: Workload) -> float:
    """When the last rank had the sum."""
    entries = workload.from_every_rank("reduced")
    check(all(entry["total"] == sum(range(RANKS + 1)) for entry in entries), f"wrong sums: {entries}")
    return max(entry["time"] for entry in entries)


def measure(bench: Bench) -> list[Row]:
    def sample(run: Callable[[Workload], object]) -> float:
        workload, began = bench.workload("all_reduce"), time.monotonic()
        run(workload)
        return reduced_at(workload) - began

    def under_torchrun(workload: Workload) -> None:
        with torchrun(workload):
            pass

    def under_fleet(folder: Path, workload: Workload) -> None:
        with contextlib.chdir(folder):
            fleet.run(workload)

    fleet = bench.fleet()
    projects = partial(under_fleet, ROOT / "benchmarks/workloads"), partial(under_fleet, ROOT)
    sides = [partial(sample, run) for run in (*projects, under_torchrun, bench.ray().run)]
    if not bench.quick:
        for warm_up in sides:
            warm_up()
    ours, with_more_code, torchruns, rays = bench.rounds(3, *sides)
    name = "warm submit to first all-reduce"
    return [
        faster(name, Series(ours), Series(torchruns, label="torchrun"), 15),
        faster(name, Series(ours), Series(rays, label="Ray")),
        faster(f"{name}, sending this whole repository", Series(with_more_code), Series(torchruns, label="torchrun")),
    ]
