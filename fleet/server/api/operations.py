"""The routes of operators' commands, which run in the server, with its logins."""

import contextlib
import io
from collections.abc import Iterator

from fastapi import FastAPI

from fleet.admin import recovering
from fleet.admin.doctor import bundle
from fleet.admin.doctor.findings import Finding, check_timeout
from fleet.admin.doctor.runner import CheckRunner
from fleet.admin.gc import requests
from fleet.client.direct import guard
from fleet.client.direct.backend import DirectBackend
from fleet.client.permissions import needs
from fleet.server.api import calls
from fleet.store.documents import Document

ROUTES = ("cleanup", "doctor", "support_bundle", "recover")


class _Operations:
    def __init__(self, backend: DirectBackend, guarded: guard.Guard) -> None:
        self._backend, self._guarded = backend, guarded

    @needs("user")
    def cleanup(self, request: requests.Cleanup) -> list[Document]:
        """What `fleet rm` and `fleet gc` do. A user's concerns only that user's jobs."""
        action, subject = f"run `fleet {'rm' if request.what == 'jobs' else 'gc'}`", " ".join(request.ids)
        with contextlib.nullcontext() if request.dry_run else self._guarded.recording(action, subject):
            guard.caller().require("user", action)
            return requests.carry_out(self._backend, request)

    @needs("admin")
    def doctor(self, timeout_s: float, gpus: bool) -> list[Finding]:
        """What `fleet doctor` finds."""
        with self._as_admin("doctor"):
            check_timeout(timeout_s)
            return list(CheckRunner(self._backend, timeout_s, gpus=gpus).run())

    @needs("admin")
    def support_bundle(self, job_ids: list[str], timeout_s: float) -> tuple[bytes, dict[str, str]]:
        """The archive that `fleet support-bundle` writes, and why each part that it lacks was left out."""
        with self._as_admin("support-bundle"):
            missing = bundle.make(self._backend, job_ids, timeout_s, archive := io.BytesIO())
            return archive.getvalue(), missing

    @needs("admin")
    def recover(self, dry_run: bool, take_over: bool) -> list[recovering.Outcome]:
        """What `fleet recover` does and says."""
        with self._as_admin("recover"):
            return list(recovering.recover(self._backend, dry_run=dry_run, take_over=take_over))

    @contextlib.contextmanager
    def _as_admin(self, command: str) -> Iterator[None]:
        with self._guarded.recording(action := f"run `fleet {command}`", ""):
            guard.caller().require("admin", action)
            yield


def add(app: FastAPI, backend: DirectBackend, guarded: guard.Guard) -> None:
    operations = _Operations(backend, guarded)
    for name in ROUTES:
        calls.add(app, name, getattr(_Operations, name), getattr(operations, name))
