"""A sweep's journal: its job's results feed, which holds the trials' events and the driver's decisions in one order.

Workers add `result` rows, and the coordinator adds `trial`, `saved` and `sweep` rows. For each batch of rows that it
reads, the driver adds a `step` row, in the same transaction as the step's effects.
"""

import hashlib
import json
import time
from collections.abc import Sequence
from typing import Any

from fleet.model import codec, layout
from fleet.model.errors import JobNotFoundError, MissingObjectError, StaleJournalError
from fleet.model.events import Event, Submitted
from fleet.model.jobs import Job
from fleet.store import documents
from fleet.store.documents import Document
from fleet.store.feeds import segments
from fleet.store.objects.storage import Storage, open_storage
from fleet.store.redis import attempt_stream, keys
from fleet.store.redis.transactions import Operation, guarded, packed

_STREAM_LENGTH = 10_000
_PAGE = 256

# Only the job's live driver may commit, only on top of the step that it knows of, and only if the last entry that it
# read is still that entry: a Redis that has lost its last writes numbers new ones the same.
_GUARD = """
local plans, cursors, feed = unpack(KEYS)
local token, before, after, number, digest = unpack(ARGV, 1, 5)
local head = redis.call('HGET', cursors, 'step') or ''
if head == after then return 1 end
if redis.call('HEXISTS', plans, token) == 0 or head ~= before then return 0 end
local last = redis.call('XRANGE', feed, '0-' .. number, '+', 'COUNT', 1)[1]
if not last or (last[1] == '0-' .. number and redis.sha1hex(last[2][2]) ~= digest) then return 0 end
redis.call('HSET', cursors, 'step', after)
"""
_COMMIT = guarded(_GUARD, arguments=5)


class Outbox:
    """The Redis writes that are committed together with one step."""

    def __init__(self, sweep_id: str) -> None:
        self._sweep_id = sweep_id
        self.operations: list[Operation] = []

    def submit(self, job: Job) -> None:
        """Create a trial. It is not listed among the jobs, and has no record in storage yet: the journal records it."""
        self.operations += [
            ("SET", keys.record(job.id), codec.encode_record(job)),
            ("SADD", keys.ACTIVE, job.id),
            _append("log", job.id, segments.note_row(job.submitted_at, f"job {job.id} submitted by its sweep")),
            _append("results", job.id, {"kind": "submitted", "time": job.submitted_at}),
        ]
        self.send(Submitted(job))

    def send(self, event: Event) -> None:
        self.operations.append(("XADD", keys.EVENTS, "*", "e", codec.encode_event(event)))

    def answer(self, token: str, report: int, verdict: Document) -> None:
        entry = attempt_stream.encode(f"verdict:{report}", attempt_stream.DRIVER, json.dumps(verdict))
        self.operations.append(
            ("XADD", keys.attempt_stream(token), "NOMKSTREAM", "MAXLEN", "~", _STREAM_LENGTH, "*", "d", entry)
        )

    def note(self, text: str) -> None:
        self.operations.append(_append("log", self._sweep_id, segments.note_row(time.time(), text)))


class Journal:
    """Reads and writes the journal for one driver, in that driver's worker."""

    def __init__(self, redis: Any, home: Storage, runs: Sequence[str], token: str) -> None:
        self._redis, self._runs, self._token = redis, runs, token
        self._reader = segments.Reader(redis, lambda: home)
        self._commit = redis.register_script(_COMMIT)
        self._feed = keys.feed("results", runs[-1])
        self.run, self.cursor, self._digest, self._head = runs[0], 0, "", ""
        self.caught_up = False
        """Whether the last page is known to have reached the end of the journal."""

    def seek(self, run: str, cursor: int) -> None:
        """Go back to just after an entry, to replay from there."""
        self.run, self.cursor, self._digest = run, cursor, ""
        self._head = (self._redis.hget(keys.cursors(self._runs[-1]), "step") or b"").decode()

    def page(self) -> list[Document]:
        """The next rows, each with its `run` and the `number` of its entry. Empty if there is nothing new."""
        self.caught_up = False
        if self._digest:
            # The usual case takes one call: reread the last entry, to check that it is unchanged, and what follows it.
            found = self._redis.xrange(self._feed, f"0-{self.cursor}", count=_PAGE)
            entries = [(int(name[2:]), fields[b"d"]) for name, fields in found]
            if not entries or (entries[0][0] == self.cursor and _digest(entries[0][1]) != self._digest):
                raise StaleJournalError
            if entries[0][0] == self.cursor:
                self.caught_up = len(entries) < _PAGE
                return self._take(entries[1:])
        while not (entries := self._reader.page(self.run, "results", self.cursor)) and self.run != self._runs[-1]:
            self.run, self.cursor = self._runs[self._runs.index(self.run) + 1], 0
        return self._take(entries)

    def wait(self, timeout_s: float) -> None:
        self._redis.xread({self._feed: f"0-{self.cursor}"}, 1, block=max(1, int(timeout_s * 1000)))

    def commit(self, step: Document, outbox: Outbox) -> None:
        """Atomically record `step` as the response to every row read so far, and carry out the outbox's writes."""
        record = _append("results", self.run, {"kind": "step", "cursor": self.cursor, **step})
        operations = [
            record,
            *outbox.operations,
            ("HINCRBY", keys.UNARCHIVED, self.run, len(str(record[-1]))),
            ("PUBLISH", keys.wake(self.run), ""),
        ]
        arguments = packed(operations)
        if not self._commit(
            keys=[keys.PLANS, keys.cursors(self.run), self._feed],
            args=[self._token, self._head, step["id"], self.cursor, self._digest, *arguments],
        ):
            raise StaleJournalError
        self._head = step["id"]

    def _take(self, entries: list[segments.Entry]) -> list[Document]:
        if entries:
            self.cursor, self._digest = entries[-1][0], _digest(entries[-1][1]) if self.run == self._runs[-1] else ""
        return [{**row, "run": self.run, "number": number} for number, data in entries for row in json.loads(data)]


def write_index(root: str, runs: Sequence[str]) -> None:
    open_storage(root).put(layout.SWEEP_INDEX, json.dumps({"version": 1, "runs": list(runs)}).encode())


def read_index(root: str) -> tuple[str, list[str]]:
    """The home of the sweep at `root`, and the jobs that have run it."""
    try:
        runs: list[str] = documents.parse(open_storage(root).get(layout.SWEEP_INDEX), f"the sweep at {root}")["runs"]
    except MissingObjectError:
        raise JobNotFoundError(f"there is no sweep at {root}; pass its experiment_path, or STORAGE_PATH/NAME") from None
    return root.removesuffix(f"/{layout.job(runs[0])}"), runs


def _digest(entry: bytes) -> str:
    return hashlib.sha1(entry, usedforsecurity=False).hexdigest()


def _append(feed: layout.Feed, job_id: str, row: Document) -> Operation:
    return "XADD", keys.feed(feed, job_id), "0-*", "d", json.dumps([row])
