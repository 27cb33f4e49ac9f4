"""From submitting a job to its first DDP step."""

import contextlib
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.bench import FLEET, FLOOR, RAY, TORCHRUN, Bench, Launch
from benchmarks.table import Row, faster, within
from benchmarks.workload import RANKS, ROOT, Workload, check


def stepped_at(workload: Workload) -> float:
    """When the last rank had made its step."""
    entries = workload.from_every_rank("stepped")
    check(all(entry["mean"] == (RANKS + 1) / 2 for entry in entries), f"wrong results: {entries}")
    return max(entry["time"] for entry in entries)


def measure(bench: Bench) -> list[Row]:
    def sample(launch: Launch) -> float:
        workload, began = bench.workload("first_step"), time.monotonic()
        with launch(workload):
            pass
        return stepped_at(workload) - began

    @contextlib.contextmanager
    def sending(folder: Path, workload: Workload) -> Iterator[None]:
        with contextlib.chdir(folder), fleet(workload):
            yield

    sides = bench.launchers()
    fleet = sides[FLEET]
    sides |= {FLEET: partial(sending, ROOT / "benchmarks/workloads"), "large": partial(sending, ROOT)}
    for warm_up in () if bench.quick else sides.values():
        sample(warm_up)
    took = bench.compare(5, sample, sides)
    name, ours, large = "warm submit to first DDP step", took.pop(FLEET), took.pop("large").named("")
    return [
        within(name, ours, took.pop(FLOOR), 2.5),
        *(faster(name, ours, peer, {RAY: 100, TORCHRUN: 15}.get(label)) for label, peer in took.items()),
        faster("the same, sending this whole repository", large, took[TORCHRUN]),
    ]
