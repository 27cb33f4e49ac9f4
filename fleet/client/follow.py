"""Reading a job's feeds through a backend: as they stand, or as they grow."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fleet.client.backend import Backend, Cursor
from fleet.model.errors import UnavailableError
from fleet.model.layout import Feed
from fleet.model.records import JobRecord
from fleet.store.documents import Document
from fleet.store.jobs.history import FINISHED, is_sweep

_POLL_S = 1.0
"""Pub/sub may drop a message silently, so a follower reads this often even if nothing wakes it."""
_SWEEP_PAUSE_S = 0.05
"""A busy sweep has news all the time, and reading each piece by itself would take the machine from its trials."""
_RETRY_S = 0.25


class Update(NamedTuple):
    record: JobRecord
    rows: dict[Feed, list[Document]]
    trouble: str | None = None
    """Why the fleet cannot be reached. The job is not affected, and the follower keeps trying."""


def read_rows(backend: Backend, job_id: str, feed: Feed, home: str | None = None) -> Iterator[Document]:
    """Every row that the feed has so far."""
    after = 0
    while entries := backend.read(job_id, feed, after, home):
        for _, data in entries:
            yield from json.loads(data)
        after = entries[-1][0]


def follow(
    backend: Backend, job_id: str, feeds: Sequence[Feed] = (), timeout_s: float | None = None, after: int = 0
) -> Iterator[Update]:
    """Yields at least once a second. Ends after the job has finished and every row past entry `after` is given."""
    deadline = None if timeout_s is None else time.monotonic() + timeout_s
    cursor = Cursor(os.urandom(8).hex(), dict.fromkeys(feeds, after))
    record = _first_record(backend, job_id, deadline)
    must_start, wait_s = record["state"] not in FINISHED, 0.0
    try:
        while True:
            try:
                if must_start:
                    must_start = not backend.connect()
                record, rows, cursor = backend.follow(job_id, cursor, wait_s)
            except UnavailableError as error:
                if backend.info().stopped and (record := backend.get(job_id))["state"] not in FINISHED:
                    raise
                yield Update(record, {}, str(error))
                time.sleep(min(_RETRY_S, _remaining(job_id, deadline)))
                wait_s = 0.0
                continue
            yield Update(record, rows)
            caught_up = not any(rows.values())
            if record["state"] in FINISHED:
                if caught_up:
                    return
                wait_s = 0.0
            else:
                if caught_up and is_sweep(record):
                    time.sleep(_SWEEP_PAUSE_S)
                remaining_s = _remaining(job_id, deadline)
                wait_s = remaining_s if caught_up else 0.0
    finally:
        backend.unfollow(cursor.follower)


def _first_record(backend: Backend, job_id: str, deadline: float | None) -> JobRecord:
    """A fleet that this process has reached before is waited for; any other may be a wrong address."""
    while True:
        try:
            return backend.get(job_id)
        except UnavailableError:
            if not backend.info().established:
                raise
        time.sleep(min(_RETRY_S, _remaining(job_id, deadline)))


def _remaining(job_id: str, deadline: float | None) -> float:
    if deadline is None:
        return _POLL_S
    if time.monotonic() >= deadline:
        raise TimeoutError(f"job {job_id} has not finished; it carries on")
    return min(_POLL_S, max(0.0, deadline - time.monotonic()))
