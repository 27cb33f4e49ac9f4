"""The time of a DDP step, with torchrun against itself to show the noise."""

from benchmarks.bench import Bench
from benchmarks.launchers.command import torchrun
from benchmarks.table import Row, Series, Target, ratios, within
from benchmarks.workload import Workload, check


def measure(bench: Bench) -> list[Row]:
    fleet, count = bench.fleet(), bench.size(200, 10)
    digests: set[str] = set()

    def step_time(workload: Workload) -> float:
        entries = workload.from_every_rank("trained")
        digests.update(entry["digest"] for entry in entries)
        check(len(digests) == 1, "the final weights differ between ranks or runs")
        return max(entry["each_s"] for entry in entries)

    def under_fleet() -> float:
        fleet.run(workload := bench.workload("steps", count=count))
        return step_time(workload)

    def under_torchrun() -> float:
        with torchrun(workload := bench.workload("steps", count=count)):
            pass
        return step_time(workload)

    ours, theirs, again = bench.rounds(6, under_fleet, under_torchrun, under_torchrun)
    peer, control = Series(theirs, label="torchrun"), Series(again, label="torchrun")
    quiet = Target("noise within 3%", least=0.97, most=1.03)
    return [
        within("DDP step time", Series(ours), peer, 1.03),
        Row("DDP step time, A/A control", None, control, ratios(control, peer), quiet),
    ]
