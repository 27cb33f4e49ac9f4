"""Connecting to the fleet's Redis: directly or through Sentinel, with or without TLS."""

import logging
import math
import os
import re
import ssl
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import redis
import redis.asyncio
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from fleet.model.errors import FormatError, SpecError, UnavailableError
from fleet.store.redis import connections, keys

FORMAT_VERSION = 1
MINIMUM_SERVER = 7

refusals = logging.getLogger("fleet.redis")
"""Logs when Redis refuses a login or a command. Loops that wait out an outage would otherwise hide that."""
refusals.addHandler(logging.NullHandler())

# A pool has a connection for each thread or task that waits on Redis. redis-py would refuse the 101st.
_OPTIONS: dict[str, Any] = {"protocol": 2, "socket_connect_timeout": 3, "socket_timeout": 10, "max_connections": 2**31}
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_TLS_CHOICES = {"ssl_cert_reqs": ("required", "none"), "ssl_check_hostname": ("true", "false")}
_REPEAT_S = 60.0

# From a script or from Sentinel, these errors arrive as plain text rather than as their own classes.
_BAD_LOGIN = re.compile(r"AuthenticationError|WRONGPASS|invalid username-password")
_FORBIDDEN = re.compile(r"NoPermissionError|NOPERM|ACL failure in script|The user executing the script can't")

_Reading = Callable[[], AbstractContextManager[None]]


class Address:
    """A FLEET_REDIS_URL. Its `str` has no password, so it is safe in messages."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._logged_at = -math.inf
        try:
            self._parts = parts = urlsplit(url)
            self._hosts = [urlsplit(f"//{host}") for host in parts.netloc.rpartition("@")[2].split(",")]
            self._endpoints = [(host.hostname, host.port) for host in self._hosts]
            scheme, _, self._sentinel = parts.scheme.partition("+")
            self._service, _, db = parts.path.strip("/").partition("/") if self._sentinel else ("", "", parts.path)
            self._db = int(db.strip("/") or 0)
            valid = (
                all(name for name, _ in self._endpoints)
                and scheme in ("redis", "rediss")
                and (self._sentinel == "sentinel" and self._service if self._sentinel else len(self._hosts) == 1)
                and "@" not in parts.path + parts.fragment
            )
        except ValueError:
            valid = False
        if not valid:
            raise SpecError(
                "the Redis address should look like redis://USER:PASSWORD@HOST:6379/0 (or rediss:// for TLS, or "
                "redis+sentinel://USER:PASSWORD@HOST:26379,HOST:26379/NAME/0, or rediss+sentinel://), with any "
                "@ : / # ? in the password percent-encoded; check FLEET_REDIS_URL"
            )
        self._tls = _tls_options(parts.query, wanted=scheme == "rediss")
        self._login = {
            "username": unquote(parts.username or "") or None,
            "password": unquote(parts.password or "") or None,
        }
        self.user = self._login["username"] or "default"

    def __str__(self) -> str:
        return f"{self._parts.scheme}://{','.join(host.netloc for host in self._hosts)}{self._parts.path}"

    @property
    def through_sentinel(self) -> bool:
        return bool(self._sentinel)

    @property
    def control_channel(self) -> str:
        """The pub/sub channel of Celery's broadcasts, such as `revoke`."""
        return f"/{self._db}.celery.pidbox"

    def connect(self, reading: _Reading | None = None, *, retries: int = 1) -> Any:
        """A client that retries a dropped connection, by default once. Every write that we make can be repeated.

        Each new connection reads the TLS files, and does so within `reading`.
        """
        client = self._client(redis, retry=Retry(ConstantBackoff(0.05), retries, (redis.ConnectionError,)))
        return self._wrap_connections(client, "_connect", reading) if reading else client

    def connect_async(self, reading: _Reading = nullcontext) -> Any:
        """A client for a worker, which does its own retrying, and blocks one connection an attempt."""
        return self._wrap_connections(self._client(redis.asyncio, retry=None), "_connection_arguments", reading)

    def _wrap_connections(self, client: Any, method: str, reading: _Reading) -> Any:
        """Have this method of the client's connections, and of its Sentinels', run within `reading`."""

        def wrapped(base: Any) -> type:
            def call(connection: Any) -> Any:
                with reading():
                    return getattr(base, method)(connection)

            return type(base.__name__, (base,), {method: call})

        for each in (client, *(client.connection_pool.sentinel_manager.sentinels if self._sentinel else ())):
            each.connection_pool.connection_class = wrapped(each.connection_pool.connection_class)
        return client

    def celery_options(self) -> dict[str, Any]:
        transport: dict[str, Any] = {"socket_connect_timeout": 3, "socket_timeout": 10, "socket_keepalive": True}
        login = ":".join(quote(part or "", safe="") for part in self._login.values())
        # `broker_use_ssl` turns TLS on. Celery would take a bare rediss:// for an unverified one, and log a warning.
        scheme = "sentinel" if self._sentinel else "redis"
        url = ";".join(f"{scheme}://{login}@{host.netloc}/{self._db}" for host in self._hosts)
        if self._sentinel:
            transport |= {"master_name": self._service, "sentinel_kwargs": {**transport, **self._security()}}
        # Celery lets CELERY_BROKER_URL override `broker_url`, and a user may have set it for another app.
        urls = {"broker_read_url": url, "broker_write_url": url}
        return {**urls, "broker_transport_options": transport, "broker_use_ssl": self._tls or False}

    def unavailable(self, error: Exception) -> UnavailableError:
        text = str(error).rstrip(".")
        if "'maxmemory'" in f"{text} {error.__context__}":
            return UnavailableError(
                f"Redis at {self} is at its maxmemory, and takes no writes; `fleet doctor` has the fix"
            )
        return UnavailableError(
            self.refusal(error)
            or self._tls_problem(f"{text} {error.__context__}", text)
            or f"cannot reach Redis at {self} ({text}). Check FLEET_REDIS_URL and that the server is running, or "
            "unset it to use the local fleet."
        )

    def refusal(self, error: Exception) -> str | None:
        """The message for an error in which Redis answered, but refused the login or a command."""
        if connections.NO_REPLICAS.search(str(error)):
            return (
                f"Redis at {self} takes no writes, since too few replicas are in touch with it (NOREPLICAS). A "
                "failover ends that within seconds; if it lasts, bring the replicas or the network back"
            )
        if connections.DEMOTED.search(str(error)):
            return (
                f"Redis at {self} is a replica, and takes no writes. Unless a failover is under way, point "
                "FLEET_REDIS_URL at the primary, or at the Sentinels"
            )
        if isinstance(error, redis.AuthenticationError) or _BAD_LOGIN.search(str(error)):
            return f"Redis at {self} refused the password of the user {self.user!r}; check FLEET_REDIS_URL"
        if isinstance(error, redis.exceptions.NoPermissionError) or _FORBIDDEN.search(str(error)):
            # A pipeline's error begins with the command's arguments, and a script's ends with its hash.
            text = re.sub(r"(?s)^Command #.* caused error: | script: \w{40}.*", "", str(error))
            return self._forbidden(f"do this ({text})")
        return None

    def require(self, client: Any, purpose: str, *command: str) -> None:
        """Fail at once if our user may not run this command, without running it."""
        try:
            allowed = client.eval("return redis.acl_check_cmd(unpack(ARGV))", 0, *command)
        except redis.RedisError as error:
            raise self.unavailable(error) from None
        if not allowed:
            raise UnavailableError(self._forbidden(purpose))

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

    def _forbidden(self, what: str) -> str:
        return (
            f"Redis at {self} does not let the user {self.user!r} {what}; name another in FLEET_REDIS_URL "
            "(docs/security.md says which may do what)"
        )

    def _tls_problem(self, clues: str, text: str) -> str | None:
        if found := re.search(r"certificate verify failed: (.*?)\.? \(_ssl", clues):
            return (
                f"the certificate of Redis at {self} is not trusted: {found[1]}. FLEET_REDIS_URL must have a host name "
                "that is in the certificate, and ?ssl_ca_certs=FILE for a private CA"
            )
        if self._tls and re.search(r"WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE|handshake operation timed out", clues):
            return f"Redis at {self} does not answer in TLS; if that port has none, FLEET_REDIS_URL needs redis://"
        if re.search(r"reset by peer|closed by server|Broken pipe|EOF occurred|_ALERT_", clues):
            needs = (
                "a client certificate, add ssl_certfile and ssl_keyfile to" if self._tls else "TLS, use rediss:// in"
            )
            return f"cannot reach Redis at {self} ({text}). If it is running and needs {needs} FLEET_REDIS_URL."
        return None

    def _security(self) -> dict[str, Any]:
        return {**self._login, **({"ssl": True, **self._tls} if self._tls else {})}

    def _client(self, library: Any, **options: Any) -> Any:
        options |= {**_OPTIONS, "db": self._db}
        asynchronous = library is redis.asyncio
        if self._login["username"] and (password := self._login["password"]):
            options["redis_connect_func"] = connections.named_login(password, asynchronous=asynchronous)
        if self._sentinel:
            sentinel = library.Sentinel(
                [(name, port or 26379) for name, port in self._endpoints],
                sentinel_kwargs={**_OPTIONS, **self._security(), "socket_timeout": 2, "retry": None},
            )
            client = sentinel.master_for(self._service, **self._security(), **options)
        else:
            bare = f"{self._parts.scheme}://{self._hosts[0].netloc}"
            client = library.Redis.from_url(bare, **self._login, **self._tls, **options)
        pool = client.connection_pool
        pool.connection_class = connections.failover_aware(pool.connection_class, self._log, asynchronous=asynchronous)
        return client

    def _log(self, error: Exception) -> None:
        if time.monotonic() - self._logged_at > _REPEAT_S and (text := self.refusal(error)):
            self._logged_at = time.monotonic()
            refusals.error(text)


def _tls_options(query: str, *, wanted: bool) -> dict[str, Any]:
    """Parse the URL's TLS options. An unknown name is never quoted in an error: it may be the rest of a password."""
    given = dict(parse_qsl(query, keep_blank_values=True))
    known = (*_TLS_FILES, "ssl_password", *_TLS_CHOICES)
    if given.keys() - known or (given and not wanted):
        raise SpecError(f"only a rediss:// address takes options, and only {', '.join(known)}; check FLEET_REDIS_URL")
    if not wanted:
        return {}
    for name in _TLS_FILES:
        # The files are read for each new connection, whatever the current folder is by then.
        if name in given and not (os.path.isabs(given[name]) and os.access(given[name], os.R_OK)):
            raise SpecError(f"{name} in FLEET_REDIS_URL should be the absolute path of a readable file: {given[name]}")
    for name, choices in _TLS_CHOICES.items():
        given[name] = given.get(name, choices[0]).lower().removeprefix("cert_")
        if given[name] not in choices:
            raise SpecError(f"{name} in FLEET_REDIS_URL should be {' or '.join(choices)}")
    _check_tls_files(given)
    return {**given, "ssl_check_hostname": given["ssl_check_hostname"] == "true" and given["ssl_cert_reqs"] != "none"}


def _check_tls_files(given: dict[str, str]) -> None:
    """Load the TLS files now. Otherwise a bad file would fail each connection, and look like an outage."""
    context, names = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "ssl_ca_certs"
    try:
        if "ssl_ca_certs" in given:
            context.load_verify_locations(given["ssl_ca_certs"])
        if given.keys() & {"ssl_certfile", "ssl_keyfile"}:
            names = "ssl_certfile and ssl_keyfile (with ssl_password, if the key has one)"
            context.load_cert_chain(
                given.get("ssl_certfile", ""), given.get("ssl_keyfile"), given.get("ssl_password", "")
            )
    except OSError as error:
        raise SpecError(f"cannot load {names} in FLEET_REDIS_URL as PEM: {error}") from None
