"""A substitute for the worker, used by a `Session` that runs in the caller's own process."""

import contextlib
import json
import shutil
import socket
import threading
from collections import deque
from dataclasses import dataclass
from typing import Any, Literal

from fleet.client.checkpoint import Checkpoint
from fleet.system import files
from fleet.system.shared_counters import SharedCounters


@dataclass(frozen=True)
class Report:
    """One call of `report` or `log`. A checkpoint's files last until the session is shut down."""

    metrics: dict[str, Any]
    checkpoint: Checkpoint | None = None
    kind: Literal["report", "log"] = "report"


class InProcessWorker:
    """Speaks the worker's protocol, so that a function under test runs the same code as on a rank."""

    def __init__(self, greeting: dict[str, Any], *, lockstep: bool, max_pending: int) -> None:
        self._folder = files.socket_folder()
        self.address = str(self._folder / "socket")
        self.counters = SharedCounters(self._folder, create=True)
        self._greeting = {**greeting, "folder": str(self._folder), "acknowledged": True}
        self._lockstep, self._max_pending = lockstep, max_pending
        self._pending: deque[Report] = deque()
        self._added = 0
        self._changed = threading.Condition()
        self._blocking = True
        self._interrupted = False
        self._ended = False
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.address)
        self._listener.listen()
        threading.Thread(target=self._accept, name="fleet-session", daemon=True).start()

    def take(self, timeout_s: float | None) -> Report | None:
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self._ended, timeout_s)
            self._changed.notify_all()
            return self._pending.popleft() if self._pending else None

    def release(self, *, interrupt: bool = False, end: bool = False) -> None:
        """Stop blocking the training function. From now on, a full queue drops its oldest unread result."""
        with self._changed:
            self._blocking = False
            self._interrupted |= interrupt
            self._ended |= end
            self._changed.notify_all()

    def close(self) -> None:
        self.release(end=True)
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, peer: socket.socket) -> None:
        with peer, peer.makefile("rb") as lines, contextlib.suppress(OSError):
            for line in lines:
                if not line.endswith(b"\n"):
                    break  # A signal interrupted the message, and the sender has dropped the connection.
                for answer in self._answers(line):
                    peer.sendall(json.dumps(answer).encode() + b"\n")

    def _answers(self, line: bytes) -> list[object]:
        if line[:1] in b"RL":
            return [self._add(Report(json.loads(line[1:]), None, "report" if line[:1] == b"R" else "log"))]
        message = json.loads(line)
        match message["op"]:
            case "hello":
                return [self._greeting]
            case "reserve":
                return [None]
            case "collective":
                return [[message["text"]]]
            case "checkpoint":
                kind: Literal["report", "log"] = "report" if message["report"] else "log"
                return [self._add(Report(json.loads(message["metrics"]), Checkpoint(message["staged"]), kind))]
        return []

    def _add(self, report: Report) -> bool:
        """Queue a report. Returns whether the training function should be interrupted."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._pending) < self._max_pending or not self._blocking)
            if not self._ended:
                if len(self._pending) == self._max_pending:
                    self._pending.popleft()
                self._pending.append(report)
                position = self._added = self._added + 1
                self._changed.notify_all()
                if self._lockstep and report.kind == "report":
                    self._changed.wait_for(lambda: self._added - len(self._pending) >= position or not self._blocking)
            return self._interrupted
