"""Having long feeds bound. That reads users' metrics by the million, so it is left to a process of its own."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from typing import Any

import redis
import structlog

from fleet.model import credentials
from fleet.model.errors import FleetError
from fleet.store import archive, binding
from fleet.store.storage import open_storage
from fleet.system import processes

log = structlog.get_logger()

_EVERY_S = 2.0
_RETRY_S = 30.0
_KEPT_S = 30.0
"""To start the process costs more than most bindings do, so it waits this long for another."""


class Binder(threading.Thread):
    def __init__(self, client: Any, url: str, over: threading.Event) -> None:
        super().__init__(name="binder", daemon=True)
        self._redis, self._url, self._over = client, url, over
        self._process: subprocess.Popen[bytes] | None = None
        self._used_at = 0.0

    def run(self) -> None:
        wait_s = _EVERY_S
        while not self._over.wait(wait_s):
            with contextlib.suppress(redis.RedisError):
                settled = [self._settle(*due) for due in archive.unbound(self._redis).items()]
                wait_s = _EVERY_S if all(settled) else _RETRY_S
            if time.monotonic() - self._used_at > _KEPT_S:
                self._dismiss()
        self._dismiss()

    def _settle(self, name: str, weight: int) -> bool:
        if self._over.is_set():
            return False
        try:
            error, again = self._ask(name)
        except (OSError, ValueError) as trouble:
            error, again = f"its process has failed ({trouble})", True
            self._dismiss()
        self._used_at = time.monotonic()
        if error:
            log.warning("could not bind a feed, so its pages are slower", feed=name, error=error[:500])
        if not again:
            archive.settle_binding(self._redis, name, weight)
        return not again

    def _ask(self, name: str) -> Any:
        code = f"import sys; sys.path.insert(0, {processes.INSTALL_ROOT!r}); from {__name__} import main; main()"
        process = self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-c", code, self._url],
            env={key: os.environ[key] for key in os.environ.keys() - credentials.of_services(os.environ)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        assert process.stdin
        assert process.stdout
        process.stdin.write(json.dumps(name).encode() + b"\n")
        return json.loads(process.stdout.readline())

    def _dismiss(self) -> None:
        process, self._process = self._process, None
        if process:
            with process:  # It ends with its input.
                pass


def main() -> None:
    """For each FEED/JOB on standard input, binds it, and prints any error and whether to try again."""
    os.nice(10)
    storage = open_storage(sys.argv[1])
    with contextlib.suppress(BrokenPipeError, KeyboardInterrupt):
        for line in sys.stdin:
            feed, _, job_id = json.loads(line).partition("/")
            answer = "", False
            try:
                binding.bind(storage, job_id, feed)
            except (FleetError, ValueError, LookupError, TypeError, RecursionError) as error:
                answer = repr(error), getattr(error, "transient", False)
            os.write(1, json.dumps(answer).encode() + b"\n")
