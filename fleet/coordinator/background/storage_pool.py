"""Threads for many small requests to storage, shared out so that a dead storage holds up only the jobs that use it."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar, TypeVarTuple

from fleet.store.objects.transfers import settle

T = TypeVar("T")
Args = TypeVarTuple("Args")

FLEET = ""
"""The key of the fleet's own storage, which gets its threads however many the others have taken."""


def key_of(home: str, fleet_storage: str) -> str:
    """Jobs that name the same `storage_path` share its fate."""
    return FLEET if home == fleet_storage else home.rpartition("/")[0] or home


def wait_while_moving(futures: Iterable["Future[Any]"], silence_s: float) -> None:
    """Wait until all are done, or until none has finished for `silence_s`."""
    waiting = set(futures)
    while waiting:
        done, waiting = wait(waiting, silence_s, FIRST_COMPLETED)
        if not done:
            return


class StoragePool:
    """Starts each key's tasks in order, at most `width` at a time. Its threads last only while they have work."""

    def __init__(self, name: str, width: int, max_threads: float = 512) -> None:
        self._name, self._width, self._max_threads = name, width, max_threads
        self._lock = threading.Lock()
        self._queues: dict[Hashable, deque[tuple[Future[Any], Callable[[], Any]]]] = {}
        self._threads: Counter[Hashable] = Counter()

    def submit(self, key: Hashable, task: Callable[[*Args], T], *arguments: *Args) -> "Future[T]":
        future: Future[T] = Future()
        with self._lock:
            if self._threads[key] < self._width and (key == FLEET or self._threads.total() < self._max_threads):
                threading.Thread(target=self._work, args=[key], name=self._name, daemon=True).start()
                self._threads[key] += 1
            self._queues.setdefault(key, deque()).append((future, lambda: task(*arguments)))
        return future

    def is_busy(self, key: Hashable) -> bool:
        with self._lock:
            return key in self._threads or key in self._queues

    def _work(self, key: Hashable) -> None:
        while True:
            with self._lock:
                if key not in self._queues:
                    self._threads -= Counter([key])
                    key = next((other for other in self._queues if other not in self._threads), None)
                    if key is None:
                        return
                    self._threads[key] += 1
                future, task = self._queues[key].popleft()
                if not self._queues[key]:
                    del self._queues[key]
            settle(future, task)
