"""`fleet status`, as a whole process, against the least that any client of Redis can take."""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks.bench import FLEET, FLOOR, Bench
from benchmarks.table import Row, within
from benchmarks.workload import check


def measure(bench: Bench) -> list[Row]:
    job = bench.fleet().run(bench.workload("first_step"))

    def sample(command: list[str]) -> float:
        began = time.monotonic()
        said = subprocess.run(command, capture_output=True, text=True, check=True, cwd=bench.folder).stdout
        elapsed = time.monotonic() - began
        check(job.id not in command or (job.id in said and "succeeded" in said), f"a wrong status: {said}")
        return elapsed

    commands = {
        FLEET: [str(Path(sys.executable).with_name("fleet")), "status", job.id],
        FLOOR: [sys.executable, "-c", "import redis"],
    }
    took = bench.compare(15, sample, commands)
    return [within("`fleet status`", took[FLEET], took[FLOOR].named("importing redis"), 2)]
