"""Background work in separate queues, so that one that is stuck delays no other."""

import threading
from collections import deque
from collections.abc import Callable, Hashable

import structlog

log = structlog.get_logger()


class WorkQueues:
    """Each key's tasks run in order, on a thread that lasts for as long as that key has any."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._queues: dict[Hashable, deque[Callable[[], None]]] = {}

    def submit(self, key: Hashable, task: Callable[[], None]) -> None:
        with self._lock:
            if key not in self._queues:
                threading.Thread(target=self._work, args=[key], name=self._name, daemon=True).start()
            self._queues.setdefault(key, deque()).append(task)

    def _work(self, key: Hashable) -> None:
        while task := self._next(key):
            try:
                task()
            except Exception:
                log.exception("a background task failed", key=key)

    def _next(self, key: Hashable) -> Callable[[], None] | None:
        with self._lock:
            if self._queues[key]:
                return self._queues[key].popleft()
            del self._queues[key]
            return None
