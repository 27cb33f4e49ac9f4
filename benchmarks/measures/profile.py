"""What a profile costs: its hooks in a rank, with their absence against itself to show the noise, and its samples."""

import statistics
import time

import psutil

from benchmarks.bench import Bench
from benchmarks.table import Row, Series, Target, ratios
from benchmarks.workload import RANKS, check

_STEPS = 4


def measure(bench: Bench) -> list[Row]:
    fleet, bursts = bench.fleet(), bench.size(200, 40)
    worker = fleet.worker.family()[0]

    def one_job() -> list[float]:
        """The job is young enough to be sampled every second, which is as often as any is."""
        workload = bench.workload("profiled", bursts=bursts, steps=_STEPS)
        with fleet.running(workload) as job:
            workload.wait_for("warm", rank=0)
            before, began = _cpu_s(worker), time.monotonic()
            times = workload.wait_for("timed", rank=0)
            busy_s, span_s = _cpu_s(worker) - before, time.monotonic() - began
        for rank in job.profile()["ranks"]:
            check(rank["steps"] == 1 + bursts * _STEPS, "the hooks did not count exactly their own side's steps")
            check(rank["series"], "the job was not sampled")
        time.sleep(1)  # For the attempt to be cleared away.
        before = _cpu_s(worker)
        time.sleep(idle_s := bench.size(10, 1))
        share = busy_s / span_s - (_cpu_s(worker) - before) / idle_s
        medians = [statistics.median(times[side]) for side in ("on", "off", "again")]
        # Bursts that are neighbours meet the same machine, whose drift over a job is more than the hooks cost.
        paired = [ratios(Series(times[side]), Series(times["off"])).median for side in ("on", "again")]
        return [*medians, *paired, 100 * share / RANKS]

    on, off, again, cost, noise, sampling = zip(*bench.rounds(5, one_job)[0], strict=True)
    peer, control = Series(off, label="without"), Series(again, label="without")
    small = Target("at most 1.01x as much", most=1.01)
    quiet = Target("noise within 1%", least=0.99, most=1.01)
    return [
        Row("step time with the profile's hooks", Series(on), peer, Series(cost, "x"), small),
        Row("step time without them, A/A control", None, control, Series(noise, "x"), quiet),
        # Everything that the worker does beyond idling, so an upper bound on the sampling.
        Row("worker while sampling, share of a core a rank", Series(sampling, "%"), target=Target("under 1%", most=1)),
    ]


def _cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.user + times.system)
