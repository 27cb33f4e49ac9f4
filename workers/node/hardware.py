"""Detects the node's resources: CPUs and memory within its cgroup's limits, and GPUs through NVML."""

import contextlib
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from fleet.model import resources
from workers.node import nvml

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


@dataclass(frozen=True)
class NodeResources:
    resources: resources.Resources
    gpus: list[str]
    """Each GPU's id, as CUDA_VISIBLE_DEVICES takes it."""
    labels: dict[str, str]
    stretch: bool
    pool: str

    @classmethod
    def detect(
        cls,
        *,
        cpus: float | None,
        gpus: int | None,
        memory: int | None,
        custom: dict[str, float],
        labels: dict[str, str],
        stretch: bool,
        pool: str = "default",
        share: tuple[int, int] = (0, 1),
    ) -> "NodeResources":
        """Use the declared amounts, and detect the rest.

        `share` is (index, count) for the local fleet's nodes, which divide one machine's GPUs.
        """
        cards = nvml.find_cards(gpus and gpus * share[1])[share[0] :: share[1]]
        amounts = {
            resources.CPU: find_cpus() if cpus is None else cpus,
            resources.GPU: len(cards),
            resources.MEMORY: find_memory() if memory is None else memory,
            **custom,
        }
        return cls(resources.to_units(amounts), cards, {**nvml.model_label(cards), **labels}, stretch, pool)


def find_cpus() -> float:
    return min([float(len(_own_cpus())), *_cpu_limits().values()])


def cpu_seconds() -> float:
    """The time spent on the CPUs that `find_cpus` counts: by the cgroup that limits them, or by anyone."""
    quotas, own = _cpu_limits(), _own_cpus()
    if quotas and quotas[folder := min(quotas, key=quotas.__getitem__)] <= len(own):
        nanoseconds = read_words(folder / "cpuacct.usage")  # Only cgroups v1 have it.
        return int(nanoseconds[0]) / 1e9 if nanoseconds else read_total(folder / "cpu.stat", "usage_usec") / 1e6
    times = (each for number, each in enumerate(psutil.cpu_times(percpu=True)) if number in own)
    return float(sum(each.user + each.nice + each.system for each in times))


def _own_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _cpu_limits() -> dict[Path, float]:
    found = {}
    for folder in _cgroups("cpu"):
        quota, period = folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"
        words = read_words(folder / "cpu.max") or read_words(quota) + read_words(period)
        if len(words) == 2 and words[0].isdecimal():
            # A quota below one CPU still runs one rank, slowly.
            found[folder] = max(1.0, int(words[0]) / int(words[1]))
    return found


def find_memory() -> int:
    return min([psutil.virtual_memory().total, *_memory_limits().values()])


def free_memory() -> int:
    """How much more this process and its children could use, counting the page cache as free."""
    left = (limit - _unreclaimable(folder) for folder, limit in _memory_limits().items())
    return min([psutil.virtual_memory().available, *left])


def used_memory() -> int:
    """How much of what `find_memory` counts is in use, without the page cache."""
    limits, machine = _memory_limits(), psutil.virtual_memory()
    if limits and limits[folder := min(limits, key=limits.__getitem__)] < machine.total:
        return _unreclaimable(folder)
    return int(machine.total - machine.available)


def _unreclaimable(cgroup: Path) -> int:
    names = ("anon", "shmem"), ("total_rss", "total_shmem")  # As cgroups v2 and v1 name it.
    return max(read_total(cgroup / "memory.stat", *each) for each in names)


def _memory_limits() -> dict[Path, int]:
    found = {}
    for folder in _cgroups("memory"):
        words = read_words(folder / "memory.max") or read_words(folder / "memory.limit_in_bytes")
        if words and words[0].isdecimal():
            found[folder] = int(words[0])
    return found


def interface_of(address: str) -> str | None:
    """The network interface that holds an address."""
    with contextlib.suppress(OSError):
        wanted = {info[4][0] for info in socket.getaddrinfo(address, None)}
        for name, held in psutil.net_if_addrs().items():
            if any(entry.address in wanted for entry in held):
                return name
    return None


def oom_kills() -> int:
    """How many processes the kernel has killed for want of memory since it booted."""
    return read_total(Path("/proc/vmstat"), "oom_kill")


def read_total(path: Path, *names: str) -> int:
    """Add up the numbers that follow these names in one of the kernel's tables."""
    words = read_words(path)
    return sum(int(words[words.index(name) + 1]) for name in names if name in words)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, in v1 or v2. A limit on any of them applies."""
    for line in read_words(MEMBERSHIP, "\n"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            for folder in (relative, *relative.parents):
                yield CGROUPS / (controller if controllers else "") / folder


def read_words(path: Path, separator: str | None = None) -> list[str]:
    """Split one of the kernel's files, which is empty if this system lacks it."""
    try:
        return list(filter(None, path.read_text().split(separator)))
    except OSError:
        return []
