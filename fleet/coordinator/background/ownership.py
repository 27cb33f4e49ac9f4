"""Renews this fleet's claim on its storage, and notices when another fleet has taken it over."""

import contextlib
import threading
from dataclasses import replace
from typing import Any

import redis

from fleet.model.errors import FleetError
from fleet.model.events import Tick
from fleet.store import ownership
from fleet.store.jobs import inbox
from fleet.store.objects.storage import Storage
from fleet.store.ownership import OwnedError
from fleet.store.redis import keys

_EVERY_S = 10.0


class OwnershipChecker:
    def __init__(self, client: Any, address: str, identity: str, storage: Storage, every_s: float) -> None:
        self._redis, self._address, self._identity, self._storage = client, address, identity.encode(), storage
        self._every_s = min(every_s, _EVERY_S)
        self._lock, self._wakeup = threading.Lock(), threading.Event()
        self._fleets: tuple[str, ...] = ()
        """The ids under which we have owned the storage. There is a new one each time that Redis comes back empty."""
        self._refusal: OwnedError | None = None

    def confirm(self) -> None:
        """Call this before leading. It asks storage only if Redis is new, so a standby can lead through an outage."""
        self.require()
        if (self._redis.get(keys.IDENTITY) or b"").decode() not in self._fleets[-1:]:
            self._claim(renew=False)

    def require(self) -> None:
        if self._refusal:
            raise self._refusal

    def wake(self) -> None:
        self._wakeup.set()

    def run(self) -> None:
        while self._refusal is None:
            self._wakeup.wait(self._every_s)
            self._wakeup.clear()
            try:
                self._claim(renew=self._redis.get(keys.LEADER) == self._identity)
            except OwnedError as error:
                self._refusal = error
            except (redis.RedisError, FleetError):
                continue  # An outage says nothing about who owns the storage, and others report it.
        with contextlib.suppress(redis.RedisError):
            inbox.send(self._redis, Tick(drained=False))

    def _claim(self, *, renew: bool) -> None:
        with self._lock:
            claimant = ownership.claimant(self._redis, self._address, self._storage)
            ownership.claim(self._storage, replace(claimant, earlier=self._fleets), renew=renew)
            if claimant.fleet not in self._fleets[-1:]:
                self._fleets += (claimant.fleet,)
