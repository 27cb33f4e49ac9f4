"""Background work in separate queues, so that one that is stuck delays no other."""

import threading
from collections import deque
from collections.abc import Callable, Hashable

import structlog

log = structlog.get_logger()


class Lanes:
    """Each lane runs its tasks in order, on a thread that lasts for as long as the lane has any."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._lanes: dict[Hashable, deque[Callable[[], None]]] = {}

    def submit(self, lane: Hashable, task: Callable[[], None]) -> None:
        with self._lock:
            if lane not in self._lanes:
                threading.Thread(target=self._work, args=[lane], name=self._name, daemon=True).start()
            self._lanes.setdefault(lane, deque()).append(task)

    def _work(self, lane: Hashable) -> None:
        while task := self._next(lane):
            try:
                task()
            except Exception:
                log.exception("a background task failed", lane=lane)

    def _next(self, lane: Hashable) -> Callable[[], None] | None:
        with self._lock:
            if self._lanes[lane]:
                return self._lanes[lane].popleft()
            del self._lanes[lane]
            return None
