"""The way to its fleet for a driver or a rank. They run users' code, so they have no login, and the worker calls."""

import functools
import itertools
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, cast

from fleet.client.backend import Backend
from fleet.model.errors import StorageError, UnavailableError
from fleet.store.documents import Document
from fleet.system import worker_calls

if TYPE_CHECKING:  # This imports pydantic.
    from fleet.model.effects import Effect
    from fleet.model.spec import Sweep

T = TypeVar("T")

FOLDER_VARIABLE = "FLEET_RANK_FOLDER"
"""A rank's working folder. Drivers lack this variable."""

_RETRY_S = 0.25
_QUIET_TRIES = 20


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

    # For a job that has no keys to the storage. `fleet.store.objects.confined` makes these calls.

    def sign_read(self, operation: str, arguments: dict[str, str | int]) -> str:
        """A URL at which anyone can make this S3 request, for a few minutes."""

    def write_file(self, location: str, data: bytes) -> None:
        """Store one of the few files that a client may, or one of a sweep's own."""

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
    def __init__(self, address: str) -> None:
        self._worker = worker_calls.connect(address)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_") or not hasattr(DriverBackend, method):
            raise AttributeError(method)
        return functools.partial(self._worker.call, method)


@functools.cache
def connect(address: str) -> DriverBackend:
    return cast(DriverBackend, _Forwarder(address))


def current() -> DriverBackend:
    return connect(os.environ[worker_calls.SOCKET_VARIABLE])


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
