"""Starts, finds and stops the local fleet, on behalf of its clients.

Three file locks decide everything, and the kernel frees them whenever a process dies:
`running` is held by the fleet's processes, `clients` is shared by its clients, and `change` is held by
whoever is starting or stopping it. While a Slurm allocation has the fleet, `allocations` takes their place.
"""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fleet.local.allocations import SILENT_S, Allocation, Allocations, touched_at
from fleet.local.kept_sources import KeptSources
from fleet.model import layout
from fleet.model.errors import UnavailableError
from fleet.store.redis import keys
from fleet.system import compat_variables, files, processes, slurm
from fleet.system.settings import Settings

if TYPE_CHECKING:
    from fleet.model.spec import JobSpec

_STOP_S = 90.0
"""How long a supervisor that has been told to stop may give no sign of life."""


@dataclass(frozen=True)
class Shape:
    """The fleet's nodes. With `stretch`, its one node takes a gang of any number of CPU ranks."""

    nodes: int = 1
    cpus: float | None = None
    gpus: int | None = None
    resources: tuple[str, ...] = ()
    stretch: bool = False


@dataclass(frozen=True)
class LocalFleetInfo:
    """How to reach the fleet. The file is private, since the address holds the password."""

    redis_url: str
    storage: str
    pid: int
    started_at: float
    shape: Shape


class LocalFleet:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.folder = settings.home / "local"
        self.info_file = self.folder / "fleet.json"
        self.pin = self.folder / "pinned"
        self.environments = self.folder / "environments"
        self.kept_sources = KeptSources(self.folder / "sources")
        self.failure = self.folder / "failure"
        self.stopping = self.folder / "stopping"
        """The supervisor keeps touching this file while it waits for a service to finish its work."""
        self.alive = self.folder / "alive"
        """The supervisor keeps touching this file too, for hosts that its locks do not reach."""
        self.allocations = Allocations(self.folder / "slurm")
        self.take_over = False
        """Whether a start takes the storage from any other fleet that owns it."""
        self._default_storage = str(settings.home / "storage")
        self._client_lock: int | None = None

    @property
    def info(self) -> LocalFleetInfo | None:
        """How to reach the running fleet, or the last one that ran."""
        try:
            fields = json.loads(self.info_file.read_text())
        except (FileNotFoundError, NotADirectoryError):
            return None
        shape = Shape(**{**fields["shape"], "resources": tuple(fields["shape"]["resources"])})
        return LocalFleetInfo(**{**fields, "shape": shape})

    @property
    def storage(self) -> str:
        info = self.info
        return self.settings.storage or (info.storage if info else self._default_storage)

    @property
    def next_storage(self) -> str:
        """The storage that the fleet would use if it started now."""
        return self.settings.storage or self._default_storage

    @property
    def running(self) -> bool:
        allocation = self.allocations.current()
        return allocation.is_running if allocation else self._is_locked

    @property
    def runs_without_slurm(self) -> bool:
        with contextlib.suppress(OSError):  # Some shared file systems have no locks.
            if self._is_locked:
                return True
        return self.alive.exists() and time.time() - max(map(touched_at, (self.alive, self.stopping))) < SILENT_S

    @property
    def _is_locked(self) -> bool:
        if not self.folder.exists():
            return False
        with files.locked(self.folder / "running", shared=True, wait=False) as free:
            return not free

    def attach(self, start: Shape | None) -> LocalFleetInfo | None:
        """Become a client of the fleet, starting it if `start` says how. None if it is not running."""
        if (allocation := self.allocations.current()) and allocation.is_running:
            if not allocation.is_up:
                raise UnavailableError(f"the fleet is still starting in Slurm job {allocation.job_id}; try again")
            return self.info
        if start is None and not self.running:
            return None
        self.make_folder()
        if self._client_lock is None:
            self._client_lock = files.lock(self.folder / "clients", shared=True)
        try:
            with files.locked(self.folder / "change"):
                info = self.info if self.running else self._start(start) if start else None
        except BaseException:
            self._release_client_lock()
            raise
        if info is None:
            self._release_client_lock()
        return info

    def detach(self, redis: Any) -> None:
        """Stop being a client. The last client stops a fleet that started by itself and has no work left."""
        if self._release_client_lock() and self.running:
            with files.locked(self.folder / "clients", wait=False) as alone:
                if alone and self.is_idle(redis):
                    self.stop()

    def is_idle(self, redis: Any) -> bool:
        """Whether the fleet has no work and is not pinned by `fleet up`. Call it only while holding `clients` alone."""
        from redis import RedisError

        with contextlib.suppress(RedisError):
            return not self.pin.exists() and not redis.scard(keys.ACTIVE)
        return False

    def stop(self) -> bool:
        """Stop the fleet and wait until it has gone. Returns whether it was running."""
        if not self.folder.exists():
            return False
        if allocation := self.allocations.current():
            return self._stop_in(allocation)
        with files.locked(self.folder / "change"):
            info = self.info
            if info is None or not self.running:
                return False
            processes.send_signal(info.pid, signal.SIGTERM)
            deadline, marker = time.monotonic() + _STOP_S, 0
            while self.running:
                with contextlib.suppress(OSError):
                    if marker != (marker := self.stopping.stat().st_mtime_ns):
                        deadline = time.monotonic() + _STOP_S
                if time.monotonic() > deadline:
                    processes.kill_group(info.pid)
                time.sleep(0.01)
        return True

    def _stop_in(self, allocation: Allocation) -> bool:
        """Every node watches Redis for the request, so this works from any host."""
        from redis import RedisError

        from fleet.store.redis.address import Address

        was_running, is_asked = allocation.is_running, False
        while allocation.is_running:
            if not is_asked and allocation.is_up and (info := self.info):
                with contextlib.suppress(RedisError), Address(info.redis_url).connect() as redis:
                    is_asked = redis.set(keys.stop_request(allocation.step), 1, ex=24 * 3600)
            time.sleep(0.2)
        return was_running

    def remember_environment(self, job_id: str, spec: "JobSpec", import_path: list[str], after: list[str]) -> Path:
        """Keep the submitter's variables and source until the job ends. Returns the file of variables."""
        from fleet.local import source_snapshot

        path = self._environment_file(job_id)
        variables = slurm.without_allocation(os.environ) if self.allocations.current() else dict(os.environ)
        files.write_private(path, json.dumps(compat_variables.removed_from(variables)))
        try:
            earlier = [layout.source_writes(str(self._environment_file(each))) for each in after]
            source_snapshot.start_write_log(Path(layout.source_writes(str(path))), map(Path, earlier))
            source_snapshot.write(Path(layout.source_snapshot(str(path))), spec, import_path, self.settings.home)
        except BaseException:
            self.forget_environment(path)
            raise
        return path

    def keep_source(self, job_id: str) -> None:
        """Spare a finished job's source from `forget_environment`."""
        self.kept_sources.keep(job_id, self._snapshot_file(job_id))

    def source_of(self, job_id: str) -> dict[str, bytes] | None:
        return self.kept_sources.read(job_id, self._snapshot_file(job_id))

    def _snapshot_file(self, job_id: str) -> Path:
        return Path(layout.source_snapshot(str(self._environment_file(job_id))))

    def forget_environment(self, path: Path) -> None:
        Path(layout.source_snapshot(str(path))).unlink(missing_ok=True)
        writes = Path(layout.source_writes(str(path)))
        for file in list(writes.glob("*")):
            file.unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            writes.rmdir()
        path.unlink(missing_ok=True)

    def _environment_file(self, job_id: str) -> Path:
        return self.environments / f"{layout.segment(job_id)}.json"

    def why_stopped(self) -> str:
        if allocation := self.allocations.current():
            why = allocation.ending or "its allocation was cut short"
            return (
                f"the fleet in Slurm job {allocation.job_id} has stopped: {why}. Unfinished jobs go on when "
                "`fleet up --slurm` next runs"
            )
        with contextlib.suppress(OSError):
            return f"the local fleet has stopped: {self.failure.read_text()}"
        return "the local fleet has been stopped; unfinished jobs go on when it next starts"

    def make_folder(self) -> None:
        """A FLEET_HOME that exists may hold other people's files, so only Fleet's own folders in it are closed."""
        try:
            self.settings.home.mkdir(parents=True, exist_ok=True, mode=0o700)
            files.make_private_folder(self.folder)
            if self.next_storage == self._default_storage or os.path.isdir(self._default_storage):
                files.make_private_folder(Path(self._default_storage))
        except OSError as error:
            raise UnavailableError(f"cannot create {self.folder}: {error.strerror}; set FLEET_HOME") from None

    def _release_client_lock(self) -> bool:
        descriptor, self._client_lock = self._client_lock, None
        if descriptor is not None:
            os.close(descriptor)
        return descriptor is not None

    def _take_from_slurm(self, has_unfinished_jobs: Callable[[], bool]) -> None:
        """Each side leaves its mark and then looks for the other's, so they never both start."""
        self.alive.touch()
        if allocation := self.allocations.current():
            if allocation.is_running or has_unfinished_jobs():  # They must not resume on a login node.
                self.alive.unlink(missing_ok=True)
                raise UnavailableError(f"{self.why_stopped()}. For a fleet on this machine, set another FLEET_HOME")
            self.allocations.release(allocation)

    def _start(self, shape: Shape) -> LocalFleetInfo:
        from fleet.local import redis_server
        from fleet.store.objects.storage import check, open_storage

        server = redis_server.find()
        storage = self.next_storage
        check(open_storage(storage))
        self._take_from_slurm(lambda: bool(open_storage(storage).keys(layout.UNFINISHED)))
        for leftover in (self.pin, self.failure):
            leftover.unlink(missing_ok=True)
        running = files.lock(self.folder / "running")
        assert running is not None
        launch = {
            "shape": asdict(shape),
            "server": server,
            "storage": storage,
            "lock": running,
            "take_over": self.take_over,
        }
        environment = {**compat_variables.removed_from(os.environ), "FLEET_HOME": str(self.settings.home)}
        with (self.folder / "supervisor.log").open("w") as log:
            starter = subprocess.Popen(
                processes.python_module("fleet.local.supervisor", json.dumps(launch)),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                pass_fds=[running],
                start_new_session=True,
            )
        os.close(running)
        ready, info = starter.communicate()[0], self.info
        if not ready or info is None:
            cause = self.failure.read_text() if self.failure.exists() else f"see {self.folder / 'supervisor.log'}"
            raise UnavailableError(f"the local fleet could not start: {cause}")
        return info
