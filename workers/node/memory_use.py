"""Measures the memory that a rank and its descendants are answerable for. These calls block.

That is what a cgroup would charge them and could not reclaim: their anonymous, swapped and shared memory, with each
page counted once. Mapped files, the fork server's pages and the worker's checkpoint buffers are left out. Where /proc
cannot tell whose a page is, the rank gets the benefit of the doubt.
"""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from workers.node import process_tree

_FIELD = re.compile(rb"^(Vm\w+|Rss\w+|PPid):\s+(\d+)", re.MULTILINE)
_MAPPING = re.compile(rb"^[0-9a-f]+-[0-9a-f]+ ...(.) \S+ \S+ \S+ *(.*)\n((?:[A-Z].*\n)+)", re.MULTILINE)
_SIZE = re.compile(rb"^(Pss|Anonymous|Private_Dirty|LazyFree|SwapPss): +(\d+)", re.MULTILINE)
_SHARED_MEMORY = (b"/dev/shm/", b"/dev/zero", b"/memfd:", b"/SYSV", b"[anon_shmem:")
_WORKERS_BUFFER = b"/memfd:fleet-checkpoint"


@dataclass
class _Pages:
    """One process's memory, in bytes. A share divides each page among the processes that map it."""

    anonymous: int = 0
    anonymous_share: int = 0
    private: int = 0
    """The anonymous memory that no other process maps."""
    shared_memory_share: int = 0


def resident(pid: int) -> dict[int, int]:
    """Each process's memory, with shared pages counted in full. It is quick, and its sum is never below `charged`."""
    if not psutil.LINUX:
        return {pid: process_tree.resident_bytes(pid)}
    found = {process.pid: _status(process.pid) for process in process_tree.members(pid)}
    parents = {member: status.pop(b"PPid", 0) for member, status in found.items()}
    return {
        member: 1024 * sum(status.get(name, 0) for name in (b"RssAnon", b"RssShmem", b"VmSwap"))
        for member, status in found.items()
        if status != found.get(parents[member])  # Between vfork and exec, a child shows its parent's memory.
    }


def charged(pid: int, started_at: float, *, is_forked: bool) -> int:
    """The kernel walks every page for this, which takes about 10 ms for each GiB of each process."""
    if not psutil.LINUX:
        return process_tree.unique_bytes(pid)
    measured, hidden = {}, 0
    for member, size in resident(pid).items():
        try:
            measured[member] = _pages(member, started_at)
        except PermissionError:  # It has made itself undumpable.
            hidden = max(hidden, size)
        except OSError:
            continue
    # The share of a process that has exited meanwhile has passed to the others, and would count twice.
    remaining = resident(pid)
    family = [pages for member, pages in measured.items() if remaining.get(member)]
    server = _Pages()
    if is_forked:
        with contextlib.suppress(OSError, psutil.Error):
            server = _pages(psutil.Process(pid).ppid(), started_at)
    inherited_at_most = server.anonymous - server.anonymous_share
    anonymous = max(
        sum(pages.private for pages in family),
        sum(pages.anonymous_share for pages in family) - inherited_at_most,
        hidden - server.anonymous,
    )
    return anonymous + sum(pages.shared_memory_share for pages in family)


def _status(pid: int) -> dict[bytes, int]:
    try:
        return {name: int(value) for name, value in _FIELD.findall(Path(f"/proc/{pid}/status").read_bytes())}
    except OSError:
        return {}


def _pages(pid: int, started_at: float) -> _Pages:
    pages = _Pages()
    for sharing, path, table in _MAPPING.findall(Path(f"/proc/{pid}/smaps").read_bytes()):
        sizes = {name: 1024 * int(value) for name, value in _SIZE.findall(table)}
        if sharing == b"p":
            anonymous = sizes[b"Anonymous"] - sizes.get(b"LazyFree", 0)
            pages.anonymous += anonymous + sizes.get(b"SwapPss", 0)
            pages.anonymous_share += min(anonymous, sizes[b"Pss"]) + sizes.get(b"SwapPss", 0)
            pages.private += min(anonymous, sizes[b"Private_Dirty"])
        elif path.startswith(_SHARED_MEMORY) and not _is_anothers(path, started_at):
            pages.shared_memory_share += sizes[b"Pss"]
    return pages


def _is_anothers(path: bytes, started_at: float) -> bool:
    """Whether the rank only maps this shared memory, as it may a dataset that was put in /dev/shm before it began."""
    with contextlib.suppress(OSError):
        return path.startswith(_WORKERS_BUFFER) or os.stat(path).st_mtime < started_at
    return False
