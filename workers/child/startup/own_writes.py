"""Records which source and config files a local job writes, so that they can be told from its user's edits.

A Python process reports its own writes, through an audit hook. Other programs, such as a shell or protoc, cannot be
watched, so whatever changes while the job is running one of them in the foreground counts as the job's work.
"""

from __future__ import annotations

import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .submitted_source import Snapshot

LOG = "log"
"""The job's own log, in its folder of writes. Beside it are links to the logs of the jobs that it comes after."""

_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".gin", ".ini", ".cfg", ".jsonnet")
"""A later job may have such a file in its snapshot although this one does not."""
_WRITTEN_ARGUMENTS = {
    "os.rename": (0, 1),
    "os.link": (1,),
    "os.symlink": (1,),
    "os.truncate": (0,),
    "os.remove": (0,),
    "shutil.rmtree": (0,),
}
_CLOCK_LAG_NS = 10**7
"""The kernel stamps files with a clock that is up to one tick behind."""
_LONGEST_UNATTENDED_NS = 60 * 10**9
"""A program that ran for longer before the job waited for it is a background service, such as a tracker's."""


class Writes:
    """The log holds paths, and the periods in which unwatched programs ran. Each entry ends with a null byte."""

    def __init__(self, snapshot_file: str, job_id: str = "", rank: str = "") -> None:
        self._folder = snapshot_file + ".writes"  # As in `layout.source_writes`.
        self._recorded: set[str] = set()
        self.belong_to(job_id, rank)

    def belong_to(self, job_id: str, rank: str) -> None:
        self._marker = f"{self._folder}/unwatched-{job_id}-{rank}"

    def includes(self, path: str) -> bool:
        """Whether this job, or one that it comes after, has written, moved or deleted the file."""
        places = (f"{path}/", f"{os.path.realpath(path)}/")
        changed_ns = _changed_ns(path)
        for entry in self._entries():
            if entry.startswith("/"):
                if any(place.startswith(f"{entry}/") for place in places):
                    return True
            elif int(entry.split()[0]) <= changed_ns <= int(entry.split()[1]):
                return True
        return False

    def record(self, given: Any, snapshot: Snapshot) -> None:
        if isinstance(given, int):
            return
        folder, name = os.path.split(os.path.abspath(os.fsdecode(given)))
        if name in snapshot.names or name.endswith(_SUFFIXES):
            path = os.path.join(os.path.realpath(folder), name)
            if path not in self._recorded:
                self._recorded.add(path)
                self._append(path, os.path.realpath(path))

    def begin_unwatched(self, since_ns: int) -> None:
        """The rank is now running a program that does not report its writes."""
        try:  # noqa: SIM105 - contextlib is slow to import.
            os.symlink(str(since_ns - _CLOCK_LAG_NS), self._marker)
        except OSError:  # The period has begun already, or the job has ended.
            pass

    def is_unwatched(self) -> bool:
        return os.path.islink(self._marker)

    def end_unwatched(self, snapshot: Snapshot) -> list[str] | None:
        """Returns the files that changed meanwhile, or None if the rank was running no such program."""
        try:
            since_ns = int(os.readlink(self._marker))
        except OSError:
            return None
        period = f"{since_ns} {time.time_ns()}"
        changed = [path for path in snapshot.index if _changed_ns(path) >= since_ns and snapshot.has_changed(path)]
        self._append(period, *changed)
        try:  # noqa: SIM105
            os.unlink(self._marker)
        except OSError:  # Another process of the job has done the same.
            pass
        return changed

    def _append(self, *entries: str) -> None:
        try:
            descriptor = os.open(f"{self._folder}/{LOG}", os.O_WRONLY | os.O_APPEND)
        except OSError:  # The job has ended, or this process runs as another user.
            return
        try:
            os.write(descriptor, b"".join(os.fsencode(entry) + b"\0" for entry in entries))
        finally:
            os.close(descriptor)

    def _entries(self) -> list[str]:
        entries = []
        try:
            for name in os.listdir(self._folder):
                if name.startswith(LOG):
                    with open(os.fsencode(f"{self._folder}/{name}"), "rb") as log:
                        entries += os.fsdecode(log.read()).split("\0")[:-1]
        except FileNotFoundError:
            pass
        return entries


def watch(snapshot: Snapshot) -> Writes:
    """Record this process's writes, and those of the programs that it runs, from now on."""
    writes = Writes(snapshot.file, os.environ.get("FLEET_JOB_ID", ""), os.environ.get("RANK", ""))
    programs = _Programs(writes, snapshot)
    if programs.end():  # A shell has started this process, and goes on after it.
        atexit.register(_hand_back, writes)
    events = {"open", "os.exec", "subprocess.Popen", *_WRITTEN_ARGUMENTS}

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in events:
            return
        try:
            if event == "open":
                # tempfile gives `open` the name of the folder.
                if arguments[2] & (os.O_WRONLY | os.O_RDWR) and not os.path.isdir(arguments[0]):
                    writes.record(arguments[0], snapshot)
            elif event == "os.exec":
                writes.begin_unwatched(time.time_ns())
            elif event == "subprocess.Popen":
                programs.launch(sys._getframe(1).f_locals.get("self"), arguments[0], arguments[3])
            elif event != "os.remove" or arguments[1] == -1:  # rmtree removes by a folder's descriptor.
                for position in _WRITTEN_ARGUMENTS[event]:
                    writes.record(arguments[position], snapshot)
        except (OSError, TypeError, ValueError):  # The call itself will say what is wrong with its path or the disk.
            pass

    sys.addaudithook(audit)
    os.system = programs.wrap_system(os.system)
    return writes


def _hand_back(writes: Writes) -> None:
    """Begin the shell's period now, and wait for the files' clock to reach it, since the shell may write at once."""
    writes.begin_unwatched(time.time_ns() + _CLOCK_LAG_NS)
    time.sleep(_CLOCK_LAG_NS / 1e9)


class _Programs:
    """Python audits the start of a child process and not its end, so the calls that wait for one are wrapped."""

    def __init__(self, writes: Writes, snapshot: Snapshot) -> None:
        self._writes, self._snapshot = writes, snapshot
        self._wrapped = False

    def end(self) -> bool:
        changed = self._writes.end_unwatched(self._snapshot)
        for path in changed or ():
            print(f"fleet: {path} changed while this job ran another program, so it is read as it is", file=sys.stderr)
        return changed is not None

    def launch(self, process: Any, executable: Any, variables: Any) -> None:
        search_path = (os.environ if variables is None else variables).get("PYTHONPATH", "")
        is_python = os.path.basename(os.fsdecode(executable)).startswith("python")
        if process is None or (is_python and os.path.dirname(__file__) in os.fsdecode(search_path)):
            return
        process._fleet_launched_ns = time.time_ns()
        if not self._wrapped:
            self._wrapped, popen = True, sys.modules["subprocess"].Popen
            popen.wait, popen.communicate = self._wrap_wait(popen.wait), self._wrap_wait(popen.communicate)
            popen.poll = self._wrap_poll(popen.poll)

    def wrap_system(self, original: Callable[[Any], int]) -> Any:
        def system(command: Any) -> int:
            self._writes.begin_unwatched(time.time_ns())
            try:
                return original(command)
            finally:
                self.end()

        system.__module__, system.__qualname__ = "os", "system"  # So that it is pickled by name.
        return system

    def _begin(self, process: Any) -> bool:
        launched_ns = vars(process).pop("_fleet_launched_ns", None)
        if launched_ns:
            self._writes.begin_unwatched(max(launched_ns, time.time_ns() - _LONGEST_UNATTENDED_NS))
        return bool(launched_ns)

    def _wrap_wait(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def wait(process: Any, *arguments: Any, **options: Any) -> Any:
            if not self._begin(process):
                return original(process, *arguments, **options)
            try:
                return original(process, *arguments, **options)
            finally:
                self.end()
                if process.returncode is None:  # The wait has timed out.
                    process._fleet_launched_ns = time.time_ns()

        return wait

    def _wrap_poll(self, original: Callable[[Any], int | None]) -> Callable[[Any], int | None]:
        def poll(process: Any) -> int | None:
            code = original(process)
            if code is not None and self._begin(process):
                self.end()
            return code

        return poll


def _changed_ns(path: str) -> int:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return 0
