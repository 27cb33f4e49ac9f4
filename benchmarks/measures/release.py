"""Warm start and recovery, against those of the previous release."""

from functools import partial

from benchmarks.bench import FLEET, Bench
from benchmarks.launchers.versioned import VersionedFleet
from benchmarks.measures.recovery import time_to_resume
from benchmarks.measures.start import stepped_at
from benchmarks.table import Row, within
from tests.harness import release

PREVIOUS = f"Fleet {release.VERSION}"


def measure(bench: Bench) -> list[Row]:
    def time_to_start(side: VersionedFleet) -> float:
        workload = bench.workload("first_step")
        with side.running(workload) as began:
            pass
        return stepped_at(workload) - began

    def started(name: str) -> VersionedFleet:
        made = VersionedFleet(bench.folder / name, bench.s3.prefix(), bench.s3.env_vars, previous=name == "previous")
        return bench.enter_context(made)

    sides = {FLEET: started("current"), PREVIOUS: started("previous")}
    for side in () if bench.quick else sides.values():
        time_to_start(side)
    # A difference of a tenth needs more rounds than one of ten times.
    starts = bench.compare(21, time_to_start, sides)
    resumes = bench.compare(21, partial(time_to_resume, bench), {label: side.running for label, side in sides.items()})
    return [
        within("warm submit to first DDP step", starts[FLEET], starts[PREVIOUS], 1.1),
        within("SIGKILL to first resumed step", resumes[FLEET], resumes[PREVIOUS], 1.1),
    ]
