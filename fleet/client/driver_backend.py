"""The way to its fleet for a driver or a rank. They run users' code, so they have no Redis login, and the worker calls.

`workers.attempt.driver_socket` is the other end. A request is JSON, followed by any bytes among its arguments, so that
the worker never unpickles what a driver sends. The answer is a pickle.
"""

import dataclasses
import functools
import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, cast

from fleet.client.backend import Backend
from fleet.model.errors import FleetError, StorageError, UnavailableError
from fleet.store.documents import Document
from fleet.system import pickles

if TYPE_CHECKING:  # This imports pydantic.
    from fleet.model.effects import Effect
    from fleet.model.spec import Sweep

T = TypeVar("T")

SOCKET_VARIABLE = "FLEET_DRIVER_SOCKET"
"""Children inherit it, which is how the `fleet` command works in a callback or a rank."""
FOLDER_VARIABLE = "FLEET_RANK_FOLDER"
"""A rank's working folder. Drivers lack this variable."""
TYPE_KEY = "\0type"
"""In a request, the key that marks a JSON object as standing for a dataclass or for bytes."""

_RETRY_S = 0.25
_QUIET_TRIES = 20


class WorkerGoneError(FleetError):
    """The driver's worker has gone, or the driver has ended and this process has outlived it."""


class JournalPage(NamedTuple):
    rows: list[Document]
    """Each has the `run` that it is from, and the `number` of its entry."""
    cursor: int
    is_last: bool
    """Whether the page reached the journal's end."""


class DriverBackend(Backend, Protocol):
    """What any client can do, and what a driver can do for its own job. Every call is safe to repeat."""

    def warn(self, text: str) -> None:
        """Add a warning to the job's log and status."""

    # For a sweep.

    def describe_sweep(self, sweep: "Sweep") -> None:
        """Put in a queued sweep's spec what is known once its section is built, such as how many trials it plans."""

    def clock(self) -> float:
        """Redis's time, which every driver of the sweep shares."""

    def seek_journal(self, run: str, cursor: int) -> None:
        """Go back to just after an entry of one of the sweep's runs, to replay from there."""

    def read_journal(self, wait_s: float) -> JournalPage:
        """Read the next rows, waiting up to `wait_s` for any that is not a step. May raise `StaleJournalError`."""

    def commit_step(
        self, step_id: str, now: float, commands: dict[str, list[Document]], effects: "list[Effect]"
    ) -> None:
        """Record the step that follows the rows read so far, and apply its effects. Or raise `StaleJournalError`."""

    def lend(self, checkpoint_ids: list[str]) -> bool:
        """Have retention keep these checkpoints for the sweep. False if it has already chosen to delete one."""

    # For a trainer's callbacks.

    def callback_progress(self) -> tuple[int, int]:
        """The attempt and the report up to which the job's drivers have called its callbacks."""

    def save_callback_progress(self, attempt: int, index: int) -> None: ...

    def call_ranks(self, token: str, number: int, call: str) -> None:
        """Send a packed function to the ranks of one of the job's attempts. An empty one lets them start training."""

    def rank_answers(self, token: str, number: int, world_size: int) -> list[str] | None:
        """Wait briefly for each rank's answer to a call. Empty until all have answered; None if the attempt is over."""


class _Forwarder:
    """Each call takes a connection for itself, so threads, forks and signal handlers cannot mix up their answers."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._idle: dict[int, list[Any]] = {}
        """The connections that are free, by the process that made them."""

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_") or not hasattr(DriverBackend, method):
            raise AttributeError(method)
        return functools.partial(self._call, method)

    def _call(self, method: str, /, *arguments: object, **options: object) -> Any:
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
def connect(address: str) -> DriverBackend:
    return cast(DriverBackend, _Forwarder(address))


def current() -> DriverBackend:
    return connect(os.environ[SOCKET_VARIABLE])


def persistently(action: Callable[[], T]) -> T:
    """Repeat the action for as long as Redis or storage is away, and say so if that lasts."""
    tries = itertools.count(1)
    while True:
        try:
            return action()
        except (UnavailableError, StorageError) as error:
            if isinstance(error, StorageError) and not error.transient:
                raise
            if next(tries) == _QUIET_TRIES:
                print(f"fleet: the driver is waiting: {error}", file=sys.stderr)
        time.sleep(_RETRY_S)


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
