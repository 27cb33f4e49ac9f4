"""Making sure that a storage is this fleet's, before `fleet recover` takes up its jobs."""

import time
from dataclasses import replace
from typing import Any

from fleet.client.direct.backend import DirectBackend
from fleet.store import ownership
from fleet.store.objects.storage import Storage
from fleet.store.redis import presence

_COORDINATOR_S = 10.0


def secure(connection: DirectBackend, redis: Any, storage: Storage, *, take_over: bool, dry_run: bool) -> None:
    """Claim the storage. Raises `OwnedError` if another fleet may be running its jobs, unless `take_over` is set."""
    me = ownership.claimant(redis, connection.address, storage)
    if connection.local:
        me = replace(me, home=str(connection.settings.home))
    if not take_over:
        _require(redis, storage, me)
    if not dry_run:
        ownership.claim(storage, me, take_over=take_over)


def _require(redis: Any, storage: Storage, me: ownership.Claimant) -> None:
    """A coordinator that has seen its Redis come back empty claims the storage again, but may need a moment."""
    began = time.monotonic()
    while True:
        try:
            return ownership.require(storage, me)
        except ownership.OwnedError:
            owner, waited_s = ownership.owner(storage), time.monotonic() - began
            expected = (
                owner and owner["fleet"] != me.fleet and (owner["redis"] == me.redis or presence.coordinators(redis))
            )
            if not expected or waited_s > _COORDINATOR_S:
                raise
        time.sleep(0.25)
