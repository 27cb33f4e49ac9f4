"""What one `report` costs its caller."""

from benchmarks.bench import Bench
from benchmarks.table import Row, Series, faster
from benchmarks.workload import RANKS, Workload, check

# Ray's report waits for the controller's next poll, which by default is 2 s away.
_TUNED = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.001"}


def measure(bench: Bench) -> list[Row]:
    fleet, ray = bench.fleet(), bench.ray()

    def under_fleet() -> float:
        count = bench.size(10_000, 200)
        workload = bench.workload("reports", count=count)
        rows = fleet.run(workload).metrics()
        sent = [{"step": step, "loss": 1 / (step + 1)} for step in range(count + 1)]
        for rank in range(RANKS):
            stored = [row["metrics"] for row in rows if row["rank"] == rank]
            check(stored == sent, f"rank {rank}'s {len(stored)} stored reports are not the {len(sent)} that it made")
        return _cost(workload)

    def under_ray() -> float:
        workload = bench.workload("reports", count=bench.size(200, 10))
        ray.run(workload, variables=_TUNED)
        return _cost(workload)

    ours, theirs = bench.rounds(3, under_fleet, under_ray)
    return [faster("`report`, cost to the caller", Series(ours), Series(theirs, label="Ray, tuned,"), 100)]


def _cost(workload: Workload) -> float:
    return max(entry["each_s"] for entry in workload.from_every_rank("reported"))
