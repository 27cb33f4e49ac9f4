"""What one `report` costs its caller, and how many a second a job can keep up."""

import json
import time

from benchmarks.bench import FLEET, FLOOR, RAY, RAY_TUNED, TORCHRUN, Bench
from benchmarks.table import Row, Series, faster, within
from benchmarks.workload import RANKS, Workload, check


def measure(bench: Bench) -> list[Row]:
    launchers = bench.launchers()
    del launchers[TORCHRUN]  # It has no reports.

    def run(label: str, count: int) -> tuple[Workload, float]:
        """Also gives the time by which the job had ended, with all of its reports in Redis."""
        workload = bench.workload("reports", count=count)
        with launchers[label](workload) as job:
            pass
        ended = time.monotonic()
        sent = [{"step": step, "loss": 1 / (step + 1)} for step in range(count + 1)]
        rows = job.metrics() if label == FLEET else []
        for rank in range(RANKS) if label in (FLEET, FLOOR) else ():
            stored = [row["metrics"] for row in rows if row["rank"] == rank]
            stored = stored or [*map(json.loads, (workload.folder / f"reports{rank}").read_text().splitlines())]
            check(stored == sent, f"rank {rank}'s {len(stored)} stored reports are not the {len(sent)} that it made")
        return workload, ended

    def burst(label: str) -> float:
        workload, _ = run(label, 3 if label == RAY else bench.size(1000, 50))  # Ray's take 2 s each.
        return max(entry["each_s"] for entry in workload.from_every_rank("reported"))

    def sustained() -> float:
        workload, ended = run(FLEET, count := bench.size(250_000, 1000))
        return RANKS * count / (ended - min(entry["began"] for entry in workload.from_every_rank("reported")))

    took = bench.compare(3, burst, {label: label for label in launchers})
    name, ours = "`report`, the caller's time in a burst of 1,000", took.pop(FLEET)
    return [
        within(name, ours, took.pop(FLOOR)),
        *(faster(name, ours, peer, {RAY_TUNED: 500}.get(label)) for label, peer in took.items()),
        Row("reports stored, over 500,000", Series(*bench.rounds(3, sustained), "a second")),
    ]
