"""What a rank that floods its log costs another job on its node."""

import contextlib
import statistics
import time
from functools import partial

import fleet
from benchmarks.bench import Bench
from benchmarks.table import Row, Series, ratios, within
from benchmarks.workload import ROOT, check
from tests.harness import attempt, until

_POINTS = _LINES = 2000


def measure(bench: Bench) -> list[Row]:
    def one_job() -> float:
        workload = bench.workload("chatter", bulk={"points": _POINTS, "lines": _LINES, "mib_per_s": 1e6})
        began = time.monotonic()
        (job := fleet.submit(workload.command("fleet"))).result()
        took_s = time.monotonic() - began
        check((len(job.metrics()), len(list(job.logs(0)))) == (_POINTS, _LINES), "the other job lost something")
        return took_s

    def beside(manner: str) -> float:
        neighbour = fleet.submit((workload := bench.workload("chatter", manner=manner)).command("fleet"))
        attempt(neighbour)
        if manner == "flood":
            until(lambda: "lines are being dropped" in "".join(neighbour.status()["warnings"]), "the limit")
        took_s = statistics.mean(one_job() for _ in range(bench.size(20, 2)))
        workload.stop()
        neighbour.result()
        time.sleep(3)  # For its log to be compacted.
        return took_s

    bench.fleet()
    with contextlib.chdir(ROOT / "benchmarks/workloads"):
        one_job()
        flooded, null, silent = bench.rounds(3, *(partial(beside, manner) for manner in ("flood", "null", "silent")))
    name, ours, quiet = "a short job beside a flood", Series(flooded), Series(silent, label="beside a sleeper")
    return [
        within(name, ours, Series(null, label="the flood going to /dev/null"), 1.1),
        Row(name, ours, quiet, ratios(ours, quiet)),
    ]
