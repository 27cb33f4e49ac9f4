"""The context that one attempt's components share on a node: its plan, folder, log and access to storage."""

import asyncio
import contextlib
import errno
import json
import math
import os
import time
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

import redis
import structlog

from fleet.model import events
from fleet.model.attempts import TransferProgress
from fleet.model.errors import StorageError, TransferCancelled
from fleet.model.failures import Failure
from fleet.model.jobs import Plan
from fleet.store.feeds import segments
from fleet.store.objects.transfers import Transfer
from fleet.store.redis import keys
from workers.attempt import failures
from workers.attempt.peer_messages import PeerMessages
from workers.environments.views import View
from workers.errors import NodeError, SetupError, printable
from workers.node.context import Node
from workers.node.secrets import Redactor

T = TypeVar("T")

_ANSWER_S = 3.0


class Abort(Protocol):
    def __call__(self, failure: Failure, rank: int | None = None) -> None: ...


class AttemptContext:
    def __init__(self, node: Node, plan: Plan, abort: Abort) -> None:
        self.abort = abort
        """Fails the attempt, and stops its ranks on this node."""
        self.node, self.spec = node, plan.spec
        self.job_id, self.token, self.number = plan.job_id, plan.attempt.token, plan.attempt.number
        self.ids = plan.job_id, plan.attempt.token
        self.is_driver = plan.attempt.role == "driver"
        self.world_size = len(plan.attempt.trainers)
        self.joined_late = plan.attempt.generation > 0
        """The node has come into a running attempt, to replace ranks."""
        self.folder = node.folder / "attempts" / _with_generation(self.token, plan.attempt.generation)
        self.log = structlog.get_logger().bind(job=self.job_id, attempt=self.number)
        self.redactor = Redactor()
        self.view = View()
        """The files that the attempt's processes see, once it has been prepared."""
        self.peer_messages = PeerMessages(node, self.token, self.world_size, self.start)
        self.adopt(plan)
        self.closed = False
        self._warned: set[str] = set()
        self._transfers: dict[asyncio.Future[Any], tuple[Transfer, float]] = {}
        """The transfers whose threads are still running, and when each began."""
        self._progress_at = -math.inf

    def adopt(self, plan: Plan) -> None:
        """Follow a plan. The attempt gets a new one whenever ranks are replaced."""
        self.plan, self.peer_messages.generation = plan, plan.attempt.generation
        self.ranks = [number for number, rank in enumerate(plan.attempt.ranks) if rank.node == self.node.name]
        self.trainers = [number for number in self.ranks if number < self.world_size]
        self.nodes = list(dict.fromkeys(rank.node for rank in plan.attempt.ranks))
        self.node_rank = self.nodes.index(self.node.name)

    def rank_folder(self, rank: int) -> Path:
        """The folder of the rank's present process."""
        return self.folder / _with_generation(f"rank{rank}", self.plan.attempt.generation_of(rank))

    @property
    def progress_at(self) -> float:
        """When any of the attempt's transfers last made progress."""
        moves = (transfer.progress_at for transfer, began in self._transfers.values() if transfer.progress_at > began)
        return max([self._progress_at, *moves])

    def long_transfers(self, older_than_s: float) -> TransferProgress | None:
        began_by = time.monotonic() - older_than_s
        sized = [each for each, began in self._transfers.values() if each.expected_bytes and began < began_by]
        if not (alike := [each for each in sized if each.direction == sized[0].direction]):
            return None
        moved = sum(min(each.moved_bytes, each.expected_bytes) for each in alike)
        return TransferProgress(alike[0].direction, moved, sum(each.expected_bytes for each in alike))

    def start(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Run an essential task. If the task raises, the attempt fails."""

        def finished(task: "asyncio.Task[T]") -> None:
            if not task.cancelled() and (error := task.exception()):
                self.abort(failures.from_error(error, self.node.name, otherwise="process"))

        task = self.node.start(work)
        task.add_done_callback(finished)
        return task

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Fail the attempt if the block raises. This does for callbacks what `start` does for tasks."""
        try:
            yield
        except Exception as error:
            self.log.exception("a background task failed")
            self.abort(failures.from_error(error, self.node.name, otherwise="process"))

    def note(self, text: str, *, warning: bool = False) -> None:
        """Add a line to the job's log. Any thread may call this."""
        row = json.dumps(segments.note_row(time.time(), text, warning)).encode()
        self.node.on_loop(lambda: self.node.writer.row("log", *self.ids, row))

    def warn(self, text: str) -> None:
        """Warn the user, in the job's log and status. Any thread may call this."""
        self.log.warning(printable(text))
        self.send(events.Troubled(self.job_id, printable(f"on {self.node.name}: {text}")))

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.warn(text)

    def send(self, event: events.Event) -> None:
        """Send an event to the coordinator. Any thread may call this."""
        if self.plan.attempt.generation and isinstance(event, events.RankEvent):
            event = replace(event, generation=self.plan.attempt.generation_of(event.rank))
        self.node.on_loop(lambda: self.node.writer.event(event))

    async def store(self, action: Callable[[], T]) -> T:
        """Do something with the job's storage, in a thread, retrying through an outage and saying so."""
        told, asked_at, timeout_s = False, math.inf, self.node.settings.storage_timeout_s

        def on_trouble(error: StorageError) -> None:
            nonlocal told
            if isinstance(error.__context__, PermissionError):  # The worker may not read a local file.
                raise StorageError(str(error))
            if not (told or self.closed):
                told = True
                self.warn(f"{error}; retrying")

        def check_anchor() -> None:
            nonlocal asked_at
            asked_at = time.monotonic()
            try:
                self._check_anchor()
            finally:
                asked_at = math.inf

        def anchored() -> T:
            check_anchor()
            try:
                return action()
            finally:  # A write to an empty mount point, or a file missing from it, proves nothing.
                check_anchor()

        def finished(thread: "asyncio.Future[T]") -> None:
            self._progress_at = self.progress_at if thread.cancelled() or thread.exception() else time.monotonic()
            del self._transfers[thread]

        if self.closed:
            raise TransferCancelled("the attempt is over")
        transfer = Transfer(timeout_s, on_trouble)
        began = transfer.progress_at
        thread = self.node.in_thread(lambda: transfer.run(anchored))
        self._transfers[thread] = transfer, began
        thread.add_done_callback(finished)
        try:
            while not (await asyncio.wait([thread], timeout=timeout_s / 4))[0]:
                if time.monotonic() - asked_at > timeout_s:  # A mount whose server has gone blocks for ever.
                    raise NodeError(f"its mount of {self.plan.home} has not answered in {timeout_s:g} s")
            return thread.result()
        except (asyncio.CancelledError, NodeError):
            transfer.cancel()
            raise

    async def confirm_live(self) -> bool:
        """Wait for Redis to say that this node should still be running the attempt. False once it has been closed.

        A node that was cut off may hold an attempt that has been replaced, whose files would pass for the job's.
        A worker that is stopping cannot wait for Redis, and would rather keep the files than lose them.
        """
        node = self.node
        while not self.closed:
            try:
                asked = node.has_order(keys=[keys.orders(node.info.incarnation)], args=[self.token])
                if await asyncio.wait_for(asked, _ANSWER_S):
                    return True
            except (redis.RedisError, OSError):
                if node.stopping:
                    return True
            await asyncio.sleep(0.2)
        return False

    def close(self) -> None:
        self.closed = True
        self.peer_messages.close()
        for transfer, _ in self._transfers.values():
            transfer.cancel()

    async def transfers_ended(self) -> None:
        """Wait until no thread of a transfer can touch the attempt's folder any more."""
        if self._transfers:
            await asyncio.wait(list(self._transfers))

    def _check_anchor(self) -> None:
        """Look for a file that must exist, since an unmounted storage looks like an empty folder."""
        anchor = self.plan.anchor
        if anchor is None or "://" in anchor:
            return
        try:
            os.stat(anchor)
        except OSError as error:
            problem = f"node {self.node.name} cannot see the job's storage at {self.plan.home}"
            cause = f"{error.strerror}: {anchor}"
            if error.errno in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT):
                raise StorageError(f"{problem} ({cause})", transient=True) from None
            raise SetupError(
                f"{problem} ({cause}); mount that folder on every node, for the user that runs the jobs", local=True
            ) from None


def _with_generation(name: str, generation: int) -> str:
    return f"{name}.{generation}" if generation else name
