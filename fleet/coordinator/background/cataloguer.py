"""Keeps the catalog of finished jobs up to date, in a low-priority process that cannot slow the decision loop."""

import contextlib
import os
import subprocess
import sys
import threading
import time

import structlog

from fleet.model import credentials
from fleet.model.errors import StorageError
from fleet.store.jobs import catalog
from fleet.store.objects.storage import Storage, open_storage
from fleet.system import processes

log = structlog.get_logger()

_EVERY_S = 30.0
_AUDIT_EVERY_S = 24 * 3600.0
_AUDIT_RETRY_S = 600.0
_MERGE_AT_MARKS = 64
"""A search reads each marked job that Redis lacks, and a merge rewrites the catalog. This balances the two."""


class Cataloguer:
    def __init__(self, storage: Storage, term_ended: threading.Event) -> None:
        self._storage, self._term_ended = storage, term_ended
        self._next_audit = 0.0

    def run(self) -> None:
        while not self._term_ended.wait(_EVERY_S):
            with contextlib.suppress(StorageError):  # Others report that storage is away.
                self.update_if_due()

    def update_if_due(self) -> None:
        """A term begins with an audit, since the last leader may have run the first release."""
        if time.monotonic() >= self._next_audit:
            done = not self._storage.keys_after("jobs", "", 1) or self._update("audit")
            self._next_audit = time.monotonic() + (_AUDIT_EVERY_S if done else _AUDIT_RETRY_S)
        elif (marks := catalog.Marks(self._storage, _MERGE_AT_MARKS)).has_removals or len(
            marks.keys
        ) == _MERGE_AT_MARKS:
            self._update("merge")

    def _update(self, kind: str) -> bool:
        code = f"import sys; sys.path.insert(0, {processes.INSTALL_ROOT!r}); from {__name__} import main; main()"
        with subprocess.Popen(
            [sys.executable, "-P", "-c", code, self._storage.url, kind],
            env={key: os.environ[key] for key in os.environ.keys() - credentials.of_services(os.environ)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as process:
            while process.poll() is None:
                if self._term_ended.wait(0.2):
                    process.kill()
                    return False
            if process.returncode:
                assert process.stdout
                error = process.stdout.read().decode(errors="replace") or f"exit code {process.returncode}"
                log.warning("could not update the catalog of jobs, so searches are slower", error=error)
        return not process.returncode


def main() -> None:
    """Update the catalog once, and print any error. The process ends with its input, so it never outlives a leader."""

    def end_with_input() -> None:
        os.read(0, 1)
        os._exit(1)

    os.nice(10)
    threading.Thread(target=end_with_input, daemon=True).start()
    try:
        catalog.update(open_storage(sys.argv[1]), audit=sys.argv[2] == "audit")
    except (Exception, KeyboardInterrupt) as error:
        print(repr(error)[:500], end="")
        sys.exit(1)
