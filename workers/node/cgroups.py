"""Gives ranks cgroups of their own, below the cgroup v2 that systemd has delegated to the worker.

The kernel lets a cgroup have either processes or children with limits. So the worker and all that it starts live in the
child `worker`, and a rank with a limit is moved from there into a sibling. systemd removes them all when the unit ends,
however it ends. With `--run-as` their files are root's, so a job can neither raise its limit nor leave its cgroup.
"""

import contextlib
import errno
import os
import subprocess
from pathlib import Path

from workers.node import hardware, run_as

_delegated: Path | None = None


def adopt() -> None:
    """Take charge of this process's cgroup, if it was delegated to the worker. Call this before any child exists."""
    global _delegated
    paths = [line.removeprefix("0::/") for line in hardware.read_words(hardware.MEMBERSHIP, "\n") if line[:3] == "0::"]
    if not paths:
        return
    own = hardware.CGROUPS / paths[0]
    is_alone = hardware.read_words(own / "cgroup.procs") == [str(os.getpid())]
    if is_alone and "memory" in hardware.read_words(own / "cgroup.controllers"):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            if _is_delegated(own):
                (own / "worker").mkdir(exist_ok=True)
                (own / "worker/cgroup.procs").write_text(str(os.getpid()))
                _delegated = own


def delegated() -> Path | None:
    return _delegated


def _is_delegated(cgroup: Path) -> bool:
    """Being able to write to a cgroup proves nothing, since root can write to all of them."""
    if cgroup.suffix not in (".service", ".scope"):
        return False
    manager = "--user" if any(part.startswith("user@") for part in cgroup.parts) else "--system"
    command = ["systemctl", manager, "show", "--property=Delegate", "--value", "--", cgroup.name]
    return subprocess.run(command, capture_output=True, timeout=30).stdout.strip() == b"yes"


class RankCgroup:
    """The kernel kills all of its processes together when they need more than the limit."""

    def __init__(self, parent: Path, name: str, limit_bytes: int) -> None:
        self._path = parent / name
        self._limit_bytes = limit_bytes

    def create_with(self, pid: int) -> None:
        """Moving a process can take tens of milliseconds, so this blocks."""
        with run_as.own_files():
            (self._path.parent / "cgroup.subtree_control").write_text("+memory")
            self._path.mkdir()
            (self._path / "memory.max").write_text(str(self._limit_bytes))
            (self._path / "memory.oom.group").write_text("1")
            if (swap := self._path / "memory.swap.max").exists():
                swap.write_text("0")  # The rank would otherwise crawl on in swap, and its whole gang with it.
            (self._path / "cgroup.procs").write_text(str(pid))

    def bytes_when_killed(self) -> int | None:
        """None unless its own limit has killed it. `oom_kill` alone also counts the victims of a full node."""
        if not all(hardware.read_total(self._path / "memory.events", name) for name in ("oom", "oom_kill")):
            return None
        peak = hardware.read_words(self._path / "memory.peak")  # Since Linux 5.19.
        return int(peak[0]) if peak else self._limit_bytes

    def remove(self) -> bool:
        """False while it has processes. The fork server kills those that outlive their rank."""
        try:
            with run_as.own_files():
                self._path.rmdir()
        except OSError as error:
            return error.errno != errno.EBUSY
        return True
