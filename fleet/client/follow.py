"""Following a job: catch up by cursor, then sleep until pub/sub says that there is more."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fleet.client.connection import Connection
from fleet.model.errors import UnavailableError
from fleet.model.layout import Feed
from fleet.store.documents import Document
from fleet.store.jobs.history import FINISHED, History, is_sweep
from fleet.store.redis import keys

_LOOK_ANYWAY_S = 1.0
"""Pub/sub drops messages without a word, so a wake-up is only ever a hint."""
_SWEEP_LOOK_S = 0.05
"""A busy sweep has news all the time, and reading each piece by itself would take the machine from its trials."""
_MOST_SUBSCRIPTIONS = 128
"""Each holds a connection, and a process may have as few as 256 open files."""


@dataclass
class Update:
    record: Document
    rows: dict[Feed, list[Document]] = field(default_factory=dict)
    trouble: str | None = None
    """Redis is away. The job is not affected, and we keep trying."""


def follow(
    connection: Connection, job_id: str, feeds: Sequence[Feed] = (), timeout_s: float | None = None, after: int = 0
) -> Iterator[Update]:
    """Yields at least once a second. Ends after the job has finished and every row past entry `after` is given."""
    deadline = None if timeout_s is None else time.monotonic() + timeout_s
    cursors = dict.fromkeys(feeds, after)
    record = _first_record(connection, job_id, deadline)
    start = record["state"] not in FINISHED
    while True:
        try:
            with connection.using(start=start) as redis, contextlib.closing(_Subscription(redis, job_id)) as news:
                start = False
                news.subscribe()
                if redis is None and record["state"] not in FINISHED and connection.local:
                    raise UnavailableError(connection.local.why_stopped())
                history = History(redis, connection.storage)
                while True:
                    # The record first: if it says that the job has finished, the feeds are already whole.
                    record = history.record(job_id)
                    update = Update(record)
                    for feed in feeds:
                        update.rows[feed], cursors[feed] = history.read(job_id, feed, cursors[feed])
                    yield update
                    more = any(update.rows.values())
                    if record["state"] in FINISHED:
                        if not more:
                            return
                    else:
                        time.sleep(_SWEEP_LOOK_S * (is_sweep(record) and not more))
                        news.wait(_remaining(job_id, deadline) * (not more))
        except UnavailableError as error:
            if connection.local and not connection.local.running:
                with connection.history() as history:
                    record = history.record(job_id)
                if record["state"] not in FINISHED:
                    raise
            yield Update(record, trouble=str(error))
            time.sleep(min(0.25, _remaining(job_id, deadline)))


def _first_record(connection: Connection, job_id: str, deadline: float | None) -> Document:
    """A Redis that this process has reached before is waited for; any other may be a wrong address."""
    while True:
        try:
            with connection.history() as history:
                return history.record(job_id)
        except UnavailableError:
            if not connection.established:
                raise
        time.sleep(min(0.25, _remaining(job_id, deadline)))


class _Subscription:
    """Wakes a follower when its job has news. While the process has too many, the follower polls instead."""

    _open: ClassVar[set["_Subscription"]] = set()

    def __init__(self, redis: Any, job_id: str) -> None:
        self._redis, self._channel = redis, keys.wake(job_id)
        self._pubsub: Any = None

    def subscribe(self) -> bool:
        """Returns whether it has subscribed just now. News from before that wakes nobody."""
        if self._redis is None or self._pubsub is not None or len(self._open) >= _MOST_SUBSCRIPTIONS:
            return False
        self._open.add(self)
        self._pubsub = self._redis.pubsub()
        self._pubsub.subscribe(self._channel)
        self._pubsub.get_message(timeout=5)
        return True

    def wait(self, timeout_s: float) -> None:
        if self.subscribe():
            return
        if self._pubsub is None:
            time.sleep(timeout_s)
        elif self._pubsub.get_message(timeout=timeout_s):
            for _ in range(1000):
                if not self._pubsub.get_message(timeout=0):
                    break

    def close(self) -> None:
        self._open.discard(self)
        if self._pubsub is not None:
            self._pubsub.close()


def _remaining(job_id: str, deadline: float | None) -> float:
    if deadline is None:
        return _LOOK_ANYWAY_S
    if time.monotonic() >= deadline:
        raise TimeoutError(f"job {job_id} has not finished; it carries on")
    return min(_LOOK_ANYWAY_S, max(0.0, deadline - time.monotonic()))
