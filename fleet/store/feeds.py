"""A job's feeds, its log, its results and its profile: each a Redis stream whose old entries move to storage.

Entries are numbered 1, 2, 3... (stream ids 0-1, 0-2...), so a reader's cursor is one number, and a gap
tells it to look in storage. Each entry is a JSON list of rows. A segment in storage holds one entry a line.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from fleet.model import layout, limits
from fleet.model.layout import Feed
from fleet.store import keys
from fleet.store.documents import Document
from fleet.store.storage import Storage

_PAGE = 64
_SEGMENT_BYTES = 8 * limits.MIB
_SUFFIX = ".v1.jsonl"

Entry = tuple[int, bytes]
Segment = tuple[int, int, str]
"""The numbers of its first and last entries, and its key."""


def note_row(time: float, text: str, warning: bool = False) -> Document:
    return {"time": time, "stream": "warning" if warning else "fleet", "lines": text.split("\n")}


class Reader:
    def __init__(self, redis: Any | None, storage: Callable[[], Storage]) -> None:
        self._redis, self._storage = redis, storage
        self._listed: dict[tuple[str, Feed], deque[Segment]] = {}

    def page(self, job_id: str, feed: Feed, cursor: int) -> list[Entry]:
        """Some of the entries after `cursor`, in order. None means that the reader has caught up."""
        entries: list[Entry] = []
        if self._redis is not None:
            key = keys.feed(feed, job_id)
            present, found = self._redis.pipeline().exists(key).xrange(key, f"0-{cursor + 1}", count=_PAGE).execute()
            entries = [(_number(entry), entry[1][b"d"]) for entry in found]
            if present and (not entries or entries[0][0] == cursor + 1):
                return entries
        # A listing lasts for as long as the reader goes straight through it.
        ahead = self._listed.pop((job_id, feed), None)
        if not ahead or ahead[0][0] != cursor + 1:
            ahead = deque(segment for segment in _segments(self._storage(), job_id, feed) if segment[1] > cursor)
        if not ahead:
            return entries  # If there are any, storage has lost what lies between.
        first, _, key = ahead.popleft()
        self._listed[job_id, feed] = ahead
        return list(enumerate(self._storage().get(key).splitlines(), first))[max(0, cursor + 1 - first) :]


def roll_over(redis: Any, targets: list[Storage], job_id: str, feed: Feed) -> None:
    """Copy what is new to storage, then drop what had been copied before from Redis."""
    key = keys.feed(feed, job_id)
    done = int(redis.hget(keys.cursors(job_id), feed) or 0)
    more = True
    while more:
        entries, more = _next_segment(redis, key, done)
        if not entries:
            return
        first, done = _number(entries[0]), _number(entries[-1])
        body = b"".join(fields[b"d"] + b"\n" for _, fields in entries)
        for storage in targets:
            storage.put(layout.job(job_id, feed, f"{first:012d}-{done:012d}{_SUFFIX}"), body)
        # The newest segment stays, so that followers who are a moment behind need not read storage.
        redis.pipeline().hset(keys.cursors(job_id), feed, done).xtrim(
            key, minid=f"0-{first}", approximate=False
        ).execute()


def drop_orphans(redis: Any, targets: list[Storage], job_id: str, feed: Feed) -> None:
    """Delete segments whose numbers a Redis that lost its last writes has given to other entries."""
    server, cursors = redis.info("server")["run_id"], keys.cursors(job_id)
    checked, done = redis.hmget(cursors, "server", feed)
    if checked != str(server).encode() and (oldest := redis.xrange(keys.feed(feed, job_id), count=1)):
        for storage in targets:
            for first, _, key in _segments(storage, job_id, feed):
                if first > int(done or 0) and first >= _number(oldest[0]):
                    storage.delete(key)
        redis.hset(cursors, "server", server)


def archived_length(storage: Storage, job_id: str, feed: Feed) -> int:
    return max((last for _, last, _ in _segments(storage, job_id, feed)), default=0)


def _next_segment(redis: Any, key: str, done: int) -> tuple[list[Any], bool]:
    entries: list[Any] = []
    size = 0
    while size < _SEGMENT_BYTES:
        page = redis.xrange(key, f"0-{(_number(entries[-1]) if entries else done) + 1}", count=_PAGE)
        entries += page
        size += sum(len(fields[b"d"]) for _, fields in page)
        if len(page) < _PAGE:
            return entries, False
    return entries, True


def _segments(storage: Storage, job_id: str, feed: Feed) -> list[Segment]:
    folder = layout.job(job_id, feed)
    names = [name for name in storage.children(folder) if name.endswith(_SUFFIX)]
    return [(int(name[:12]), int(name[13:25]), f"{folder}/{name}") for name in names]


def _number(entry: tuple[bytes, object]) -> int:
    return int(entry[0][2:])
