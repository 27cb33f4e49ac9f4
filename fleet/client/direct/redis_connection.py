"""The connection to a fleet's Redis and storage: the fleet at FLEET_REDIS_URL, or else the local one."""

import contextlib
import getpass
import os
import threading
from collections.abc import Iterator
from typing import Any

from fleet.local.local_fleet import LocalFleet, Shape
from fleet.model.errors import UnavailableError
from fleet.store import users
from fleet.store.objects.storage import Storage, open_storage, resolve_url
from fleet.store.redis import keys
from fleet.system.settings import Settings


class RedisConnection:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.shape = Shape(stretch=True)
        """Of the local fleet, if this connection starts it."""
        self.local = None if settings.redis_url else LocalFleet(settings)
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._redis: Any = None
        self._address: Any = None
        self._published: str | None = None

    def attach(self, address: Any, client: Any, storage_url: str) -> None:
        """Use a client that the caller has made, of a fleet whose storage the caller knows."""
        self._address, self._redis, self._published = address, client, storage_url

    def redis(self, *, start: bool = True) -> Any:
        """The Redis client. It is None if the local fleet is stopped and `start` is false."""
        with self._lock:
            info = self.local and self.local.info
            if (
                self.local
                and self._redis is not None
                and not (self.local.running and info and info.redis_url == self._address.url)
            ):
                self.close()
            if self._redis is None:
                self._open(start)
            return self._redis

    @property
    def established(self) -> bool:
        """Whether Redis has answered before, and so is expected back after an outage."""
        return self._redis is not None and self._published is not None and (not self.local or self.local.running)

    @property
    def address(self) -> str:
        """The address of the Redis in use, without the password."""
        return str(self._address)

    @property
    def stopped(self) -> bool:
        """Whether this is a local fleet that is not running."""
        return self.local is not None and not self.local.running

    def user(self) -> str | None:
        if caller := users.acting.get():
            return caller.name
        try:
            return os.fsencode(getpass.getuser()).decode(errors="replace")
        except (KeyError, OSError):  # A container may run as a user who has no name.
            return str(os.getuid())

    def storage(self) -> Storage:
        if self.local and self._redis is None:
            return open_storage(self.local.storage)
        if self._published is None:
            self._published = self._address.open()[1].get("storage")
        url = resolve_url(self.settings.storage, self._published)
        if url is None:
            raise UnavailableError(
                f"no coordinator has run on the Redis at {self._address} yet; start `fleet coordinator`, "
                "or set FLEET_STORAGE to queue jobs for one"
            )
        return open_storage(url)

    @contextlib.contextmanager
    def using(self, *, start: bool = True) -> Iterator[Any]:
        """The Redis client, with its errors turned into ones that say what to do."""
        client = self.redis(start=start)
        if client is None:
            yield None
            return
        from redis import RedisError

        try:
            yield client
        except RedisError as error:
            if self.local and not self.local.running:
                raise UnavailableError(self.local.why_stopped()) from None
            raise self._address.unavailable(error) from None

    def close(self) -> None:
        with self._lock:
            client, self._redis = self._redis, None
            if client is not None and self._pid == os.getpid():
                if self.local:
                    self.local.detach(client)
                client.close()

    def _open(self, start: bool) -> None:
        url = self.settings.redis_url
        job_id = os.environ.get("FLEET_JOB_ID") if "FLEET_NODE" in os.environ and start and self.local else None
        if self.local:
            info = self.local.attach(self.shape if start and not job_id else None)
            if info is None:
                if job_id:
                    raise _out_of_reach(job_id)
                return
            url, self._published = info.redis_url, info.storage
        from fleet.store.redis.address import Address

        assert url
        self._address = Address(url)
        self._redis, config = self._address.open()
        self._published = self._published or config.get("storage")
        if job_id and not self._redis.exists(keys.record(job_id)):  # Its node happens to have a local fleet too.
            self.close()
            raise _out_of_reach(job_id)


def _out_of_reach(job_id: str) -> UnavailableError:
    return UnavailableError(
        f"this process is part of job {job_id}, and cannot reach that job's fleet, since it lacks the variable "
        "FLEET_DRIVER_SOCKET that its rank was given. No other fleet is started on its node"
    )
