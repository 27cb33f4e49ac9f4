"""The thread that checks Redis against storage, once for each Redis process that the fleet has had."""

import threading
from typing import Any

import redis
import structlog

from fleet.model.errors import FleetError
from fleet.model.events import Tick
from fleet.store import inbox, keys, recovery
from fleet.store.manifests import in_parallel
from fleet.store.storage import Storage

log = structlog.get_logger()

_RETRY_S = 10.0


class Restorer(threading.Thread):
    """A Redis that has restarted or failed over may lack its last writes: an accepted job, or a commit."""

    def __init__(self, client: Any, storage: Storage, over: threading.Event) -> None:
        super().__init__(name="restorer", daemon=True)
        self._redis, self._storage, self._over = client, storage, over
        self._server = str(client.info("server")["run_id"])
        self.looked = client.hget(keys.POSITION, "server") == self._server.encode()
        """Until this is true no attempt may start, since it could be given too old a checkpoint."""

    def run(self) -> None:
        whole = self.looked
        while not whole and not self._over.is_set():
            try:
                whole = self._reconcile()
                self.looked = True
                inbox.send(self._redis, Tick(drained=False))
            except redis.RedisError as error:
                log.warning("could not check Redis against storage", error=str(error))
            self._over.wait(0 if whole else _RETRY_S)

    def _reconcile(self) -> bool:
        try:
            whole = all(in_parallel(self._one, recovery.unfinished(self._redis, self._storage)))
        except FleetError as error:
            log.warning("could not check Redis against storage; retrying", error=str(error))
            return False
        if whole:
            self._redis.hset(keys.POSITION, "server", self._server)
        return whole

    def _one(self, mark: str) -> bool:
        try:
            recovery.reconcile(self._redis, self._storage, mark)
        except (FleetError, ValueError) as error:
            log.warning("could not check a job against storage", job=mark.rpartition("/")[2], error=str(error))
            return not getattr(error, "transient", False)
        return True
