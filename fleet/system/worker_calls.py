"""Calls from a driver or a rank to its worker. `workers.attempt.driver_socket` is the other end.

A request is JSON, followed by any bytes among its arguments, so that the worker never unpickles what a job sends. The
answer is a pickle.
"""

import dataclasses
import functools
import json
import os
from typing import Any

from fleet.model.errors import FleetError
from fleet.system import pickles

SOCKET_VARIABLE = "FLEET_DRIVER_SOCKET"
"""Children inherit it, which is how the `fleet` command works in a callback or a rank."""
TYPE_KEY = "\0type"
"""In a request, the key that marks a JSON object as standing for a dataclass or for bytes."""


class WorkerGoneError(FleetError):
    """The driver's worker has gone, or the driver has ended and this process has outlived it."""


class Worker:
    """Each call takes a connection for itself, so threads, forks and signal handlers cannot mix up their answers."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._idle: dict[int, list[Any]] = {}
        """The connections that are free, by the process that made them."""

    def call(self, method: str, /, *arguments: object, **options: object) -> Any:
        blobs: list[bytes] = []
        call = json.dumps([method, arguments, options], default=functools.partial(_as_json, blobs))
        idle = self._idle.setdefault(os.getpid(), [])
        try:
            connection = self._take(idle)
            for part in (f"{len(blobs)} {call}".encode(), *blobs):
                connection.send_bytes(part)
            answer = connection.recv_bytes()
        except (EOFError, ConnectionError, FileNotFoundError) as error:
            raise WorkerGoneError(
                "this process reaches its fleet through the worker that runs its job, and that worker has gone, or the "
                "driver or rank that started this process has"
            ) from error
        idle.append(connection)  # An interrupted call's connection is dropped, since its answer may still come.
        succeeded, value = pickles.loads(answer)
        if not succeeded:
            raise value
        return value

    def _take(self, idle: list[Any]) -> Any:
        try:
            return idle.pop()
        except IndexError:
            from multiprocessing.connection import Client

            return Client(self._address, "AF_UNIX")


@functools.cache
def connect(address: str) -> Worker:
    return Worker(address)


def _as_json(blobs: list[bytes], value: Any) -> object:
    if isinstance(value, bytes):
        blobs.append(value)
        return {TYPE_KEY: "bytes", "index": len(blobs) - 1}
    if dataclasses.is_dataclass(value):
        return {TYPE_KEY: type(value).__name__, **{f.name: getattr(value, f.name) for f in dataclasses.fields(value)}}
    if hasattr(value, "model_dump"):
        # A spec's dump leaves out `resume`, which is not stored.
        return value.model_dump(mode="json") | ({"resume": True} if getattr(value, "resume", False) else {})
    raise TypeError(f"a {type(value).__name__} cannot be sent to the driver's worker")
