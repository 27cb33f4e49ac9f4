"""One command, from its start to its exit, with nothing running beforehand."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from benchmarks.bench import Bench
from benchmarks.launchers.command import cold_fleet, torchrun
from benchmarks.measures.start import reduced_at
from benchmarks.table import Row, Series, within
from benchmarks.workload import Workload


def measure(bench: Bench) -> list[Row]:
    def sample(launch: Callable[[Workload], AbstractContextManager[None]]) -> float:
        workload, began = bench.workload("all_reduce"), time.monotonic()
        with launch(workload):
            pass
        elapsed = time.monotonic() - began
        reduced_at(workload)
        return elapsed

    ours, theirs = bench.rounds(5, lambda: sample(cold_fleet), lambda: sample(torchrun))
    return [within("cold `fleet run`, start to exit", Series(ours), Series(theirs, label="torchrun"), 1.3)]
