"""Retries and timeouts for storage operations. A transfer times out only when it stops making progress.

A transfer is a tree of steps, such as a checkpoint, its files and their parts. Only the innermost step that fails is
retried. Outside a `Transfer`, a step gets a few quick tries, since the caller needs to know soon that storage is down.
"""

import contextlib
import contextvars
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal, TypeVar

from fleet.model.errors import StorageError, TransferCancelled
from fleet.model.limits import MIB

T = TypeVar("T")
R = TypeVar("R")

SMALL_REQUESTS = 32
"""How many threads to give requests whose time is all latency."""

_QUICK_TRIES, _QUICK_S = 4, 3.0
_STARTED_TIMEOUT_S = 60.0
_FREE_REPEATS = 3
"""After a step has lost its work this many times, redoing the same work no longer counts as progress."""


class Transfer:
    """One piece of work, such as a checkpoint's upload, that may span many requests and threads."""

    def __init__(self, timeout_s: float, on_trouble: Callable[[StorageError], None] = lambda _: None) -> None:
        """The transfer fails after `timeout_s` of errors with no progress. `on_trouble` is called with each error."""
        self._timeout_s, self._on_trouble = timeout_s, on_trouble
        self._cancelled = threading.Event()
        self._final: weakref.WeakSet[StorageError] = weakref.WeakSet()
        self.progress_at = time.monotonic()
        """When the transfer last made progress."""
        self.direction: Literal["reading", "storing"] = "reading"
        self.expected_bytes = self.moved_bytes = 0
        """Only for showing progress. Bytes that are sent again count again."""

    def run(self, action: Callable[[], T]) -> T:
        with _inside(_Step(self)):
            return retrying(action)

    def cancel(self) -> None:
        """Safe in any thread. `run` raises `TransferCancelled` once each open request has moved a chunk or ended."""
        self._cancelled.set()

    def check(self) -> None:
        if self._cancelled.is_set():
            raise TransferCancelled("the transfer is no longer wanted")

    def _gives_up(self, failures: int, began_at: float, failed_at: float) -> bool:
        # The time before a step's first failure may have gone on local work, such as hashing.
        return time.monotonic() - max(self.progress_at, failed_at) >= self._timeout_s


class _Implicit(Transfer):
    """Used when the caller has no `Transfer`. It gives up quickly, unless a file has started to move."""

    def __init__(self) -> None:
        super().__init__(_STARTED_TIMEOUT_S)
        self.started = False

    def _gives_up(self, failures: int, began_at: float, failed_at: float) -> bool:
        if self.started:
            return super()._gives_up(failures, began_at, failed_at)
        return failures >= _QUICK_TRIES or (failures > 1 and time.monotonic() - began_at > _QUICK_S)


@dataclass
class _Step:
    transfer: Transfer
    parent: "_Step | None" = None
    done: int = 0
    """The bytes and requests of the current try."""
    best: int = 0
    """The most that a failed try had done."""
    losses: int = 0
    resumes: bool = False
    """Whether the next try will begin further along than the current one did."""
    abandoned: bool = False

    def with_parents(self) -> Iterator["_Step"]:
        step: _Step | None = self
        while step:
            yield step
            step = step.parent

    def advance(self, amount: int) -> None:
        for step in self.with_parents():
            step.done += amount
            if step.losses >= _FREE_REPEATS and step.done <= step.best:
                return
        self.transfer.progress_at = time.monotonic()

    def check(self) -> None:
        self.transfer.check()
        if any(step.abandoned for step in self.with_parents()):
            raise TransferCancelled("another part of the transfer has failed")


_current: contextvars.ContextVar[_Step | None] = contextvars.ContextVar("transfer", default=None)


def retrying(action: Callable[[], T]) -> T:
    """Run `action` as one step of the current transfer, and retry that step alone after transient errors."""
    step = _new_step()
    transfer, failures, began_at, failed_at = step.transfer, 0, time.monotonic(), 0.0
    with _inside(step):
        while True:
            transfer.check()
            try:
                result = action()
            except StorageError as error:
                if not error.transient or error in transfer._final:
                    raise
                if step.resumes:
                    failures, began_at, step.resumes = 0, time.monotonic(), False
                elif step.done:
                    step.best, step.losses = max(step.best, step.done), step.losses + 1
                step.done, failures = 0, failures + 1
                if failures == 1:
                    failed_at = time.monotonic()
                if transfer._gives_up(failures, began_at, failed_at):
                    transfer._final.add(error)  # Otherwise the enclosing steps would retry too.
                    raise
                transfer._on_trouble(error)
            else:
                step.losses = 0
                step.advance(1)
                return result
            jitter = 1 - os.urandom(1)[0] / 512  # Not from `random`, whose state belongs to the training script.
            transfer._cancelled.wait(min(0.05 * 2 ** min(failures, 6), 2.0) * jitter)
            step.check()


def record_progress() -> None:
    """Record progress that the current transfer will not have to repeat, such as hashing."""
    if step := _current.get():
        step.transfer.progress_at = time.monotonic()
        step.transfer.check()


def expect(direction: Literal["reading", "storing"], size: int) -> None:
    """Announce bytes that the current transfer is about to move, so that its progress can be shown."""
    if step := _current.get():
        step.transfer.direction = direction
        step.transfer.expected_bytes += size


def record_bytes(size: int) -> None:
    """Record bytes that the current step has moved, and may have to move again."""
    if step := _current.get():
        step.transfer.moved_bytes += size
        step.advance(size)
        if step.done > MIB:
            step.check()
        else:  # A small request is allowed to finish when one beside it has failed.
            step.transfer.check()


def record_resume_point() -> None:
    """Record that a retry of the current step would resume from here, so that its earlier failures no longer count."""
    if step := _current.get():
        step.resumes, step.best, step.losses = True, 0, 0


def record_kept_bytes(size: int) -> None:
    """Record bytes of a file that the current step has read, and that a retry would not read again."""
    mark_started()
    record_resume_point()
    record_bytes(size)


def raise_if_cancelled() -> None:
    """Raise `TransferCancelled` if the current step's result is no longer wanted."""
    if step := _current.get():
        step.check()


def mark_started() -> None:
    """Record that a file has started to move. An outage is then waited out even without a `Transfer`."""
    if (step := _current.get()) and isinstance(step.transfer, _Implicit):
        step.transfer.started = True


def outside_transfer(action: Callable[[], T]) -> T:
    """Run `action` outside the current transfer, for example to clean up after that has failed or been cancelled."""
    with _inside(None):
        return action()


def in_parallel(action: Callable[[T], R], items: Iterable[T], threads: int = 8) -> list[R]:
    """Map `action` over the items in threads, within the caller's transfer. After a failure, the other items stop."""
    items = list(items)
    if len(items) < 2:
        return [action(item) for item in items]
    group, threads = _new_step(), min(threads, len(items))
    results: dict[int, R] = {}
    errors: dict[int, BaseException] = {}
    numbers = itertools.count(threads)

    def work(number: int) -> None:
        _current.set(group)
        while number < len(items):
            try:
                results[number] = action(items[number])
            except BaseException as error:
                errors[number], group.abandoned = error, True
            number = len(items) if group.abandoned else next(numbers)

    with ThreadPoolExecutor(threads) as pool:
        try:
            for future in [pool.submit(contextvars.copy_context().run, work, first) for first in range(threads)]:
                future.result()
        except BaseException:  # Such as Ctrl-C.
            group.abandoned = True
            raise
    if errors:
        raise errors[min(errors, key=lambda number: (isinstance(errors[number], TransferCancelled), number))]
    return [results[number] for number in range(len(items))]


def in_background(action: Callable[[], T]) -> Future[T]:
    """Run `action` on a thread that the caller can stop waiting for. Nothing can interrupt a call on a dead mount."""
    future: Future[T] = Future()
    threading.Thread(target=settle, args=[future, action], daemon=True).start()
    return future


def settle(future: Future[T], action: Callable[[], T]) -> None:
    """Give the future the action's result or its error, unless the future has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            result = action()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)


def _new_step() -> _Step:
    parent = _current.get()
    return _Step(parent.transfer if parent else _Implicit(), parent)


@contextlib.contextmanager
def _inside(step: _Step | None) -> Iterator[None]:
    token = _current.set(step)
    try:
        yield
    finally:
        _current.reset(token)
