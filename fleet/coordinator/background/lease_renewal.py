"""Extends the leader's lease during long work, and announces that this coordinator is running."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import redis

from fleet.store.redis import presence
from fleet.store.redis.leader_state import LEASE_S, LeaderState

_LONGEST_STEP_S = 60.0
"""A leader that takes longer than this over one step is stuck, and a standby should take over."""


class LeaseRenewer:
    """A renewal cannot let a deposed leader commit, because each commit also checks the count of commits."""

    def __init__(self, client: Any, leader_state: LeaderState, problem: Callable[[], str]) -> None:
        self._redis, self._leader_state, self._problem, self._until = client, leader_state, problem, 0.0

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self._until = time.monotonic() + _LONGEST_STEP_S
        try:
            yield
        finally:
            self._until = 0.0

    def run(self) -> None:
        for turn in itertools.count():
            with contextlib.suppress(redis.RedisError):
                if time.monotonic() < self._until:
                    self._leader_state.extend()
                if turn % 4 == 0:
                    presence.announce(self._redis, self._leader_state.identity, self._problem())
            time.sleep(LEASE_S / 6)
