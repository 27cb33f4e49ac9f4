"""Renews this fleet's claim on its storage, and notices when another fleet has taken it over."""

import contextlib
import os
import threading
import time
from dataclasses import replace
from typing import Any

import redis

from fleet.model.errors import FleetError
from fleet.model.events import Tick
from fleet.store import ownership
from fleet.store.documents import Document
from fleet.store.jobs import inbox
from fleet.store.objects.storage import Storage
from fleet.store.ownership import OwnedError
from fleet.store.redis import keys

_EVERY_S = 10.0
_ANSWER_S = 2.5 * _EVERY_S


class OwnerUnknownError(FleetError):
    """The storage's recorded owner has been asked whether it still runs, and may yet answer."""


class OwnershipChecker:
    def __init__(self, client: Any, address: str, identity: str, storage: Storage, every_s: float) -> None:
        self._redis, self._address, self._identity, self._storage = client, address, identity.encode(), storage
        self._every_s = min(every_s, _EVERY_S)
        self._lock, self._wakeup = threading.Lock(), threading.Event()
        self._fleets: tuple[str, ...] = ()
        """The ids under which we have owned the storage. There is a new one each time that Redis comes back empty."""
        self._servers: frozenset[str] = frozenset()
        self._refusal: OwnedError | None = None
        self._query, self._query_expires = os.urandom(8).hex(), 0.0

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
            me = ownership.claimant(self._redis, self._address, self._storage)
            me = replace(me, earlier=self._fleets, earlier_servers=self._servers)
            self._servers |= {me.server}
            current = ownership.owner(self._storage)
            if uncertain := ownership.may_be_copy(me, current):
                assert current
                self._require_no_answer(me, current)
            ownership.claim(self._storage, me, renew=renew, unanswered=uncertain)
            if me.fleet not in self._fleets[-1:]:
                self._fleets += (me.fleet,)
            if uncertain or (current and current["server"] == me.server):
                for query in ownership.queries(self._storage):
                    ownership.delete_query(self._storage, query)

    def _require_no_answer(self, me: ownership.Claimant, current: Document) -> None:
        """Ask whether the owner's Redis still runs. While the query is open, this raises `OwnerUnknownError`."""
        if not self._query_expires:
            may_answer = ownership.ask(self._storage, self._query)
            self._query_expires = time.monotonic() + (_ANSWER_S if may_answer else 0)
        if self._query not in ownership.queries(self._storage):
            if ownership.may_be_copy(me, ownership.owner(self._storage)):  # It may have just recorded our Redis.
                raise ownership.owned_error(self._storage, current)
        elif time.monotonic() < self._query_expires:
            raise OwnerUnknownError(
                f"this Redis has restarted, or is a copy; waiting up to {_ANSWER_S:g} s for {current['host']} to say "
                "whether it still owns the storage"
            )
