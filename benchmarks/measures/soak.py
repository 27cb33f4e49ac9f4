"""Redis's memory while a fleet does every kind of work for a long time."""

import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import Iterator

import fleet
from benchmarks.bench import Bench
from benchmarks.launchers.fleet import Fleet
from benchmarks.payload import MIB
from benchmarks.table import Row, Series, ratios, within
from benchmarks.workload import ROOT, check
from fleet.model import limits
from fleet.store.redis import keys

_ROUND_S = 5.0
_SWEEP_EVERY, _RESTART_EVERY = 6, 30
_SAVES = 'echo 1 > "$FLEET_CHECKPOINT_DIR/state"; seq 1000'
_ROUND = [
    *[(["seq", "100"], "succeeded")] * 12,
    *[(["sh", "-c", _SAVES], "succeeded")] * 4,
    (["sh", "-c", 'test "$FLEET_ATTEMPT" != 1'], "succeeded"),
    (["false"], "failed"),
    (["sleep", "100"], "cancelled"),
]


def measure(bench: Bench) -> list[Row]:
    site, workload = bench.fleet(), bench.workload("chatter", manner="steady")
    redis = site.cluster.redis.client
    with contextlib.chdir(ROOT / "benchmarks/workloads"):
        steady, rounds = fleet.submit(workload.command("fleet"), cpus_per_worker=0), _rounds(bench, site)
        while redis.zcard(keys.ARCHIVED) < bench.size(limits.RECENT_JOBS, 1):  # The history is still filling.
            next(rounds)
        samples, end = [], time.monotonic() + bench.size(1200, 20)
        while time.monotonic() < end or len(samples) < 4:
            next(rounds)
            samples.append((redis.info("memory")["used_memory_dataset"] / MIB, redis.dbsize()))
    workload.stop()
    check(steady.wait(60) == "succeeded", "the long job did not succeed")
    print(
        f"         {len(samples) * len(_ROUND)} jobs; MiB: {[round(m, 2) for m, _ in samples[::12]]}", file=sys.stderr
    )
    quarter = len(samples) // 4
    memory, count = _medians(samples[-quarter:], "")
    memory_before, count_before = _medians(samples[:quarter], "first quarter")
    return [
        within("Redis's data, last quarter of a soak", memory, memory_before, 1.05),
        Row("its keys", count, count_before, ratios(count, count_before)),
    ]


def _medians(samples: list[tuple[float, int]], label: str) -> tuple[Series, Series]:
    memory, count = map(statistics.median, zip(*samples, strict=True))
    return Series([memory], "MiB", label), Series([count], "keys", label)


def _rounds(bench: Bench, site: Fleet) -> Iterator[None]:
    for number in itertools.count(1):
        began = time.monotonic()
        jobs = [(fleet.submit(command, max_failures=1, cpus_per_worker=0.25), state) for command, state in _ROUND]
        for job, state in jobs:
            if state == "cancelled":
                job.cancel()
            check(job.wait(100) == state, f"job {job.id} did not end as {state}")
        if number % _SWEEP_EVERY == 0:
            site.sweep({"journal": str(bench.folder / "trials"), "count": 10, "seconds": 0}, torch=False)
        if number % _RESTART_EVERY == 0:
            site.cluster.workers["node"].stop()
            site.cluster.add_worker("node")
            site.cluster.ready()
        time.sleep(max(0, began + _ROUND_S - time.monotonic()))
        yield
