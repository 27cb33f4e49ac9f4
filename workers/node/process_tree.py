"""Inspects a process together with its descendants. A process that exits meanwhile is left out."""

import contextlib
import os
from collections.abc import Callable
from typing import TypeVar

import psutil

T = TypeVar("T")


def cpu_s(pid: int) -> float:
    return sum(_read_each(pid, lambda process: sum(process.cpu_times()[:4])))


def resident_bytes(pid: int) -> int:
    return sum(_read_each(pid, lambda process: process.memory_info().rss))


def unique_bytes(pid: int) -> int:
    return sum(_read_each(pid, lambda process: process.memory_full_info().uss))


def open_for_writing(pid: int) -> set[str]:
    opened = _read_each(pid, psutil.Process.open_files)
    return {file.path for files in opened for file in files if getattr(file, "mode", "w") != "r"}


def members(pid: int) -> list[psutil.Process]:
    """Return the process and then its descendants. psutil alone would read every process on the machine."""
    try:
        family = [psutil.Process(pid)]
        if not os.path.exists(f"/proc/{pid}/task/{pid}/children"):
            return family + family[0].children(recursive=True)
    except psutil.Error:
        return []
    for process in family:
        for child in _children(process.pid):
            with contextlib.suppress(psutil.Error):
                family.append(psutil.Process(child))
    return family


def _children(pid: int) -> set[int]:
    found: set[int] = set()
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb", 0) as file:
                found.update(map(int, file.read().split()))
    return found


def _read_each(pid: int, read: Callable[[psutil.Process], T]) -> list[T]:
    values = []
    for process in members(pid):
        with contextlib.suppress(psutil.Error, OSError):
            values.append(read(process))
    return values
