"""Having long feeds bound. That reads users' metrics by the million, so it is left to a process of its own."""

import contextlib
import os
import subprocess
import sys
import threading
from typing import Any, cast

import redis
import structlog

from fleet.model import credentials, layout
from fleet.model.errors import FleetError
from fleet.store import archive, binding
from fleet.store.storage import open_storage
from fleet.system import processes

log = structlog.get_logger()

_EVERY_S = 2.0
_RETRY_S = 30.0
_FAILURES_SHOWN = 500


class Binder(threading.Thread):
    def __init__(self, client: Any, url: str, over: threading.Event) -> None:
        super().__init__(name="binder", daemon=True)
        self._redis, self._url, self._over = client, url, over

    def run(self) -> None:
        wait_s = _EVERY_S
        while not self._over.wait(wait_s):
            with contextlib.suppress(redis.RedisError):
                wait_s = _EVERY_S if self._round() else _RETRY_S

    def _round(self) -> bool:
        if not (due := archive.unbound(self._redis)):
            return True
        code = f"import sys; sys.path.insert(0, {processes.INSTALL_ROOT!r}); from {__name__} import main; main()"
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-c", code, self._url],
                env={name: os.environ[name] for name in os.environ.keys() - credentials.of_services(os.environ)},
                input="\n".join(due).encode(),
                capture_output=True,
            )
        except OSError as error:
            log.warning("could not start the binder", error=str(error))
            return False
        for name in done.stdout.decode().splitlines():
            archive.settle_binding(self._redis, name, due[name])
        if done.stderr or done.returncode:
            why = done.stderr.decode(errors="replace")[-_FAILURES_SHOWN:]
            log.warning("could not bind a feed, so its pages are slower", error=why, code=done.returncode)
        return not done.returncode


def main() -> None:
    """Binds each FEED/JOB on standard input, and prints those that need not be tried again."""
    os.nice(10)
    storage, again = open_storage(sys.argv[1]), False
    for name in sys.stdin.buffer.read().split(b"\n"):
        feed, _, job_id = name.decode().partition("/")
        try:
            binding.bind(storage, job_id, cast(layout.Feed, feed))
        except (FleetError, ValueError, LookupError, TypeError, RecursionError) as error:
            print(f"{feed} of {job_id}: {error!r}", file=sys.stderr)
            if getattr(error, "transient", False):
                again = True
                continue
        os.write(1, name + b"\n")
    sys.exit(again)
