"""The thread that extends the lease through work that may outlast it, and says that this coordinator is running."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import redis

from fleet.store.redis import presence
from fleet.store.redis.leader_state import LEASE_S, Ledger

_PATIENCE_S = 60.0
"""A leader that takes longer than this over one thing is stuck, and a standby should have its turn."""


class Keeper:
    """It cannot make a deposed leader's commit count: the ledger's count of commits fences that."""

    def __init__(self, client: Any, ledger: Ledger, problem: Callable[[], str]) -> None:
        self._redis, self._ledger, self._problem, self._until = client, ledger, problem, 0.0

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self._until = time.monotonic() + _PATIENCE_S
        try:
            yield
        finally:
            self._until = 0.0

    def run(self) -> None:
        for turn in itertools.count():
            with contextlib.suppress(redis.RedisError):
                if time.monotonic() < self._until:
                    self._ledger.extend()
                if turn % 4 == 0:
                    presence.announce(self._redis, self._ledger.identity, self._problem())
            time.sleep(LEASE_S / 6)
