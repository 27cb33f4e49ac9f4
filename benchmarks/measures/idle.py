"""What the services use while they wait for work."""

import time

import psutil

from benchmarks.bench import Bench
from benchmarks.measures.start import stepped_at
from benchmarks.payload import MIB
from benchmarks.table import Row, Series, Target
from benchmarks.workload import check
from tests.harness import until


def measure(bench: Bench) -> list[Row]:
    fleet = bench.fleet()
    cluster = fleet.cluster
    # A job first, since some modules and threads come into being only when they are needed.
    fleet.run(workload := bench.workload("first_step"))
    stepped_at(workload)
    until(cluster.is_idle, "the fleet to be idle")
    time.sleep(1)  # For the spares to be forked.
    services = [
        member for service in (cluster.redis, *cluster.coordinators, fleet.worker) for member in service.family()
    ]
    warm = [process for process in services if process.cmdline()[-1] == "warm"]
    check(len(warm) == 4, f"there should be a warm fork server and 3 spares, not {len(warm)} such processes")
    others = [process for process in services if process not in warm]

    def sample() -> tuple[float, float, float]:
        before, began = _cpu_s(services), time.monotonic()
        time.sleep(bench.size(6, 1))
        return 100 * (_cpu_s(services) - before) / (time.monotonic() - began), _pss_mib(others), _pss_mib(warm)

    (samples,) = bench.rounds(3, sample)
    cpu, memory, server = zip(*samples, strict=True)
    return [
        Row("idle services, share of a core", Series(cpu, "%"), target=Target("under 2%", most=2)),
        Row("idle services, PSS", Series(memory, "MiB"), target=Target("at most 250 MiB", most=250)),
        Row("warm fork server, PSS", Series(server, "MiB")),
    ]


def _cpu_s(processes: list[psutil.Process]) -> float:
    return sum(times.user + times.system for times in (process.cpu_times() for process in processes))


def _pss_mib(processes: list[psutil.Process]) -> float:
    return sum(process.memory_full_info().pss for process in processes) / MIB
