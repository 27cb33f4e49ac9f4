"""Starting, signalling and inspecting processes. The `prctl` calls exist only on Linux, and do nothing elsewhere."""

import contextlib
import ctypes
import functools
import os
import resource
import signal
import stat
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_FILE_LIMITS = (1 << 20, 10_240)
"""Some programs walk through every possible descriptor, so we ask for no more. macOS may allow only the second."""

INSTALL_ROOT = str(Path(__file__).parents[2])
"""The folder that holds the `fleet` and `workers` packages."""


def signal_on_parent_death(signal_number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal_number)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that none can slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def keep_private() -> None:
    """Let only root read this process's variables, memory and descriptors. Programs that it executes are unaffected."""
    _prctl(_PR_SET_DUMPABLE, 0)


def raise_file_limit() -> None:
    """Raise the soft limit on open files, often 1,024, towards the hard one. Children inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in _FILE_LIMITS:
        wanted = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
        if soft == resource.RLIM_INFINITY or soft >= wanted:
            return
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return


def volunteer_for_oom_kill() -> None:
    """When memory runs out, have Linux kill this process or one of its descendants before any service."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
        file.write(b"1000")


def children(parent: int | None = None) -> list[int]:
    """The pids of a process's children, by default this one's: at least its main thread's, and adopted orphans."""
    try:
        listed = Path(f"/proc/{parent or 'self'}/task/{parent or os.getpid()}/children").read_text()
        return [int(pid) for pid in listed.split()]
    except OSError:
        import psutil

        with contextlib.suppress(psutil.NoSuchProcess):
            return [child.pid for child in psutil.Process(parent).children()]
        return []


def files_open_for_writing(pid: int) -> set[str]:
    """The files' real paths, on Linux. Unlike psutil, it never touches them, so a dead mount cannot block it."""
    paths = set()
    with contextlib.suppress(OSError):
        for link in (f"/proc/{pid}/fd/{number}" for number in os.listdir(f"/proc/{pid}/fd")):
            with contextlib.suppress(OSError):
                if os.lstat(link).st_mode & stat.S_IWUSR:
                    paths.add(os.readlink(link))
    return paths


def send_signal(pid: int, signal_number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal_number)


def kill_group(pid: int) -> None:
    """Kill a process and the group that it leads, if it has made one yet."""
    send_signal(-pid, signal.SIGKILL)
    send_signal(pid, signal.SIGKILL)


def kill_descendants(leaders: set[int]) -> None:
    """Kill these children's groups, and every other child, until this process has none. It must adopt orphans."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for pid in {*leaders, *children()}:
                kill_group(pid)
            leaders.discard(os.wait()[0])


def python_module(module: str, *arguments: str) -> list[str]:
    """The command that runs one of our modules, whatever the current folder holds."""
    return [sys.executable, "-P", "-m", module, *arguments]


@functools.cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        libc().prctl(option, *(ctypes.c_ulong(number) for number in (value, 0, 0, 0)))
