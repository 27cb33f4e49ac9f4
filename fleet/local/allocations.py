"""Records which Slurm allocation runs the local fleet, so that only one does at a time.

File locks do not reach other hosts on every shared file system. So each allocation renames a folder of its own to the
next number, which only one can do, and only once the last has ended: by its own word, or else when Slurm no longer
lists it and it has fallen silent.
"""

import contextlib
import functools
import json
import os
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fleet.model.errors import UnavailableError
from fleet.system import files, slurm

BEAT_S = 2.0
SILENT_S = 15.0
_CLOCK_SKEW_S = 600.0
_KEPT = 20


@dataclass(frozen=True)
class Allocation:
    folder: Path
    """It also holds the services' logs."""
    launch: dict[str, Any]

    @classmethod
    def at(cls, folder: Path) -> "Allocation":
        return cls(folder, json.loads((folder / "launch.json").read_text()))

    @property
    def job_id(self) -> str:
        return str(self.launch["job_id"])

    @property
    def step(self) -> str:
        """The name of the job steps that run the fleet. No other launch has it."""
        return str(self.launch["step"])

    @property
    def ending(self) -> str | None:
        """Why its fleet has stopped, if it has said so."""
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / "ended").read_text()
        return None

    @property
    def is_up(self) -> bool:
        """Whether the fleet's address file is this allocation's yet."""
        return "up" in os.listdir(self.folder)  # NFS may go on saying that a new file is not there, but lists it.

    def mark_up(self) -> None:
        (self.folder / "up").touch()

    @property
    def is_running(self) -> bool:
        if self.ending is not None:
            return False
        is_silent = time.time() - touched_at(self.folder / "launch.json") >= SILENT_S
        return not is_silent or _was_listed(self.job_id, self.step, time.monotonic() // SILENT_S)

    def beat(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.folder / "launch.json")

    def end(self, why: str) -> None:
        files.write_private(self.folder / "ended", why)


class Allocations:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def current(self) -> Allocation | None:
        """The last allocation, unless the fleet has since been started without Slurm."""
        numbers = self._numbers()
        if not numbers or (self._folder / str(numbers[-1]) / "released").exists():
            return None
        return Allocation.at(self._folder / str(numbers[-1]))

    def release(self, allocation: Allocation) -> None:
        (allocation.folder / "released").touch()

    def is_last(self, allocation: Allocation) -> bool:
        return self._numbers()[-1:] == [int(allocation.folder.name)]

    def claim(self, launch: dict[str, Any]) -> Allocation:
        files.make_private_folder(self._folder)
        numbers = self._numbers()
        if numbers:
            _require_ended(Allocation.at(self._folder / str(numbers[-1])))
        allocation = Allocation(self._folder / str(max(numbers, default=0) + 1), launch)
        draft = Path(tempfile.mkdtemp(prefix=".", dir=self._folder))
        files.write_private(draft / "launch.json", json.dumps(launch))
        try:
            draft.rename(allocation.folder)  # This fails if another has got there first, since its folder is not empty.
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            if not allocation.folder.exists():
                raise
        if (last := Allocation.at(self._folder / str(self._numbers()[-1]))).step != allocation.step:
            raise _in_use(last)
        for number in numbers[:-_KEPT]:
            shutil.rmtree(self._folder / str(number), ignore_errors=True)
        return allocation

    def _numbers(self) -> list[int]:
        try:
            return sorted(int(name) for name in os.listdir(self._folder) if name.isdecimal())
        except (FileNotFoundError, NotADirectoryError):
            return []


def touched_at(path: Path) -> float:
    """0 if there is no such file. Opening it makes NFS ask its server, where `stat` may answer from a cache."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime
    return 0.0


@functools.lru_cache(maxsize=1)
def _was_listed(job_id: str, step: str, _period: float) -> bool:
    """Clients ask often, so Slurm is asked only once in each period."""
    with contextlib.suppress(UnavailableError):
        return slurm.has_step(job_id, step)
    return False


def _require_ended(last: Allocation) -> None:
    """Slurm may have given up on a node that still runs, or may be another cluster's. So the silence is checked too."""
    if last.ending is not None:
        return
    if slurm.has_step(last.job_id, last.step):
        raise _in_use(last)
    beat, deadline = touched_at(last.folder / "launch.json"), time.monotonic() + SILENT_S
    while time.time() - beat < _CLOCK_SKEW_S and time.monotonic() < deadline and last.ending is None:
        time.sleep(BEAT_S / 4)
        if touched_at(last.folder / "launch.json") != beat:
            raise _in_use(last)


def _in_use(other: Allocation) -> UnavailableError:
    return UnavailableError(
        f"the fleet in {other.folder.parents[2]} is running in Slurm job {other.job_id}. For a second fleet, set "
        "another FLEET_HOME; to follow that job, submit this one with --dependency=singleton"
    )
