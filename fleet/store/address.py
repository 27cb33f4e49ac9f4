"""Connecting to the fleet's Redis, directly or through Sentinel."""

from typing import Any
from urllib.parse import quote, unquote, urlsplit

import redis
import redis.asyncio
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from fleet.model.errors import FormatError, SpecError, UnavailableError
from fleet.store import keys

FORMAT_VERSION = 1
MINIMUM_SERVER = 7

_SENTINEL = "redis+sentinel"
_OPTIONS: dict[str, Any] = {"protocol": 2, "socket_connect_timeout": 3, "socket_timeout": 10}


class Address:
    """A FLEET_REDIS_URL. Its `str` has no password, so it is safe in messages."""

    def __init__(self, url: str) -> None:
        self.url = url
        try:
            self._parts = parts = urlsplit(url)
            self._hosts = [urlsplit(f"//{host}") for host in parts.netloc.rpartition("@")[2].split(",")]
            self._endpoints = [(host.hostname, host.port) for host in self._hosts]
            self._service, _, self._db = parts.path.strip("/").partition("/")
            valid = all(name for name, _ in self._endpoints) and (
                parts.scheme in ("redis", "rediss") or (parts.scheme == _SENTINEL and self._service)
            )
        except ValueError:
            valid = False
        if not valid:
            raise SpecError(
                "the Redis address should look like redis://:PASSWORD@HOST:6379/0 (or rediss://, or "
                f"{_SENTINEL}://:PASSWORD@HOST:26379,HOST:26379/NAME/0), with any @ : / # ? in the password "
                "percent-encoded; check FLEET_REDIS_URL"
            )

    def __str__(self) -> str:
        return f"{self._parts.scheme}://{','.join(host.netloc for host in self._hosts)}{self._parts.path}"

    def connect(self) -> Any:
        """A client that retries a dropped connection once. Every write that we make can be repeated."""
        return self._client(redis, retry=Retry(ConstantBackoff(0.05), 1, (redis.ConnectionError,)))

    def connect_async(self) -> Any:
        """A client for a worker, which does its own retrying, and blocks one connection an attempt."""
        return self._client(redis.asyncio, retry=None, max_connections=4096)

    def celery_options(self) -> dict[str, Any]:
        transport = {"socket_connect_timeout": 3, "socket_timeout": 10, "socket_keepalive": True}
        options: dict[str, Any] = {}
        if self._parts.scheme == _SENTINEL:
            login = f"{self._parts.username or ''}:{quote(self._login()['password'] or '', safe='')}"
            url = ";".join(f"sentinel://{login}@{host.netloc}/{self._db or 0}" for host in self._hosts)
            sentinel = {"master_name": self._service, "sentinel_kwargs": {**self._login(), **transport}}
            options["broker_transport_options"] = {**transport, **sentinel}
        else:
            url = self.url
            options["broker_transport_options"] = transport
        # Celery lets CELERY_BROKER_URL override `broker_url`, and a user may have set it for another app.
        return {**options, "broker_read_url": url, "broker_write_url": url}

    def unavailable(self, error: Exception) -> UnavailableError:
        if isinstance(error, redis.AuthenticationError):
            return UnavailableError(f"Redis at {self} refused the password; check FLEET_REDIS_URL")
        return UnavailableError(
            f"cannot reach Redis at {self} ({str(error).rstrip('.')}). Check FLEET_REDIS_URL and that the "
            "server is running, or unset it to use the local fleet."
        )

    def open(self) -> tuple[Any, dict[str, str]]:
        """Connect, and fail at once if this is no Redis that we can use. Also returns the fleet's settings."""
        client = self.connect()
        try:
            config = {key.decode(): value.decode() for key, value in client.hgetall(keys.CONFIG).items()}
            server = "" if config else str(client.info("server")["redis_version"])
        except redis.RedisError as error:
            raise self.unavailable(error) from None
        if server and int(server.partition(".")[0]) < MINIMUM_SERVER:
            raise UnavailableError(f"Redis at {self} is {server}; Fleet needs {MINIMUM_SERVER}.0 or newer")
        if int(config.get("version", FORMAT_VERSION)) > FORMAT_VERSION:
            raise FormatError(
                f"the data in Redis at {self} has format version {config['version']}, and this Fleet reads "
                f"version {FORMAT_VERSION}; upgrade Fleet"
            )
        return client, config

    def _client(self, library: Any, **options: Any) -> Any:
        if self._parts.scheme != _SENTINEL:
            return library.Redis.from_url(self.url, **_OPTIONS, **options)
        sentinel = library.Sentinel(
            [(name, port or 26379) for name, port in self._endpoints],
            sentinel_kwargs={**_OPTIONS, **self._login(), "socket_timeout": 2, "retry": None},
        )
        return sentinel.master_for(self._service, db=int(self._db or 0), **_OPTIONS, **self._login(), **options)

    def _login(self) -> dict[str, str | None]:
        username, password = self._parts.username, self._parts.password
        return {"username": unquote(username or "") or None, "password": unquote(password or "") or None}
