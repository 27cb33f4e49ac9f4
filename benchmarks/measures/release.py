"""Warm start, recovery, `report` and `fleet status`, against those of the previous release or another checkout."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.bench import FLEET, Bench
from benchmarks.launchers.versioned import VersionedFleet
from benchmarks.measures.recovery import time_to_resume
from benchmarks.measures.start import stepped_at
from benchmarks.table import Row, within
from benchmarks.workload import ROOT, check
from tests.harness import release

PREVIOUS = f"Fleet {release.VERSION}"


def measure(bench: Bench) -> list[Row]:
    def time_to_start(side: VersionedFleet) -> float:
        workload = bench.workload("first_step")
        with side.running(workload) as began:
            pass
        return stepped_at(workload) - began

    def time_to_report(side: VersionedFleet) -> float:
        workload = bench.workload("reports", count=bench.size(1000, 50))
        with side.running(workload):
            pass
        return max(entry["each_s"] for entry in workload.from_every_rank("reported"))

    def time_of_status(side: VersionedFleet) -> float:
        command, began = [sys.executable, "-P", "-m", "fleet", "status", side.last_job_id], time.monotonic()
        shown = subprocess.check_output(command, text=True, env={**os.environ, **side.cluster.env})
        elapsed = time.monotonic() - began
        check("succeeded" in shown, f"a wrong status: {shown}")
        return elapsed

    def started(name: str, code: Path | None) -> VersionedFleet:
        made = VersionedFleet(bench.folder / name, bench.s3.prefix(), bench.s3.env_vars, code=code)
        return bench.enter_context(made)

    before, most = ("the baseline", 1.05) if bench.baseline else (PREVIOUS, 1.1)
    sides = {FLEET: started("current", ROOT), before: started("previous", bench.baseline)}
    for side in () if bench.quick else sides.values():
        time_to_start(side)
    # A difference of a tenth needs more rounds than one of ten times.
    launchers = {label: side.running for label, side in sides.items()}
    results = {
        "warm submit to first DDP step": bench.compare(151, time_to_start, sides),
        "SIGKILL to first resumed step": bench.compare(21, partial(time_to_resume, bench), launchers),
        "`report`, in a burst of 1,000": bench.compare(21, time_to_report, sides),
        "`fleet status`": bench.compare(21, time_of_status, sides),
    }
    return [within(name, took[FLEET], took[before], most) for name, took in results.items()]
