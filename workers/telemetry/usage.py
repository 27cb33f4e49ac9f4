"""Measures the usage of a rank's processes, its GPUs and the node's network. These calls block."""

import contextlib
import os
import time
from typing import Any

import psutil
import pynvml

from workers.node import nvml, process_tree

_PSS_SHARE = 0.002
"""The share of a core, per rank, to spend on measuring PSS, for which the kernel walks every page."""
_LOOPBACK = ("lo", "lo0")


class ProcessTree:
    """A rank and its descendants."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._measure_pss_at = 0.0
        self._beyond_rss = 0
        self.shared = 0
        """How much of the rank's resident memory is attributed to other processes, such as the fork server."""

    def read(self) -> dict[str, float]:
        """Return the totals, or nothing if the rank has exited. A process's counters include its reaped children's."""
        totals: dict[str, float] = {}
        family = process_tree.members(self._pid)
        for process in family:
            with contextlib.suppress(psutil.Error):
                for name, value in _counters(process).items():
                    totals[name] = totals.get(name, 0) + value
        try:
            return {**totals, "memory": self._memory(family)} if totals else {}
        except psutil.Error:
            return {}

    def _memory(self, family: list[psutil.Process]) -> int:
        """The tree's proportional set size. Between two measurements, it moves with the rank's resident size."""
        rss = family[0].memory_info().rss
        if time.monotonic() >= self._measure_pss_at:
            began, sizes = time.thread_time(), [_pss(process) for process in family]
            self._beyond_rss, self.shared = sum(sizes) - rss, max(0, rss - sizes[0])
            self._measure_pss_at = time.monotonic() + (time.thread_time() - began) / _PSS_SHARE
        return int(max(0, rss + self._beyond_rss))


def gpus(cards: list[str]) -> list[dict[str, Any]]:
    """Return each GPU's total load, from any process. A GPU that NVML cannot report on is left out."""
    found = []
    for card in cards:
        with contextlib.suppress(pynvml.NVMLError):
            handle = nvml.handle_of(card)
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            busy = None
            with contextlib.suppress(pynvml.NVMLError):  # A MIG slice has memory, and no utilisation.
                busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
            found.append({"card": card, "utilization": busy, "memory": memory.used, "capacity": memory.total})
    return found


def network() -> dict[str, int]:
    """Return the traffic since boot. Physical devices are preferred, since bridges and bonds count bytes twice."""
    counters = psutil.net_io_counters(pernic=True)
    outer = [name for name in counters if name not in _LOOPBACK]
    chosen = [counters[name] for name in [n for n in outer if os.path.exists(f"/sys/class/net/{n}/device")] or outer]
    return {
        "received": sum(counter.bytes_recv for counter in chosen),
        "sent": sum(counter.bytes_sent for counter in chosen),
        "loopback": sum(counters[name].bytes_sent for name in _LOOPBACK if name in counters),
    }


def _counters(process: psutil.Process) -> dict[str, float]:
    times = process.cpu_times()
    found = {"cpu_s": times.user + times.system + times.children_user + times.children_system}
    with contextlib.suppress(AttributeError, psutil.AccessDenied):  # macOS has none.
        disk = process.io_counters()
        found |= {"disk_read": disk.read_bytes, "disk_written": disk.write_bytes}
    return found


def _pss(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        if psutil.LINUX:
            with contextlib.suppress(psutil.AccessDenied):
                return int(process.memory_full_info().pss)
        return int(process.memory_info().rss)
    return 0
