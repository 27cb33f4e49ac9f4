"""Builds the support bundle: an archive of a fleet's state, with secrets removed, for someone without access."""

import dataclasses
import functools
import importlib.metadata
import io
import json
import os
import platform
import re
import tarfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

from fleet.admin.doctor import nodes
from fleet.admin.doctor.findings import check_timeout, run_with_timeout
from fleet.admin.doctor.runner import CheckRunner
from fleet.admin.doctor.scrubbing import Scrubber
from fleet.client import views
from fleet.client.direct import log_pages, queue
from fleet.client.direct.backend import DirectBackend
from fleet.model import layout, limits
from fleet.model.errors import SpecError, StorageError, UnavailableError
from fleet.model.records import JobRecord
from fleet.store.jobs.history import History
from fleet.store.objects.storage import Storage
from fleet.store.redis import presence
from fleet.system import terminal

JOBS = 20
_FILE_BYTES = 1 * limits.MIB
_ROWS = 200
_LOG_LINES = 2000
_SERVICE_LOGS = 16
_PACKAGES = ("celery", "kombu", "redis", "boto3", "pydantic", "cloudpickle", "numpy", "pyarrow", "nvidia-ml-py")

NOTICE = (
    "Known credentials, URLs' passwords, jobs' env values and whatever looks like a token have been removed. A secret "
    "that this machine does not hold and that looks like ordinary text or a hash cannot be recognised; hosts' names, "
    "paths, commands and whatever jobs printed are left in. Read it before you share it."
)


def make(connection: DirectBackend, job_ids: list[str], timeout_s: float, target: BinaryIO) -> dict[str, str]:
    """Write the archive. Returns, for each part that could not be gathered, the reason."""
    check_timeout(timeout_s)
    if len(job_ids := list(dict.fromkeys(job_ids))) > JOBS:
        raise SpecError(f"a bundle holds at most {JOBS} jobs (got {len(job_ids)})")
    bundle = Bundle(connection, timeout_s)
    bundle.gather(job_ids)
    bundle.write(target)
    return bundle.missing


class Bundle:
    def __init__(self, connection: DirectBackend, timeout_s: float) -> None:
        self._connection, self._timeout_s = connection, timeout_s
        self._checks = CheckRunner(connection, timeout_s, read_only=True)
        self._scrubber = Scrubber()
        self._parts: dict[str, Any] = {}
        self.missing: dict[str, str] = {}

    def gather(self, job_ids: list[str]) -> None:
        connection, checks = self._connection, self._checks
        self._scrubber.add_environment(os.environ)
        self._parts["versions.json"] = _versions()  # It asks no server, so no timeout applies.
        self._add("settings.json", lambda: _settings(connection))
        self._parts["doctor.json"] = list(map(dataclasses.asdict, checks.run()))
        history = History(checks.redis, self._storage)
        self._add("redis-info.json", lambda: self._redis().info())
        self._add("coordinators.json", lambda: presence.coordinators(self._redis()))
        self._add("nodes.json", self._nodes)
        self._add("queue.json", lambda: queue.waiting(self._redis())[:_ROWS])
        self._add(
            "jobs.json", lambda: [views.summary(self._note_secrets(record)) for record in history.newest(_ROWS)[0]]
        )
        for given in job_ids:
            self._add_job(history, given)
        if local := connection.local:
            self._scrubber.add_environment({"url": local.info.redis_url} if local.info else {})
            for path in sorted(path for path in local.folder.glob("*.log") if ".old." not in path.name)[:_SERVICE_LOGS]:
                self._add(f"services/{path.name}", functools.partial(_tail, path))
        self.missing = self._scrubber.value(self.missing)

    def write(self, file: BinaryIO) -> None:
        about = {"version": 1, "made_at": time.time(), "notice": NOTICE, "missing": self.missing}
        with tarfile.open(fileobj=file, mode="w:gz") as archive:
            for name, data in (("about.json", json.dumps(about, indent=2).encode()), *self._files()):
                entry = tarfile.TarInfo(f"fleet-support/{name}")
                entry.size, entry.mtime, entry.mode = len(data), int(time.time()), 0o600
                archive.addfile(entry, io.BytesIO(data))

    def _files(self) -> Iterator[tuple[str, bytes]]:
        """Parts are scrubbed last, when every secret is known. They are truncated after that, so no secret is split."""
        for name, part in self._parts.items():
            clean = self._scrubber.value(part)
            data = (clean if isinstance(clean, str) else terminal.strict_json(clean)).encode(errors="backslashreplace")
            if len(data) > _FILE_BYTES:
                data = b"[cut]\n" + data[-_FILE_BYTES:] if isinstance(clean, str) else data[:_FILE_BYTES] + b"\n[cut]"
            yield name, data

    def _add(self, name: str, read: Callable[[], Any]) -> None:
        try:
            self._parts[name] = run_with_timeout(self._timeout_s, read)
        except Exception as error:
            self.missing[name] = str(error) or type(error).__name__

    def _add_job(self, history: History, given: str) -> None:
        folder = f"jobs/{layout.segment(self._scrubber.text(given))}"
        self._add(
            f"{folder}/status.json", lambda: views.status(self._note_secrets(history.record(history.find(given))))
        )
        if status := self._parts.get(f"{folder}/status.json"):
            self._add(f"{folder}/log.txt", lambda: _log(history, status["id"]))
            self._add(
                f"{folder}/story.json",
                lambda: queue.why(self._checks.redis, history, cast(JobRecord, history.record(status["id"]))),
            )

    def _note_secrets(self, record: dict[str, Any]) -> JobRecord:
        self._scrubber.add_spec(spec := record["spec"] or {})
        for name in os.environ.keys() & set(spec.get("secrets", ())):
            self._scrubber.add_secret(os.environ[name])
        return cast(JobRecord, record)

    def _nodes(self) -> list[dict[str, Any]]:
        self._redis()  # A fleet that cannot be asked must not seem to have no nodes.
        return list(map(views.node, self._connection.nodes()))

    def _redis(self) -> Any:
        if self._checks.redis is None:
            raise UnavailableError("Redis cannot be used; doctor.json says why")
        return self._checks.redis

    def _storage(self) -> Storage:
        if self._checks.storage is None:
            raise StorageError("storage cannot be used; doctor.json says why")
        return self._checks.storage


def _versions() -> dict[str, Any]:
    installed = {(each.name or "").lower().replace("_", "-"): each for each in importlib.metadata.distributions()}
    packages = {name: installed[name].version for name in _PACKAGES if name in installed}
    return {**nodes.own_versions(), "platform": platform.platform(), **packages}


def _settings(connection: DirectBackend) -> dict[str, Any]:
    settings = {
        name: str(value) if isinstance(value, Path) else value for name, value in vars(connection.settings).items()
    }
    given = {name: value for name, value in os.environ.items() if re.match("FLEET_|AWS_|NCCL_|GLOO_|CUDA_", name)}
    return {"settings": settings, "variables": dict(sorted(given.items()))}


def _log(history: History, job_id: str) -> str:
    rows = log_pages.page(history, job_id, lines=_LOG_LINES)["rows"]
    return _last("".join(f"{terminal.tag(row)} {terminal.plain(line)}\n" for row in rows for line in row["lines"]))


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 2 * _FILE_BYTES))
        return _last(file.read(2 * _FILE_BYTES).decode(errors="replace"))


def _last(lines: str) -> str:
    """The end of a text, from the start of a line, since half a secret would not be recognised."""
    return lines if len(lines) <= _FILE_BYTES // 4 else "[cut]\n" + lines[-_FILE_BYTES // 4 :].partition("\n")[2]
