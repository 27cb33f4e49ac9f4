"""Failover handling and naming for redis-py's connections. Celery needs neither: it reconnects after any error."""

import contextlib
import hashlib
import os
import re
import socket
from collections.abc import Callable
from typing import Any

import redis

# redis-py takes the code off some errors, and a transaction's error quotes its cause.
NO_REPLICAS = re.compile(r"NOREPLICAS|Not enough good replicas")
DEMOTED = re.compile(r"READONLY|read ?only replica|instance state changed|previous master is now a slave")


def failover_aware(base: Any, on_error: Callable[[Exception], None], *, asynchronous: bool) -> Any:
    """A connection class that disconnects from a server that refuses writes, and passes each error to `on_error`.

    A primary that has been replaced keeps its connections open. Only a new connection looks the host's name up again,
    or asks the Sentinels, and so finds the new primary. Callers see the same error as in any other outage.
    """

    def must_disconnect(error: redis.RedisError) -> bool:
        on_error(error)
        text = str(error)
        return isinstance(error, redis.ResponseError) and bool(NO_REPLICAS.search(text) or DEMOTED.search(text))

    def watch(method: Any) -> Any:
        def call(connection: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return method(connection, *args, **kwargs)
            except redis.RedisError as error:
                if not must_disconnect(error):
                    raise
                connection.disconnect()
                raise redis.ConnectionError(str(error)) from error

        async def call_async(connection: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return await method(connection, *args, **kwargs)
            except redis.RedisError as error:
                if not must_disconnect(error):
                    raise
                await connection.disconnect(nowait=True)
                raise redis.ConnectionError(str(error)) from error

        return call_async if asynchronous else call

    return type(base.__name__, (base,), {name: watch(getattr(base, name)) for name in ("connect", "read_response")})


def named_login(password: str, *, asynchronous: bool) -> Callable[[Any], Any]:
    """A `redis_connect_func` that logs in, and then names the connection after its process and its password.

    While a user has two passwords, Redis does not record which one a client gave. The name has the start of the
    password's SHA-256, which `ACL GETUSER` shows in full. Some managed servers refuse names, and do without.
    """
    fingerprint = hashlib.sha256(password.encode()).hexdigest()[:8]

    def command() -> tuple[str, ...]:
        host = re.sub(r"[^!-~]", "_", socket.gethostname())
        return "CLIENT", "SETNAME", f"fleet:{host}:{os.getpid()}:{fingerprint}"

    def connect(connection: Any) -> None:
        connection.on_connect()
        connection.send_command(*command())
        with contextlib.suppress(redis.ResponseError):
            connection.read_response()

    async def connect_async(connection: Any) -> None:
        await connection.on_connect()
        await connection.send_command(*command())
        with contextlib.suppress(redis.ResponseError):
            await connection.read_response()

    return connect_async if asynchronous else connect
