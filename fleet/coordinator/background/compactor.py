"""Merges a feed's small segments in a low-priority process, so that the work cannot slow the decision loop."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from typing import Any

import redis
import structlog

from fleet.coordinator.supervision import Supervisor
from fleet.model import credentials
from fleet.store.feeds import archive, compaction
from fleet.store.objects.storage import open_storage
from fleet.system import processes

log = structlog.get_logger()

_EVERY_S = 2.0
_RETRY_S = 30.0
_DEATHS, _SKIPPED_S = 3, 600.0
_IDLE_S = 30.0
"""Starting the process costs more than most compactions do, so an idle one is kept for this long."""


class Compactor:
    def __init__(self, client: Any, url: str, term_ended: threading.Event, supervisor: Supervisor) -> None:
        self._redis, self._url, self._term_ended, self._supervisor = client, url, term_ended, supervisor
        self._process: subprocess.Popen[bytes] | None = None
        self._used_at = 0.0
        self._not_before: dict[str, float] = {}
        self._deaths: Counter[str] = Counter()

    def run(self) -> None:
        try:
            while not self._term_ended.wait(_EVERY_S):
                with contextlib.suppress(redis.RedisError):
                    self._round()
                if time.monotonic() - self._used_at > _IDLE_S:
                    self._stop_process()
        finally:
            self._stop_process()

    def _round(self) -> None:
        self._not_before = {name: when for name, when in self._not_before.items() if when > time.monotonic()}
        for name, weight in archive.due_for_compaction(self._redis).items():
            if name not in self._not_before and not self._term_ended.is_set():
                self._compact(name, weight)

    def _compact(self, name: str, weight: int) -> None:
        try:
            error, again = self._ask(name)
        except (OSError, ValueError) as trouble:
            self._stop_process()
            self._supervisor.record_death("the process that compacts feeds", trouble)
            self._deaths[name] += 1
            if self._deaths[name] >= _DEATHS:  # The feed itself may be the cause.
                self._not_before[name] = time.monotonic() + _SKIPPED_S
            return
        self._used_at = time.monotonic()
        self._deaths.pop(name, None)
        if error:
            log.warning("could not compact a feed, so its pages are slower", feed=name, error=error[:500])
        if again:
            self._not_before[name] = time.monotonic() + _RETRY_S
        else:
            archive.mark_compacted(self._redis, name, weight)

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

    def _stop_process(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:  # It ends with its input.
                pass


def main() -> None:
    """For each FEED/JOB on standard input, compacts it, and prints any error and whether to try again."""
    os.nice(10)
    storage = open_storage(sys.argv[1])
    with contextlib.suppress(BrokenPipeError, KeyboardInterrupt):
        for line in sys.stdin:
            feed, _, job_id = json.loads(line).partition("/")
            answer = "", False
            try:
                compaction.compact(storage, job_id, feed)
            except Exception as error:
                answer = repr(error), getattr(error, "transient", False)
            os.write(1, json.dumps(answer).encode() + b"\n")
