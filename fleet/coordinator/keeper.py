"""The thread that extends the lease through work that may outlast it, such as taking over a long queue."""

import contextlib
import threading
import time
from collections.abc import Iterator

import redis

from fleet.store.ledger import LEASE_S, Ledger

_PATIENCE_S = 60.0
"""A leader that takes longer than this over one thing is stuck, and a standby should have its turn."""


class Keeper(threading.Thread):
    """It cannot make a deposed leader's commit count: the ledger's count of commits fences that."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(name="keeper", daemon=True)
        self._ledger, self._until = ledger, 0.0

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self._until = time.monotonic() + _PATIENCE_S
        try:
            yield
        finally:
            self._until = 0.0

    def run(self) -> None:
        while True:
            time.sleep(LEASE_S / 6)
            if time.monotonic() < self._until:
                with contextlib.suppress(redis.RedisError):
                    self._ledger.extend()
