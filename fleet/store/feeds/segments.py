"""Reading a job's feeds across Redis and storage, and moving their old entries from Redis to segments in storage.

Entries are numbered 1, 2, 3... (stream ids 0-1, 0-2...), so a reader's cursor is one number, and a gap tells the reader
to look in storage. Each entry is a JSON list of rows. A segment holds one entry on each line.
"""

import functools
import json
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from fleet.model import layout, limits
from fleet.model.errors import MissingObjectError
from fleet.model.layout import Feed
from fleet.store.documents import Document
from fleet.store.objects.storage import Storage
from fleet.store.redis import keys

_PAGE = 64
_TRIES = 4
_LEAST_WEIGHT = 64 * limits.KIB
"""A segment counts for at least this size towards compaction, since each request costs about as much as these bytes."""
_SEGMENT_BYTES = 8 * limits.MIB
_SUFFIX = ".v1.jsonl"

Entry = tuple[int, bytes]
Segment = tuple[int, int, str]
"""The numbers of a segment's first and last entries, and its key."""


def note_row(time: float, text: str, warning: bool = False) -> Document:
    """A log row that holds a message from Fleet itself."""
    return {"time": time, "stream": "warning" if warning else "fleet", "lines": text.split("\n")}


def field_pattern(name: bytes, value: bytes) -> re.Pattern[bytes]:
    """Finds a field in unparsed JSON, whatever the spacing and the order of fields. `value` is a regular expression.

    Searching is much faster than parsing. Text inside a JSON string never matches, because its quotes are escaped.
    """
    return re.compile(rb'"%b"\s*:\s*%b' % (name, value))


def rows_of(entry: bytes, rank: int | None = None) -> list[Document]:
    """Parse an entry. With `rank`, an entry that has no row from that rank is not parsed, and gives no rows."""
    return json.loads(entry) if rank is None or _rank_pattern(rank).search(entry) else []


@functools.lru_cache(maxsize=64)
def _rank_pattern(rank: int) -> re.Pattern[bytes]:
    return field_pattern(b"rank", rb"%d\b" % rank)


class Reader:
    def __init__(self, redis: Any | None, storage: Callable[[], Storage]) -> None:
        self._redis, self._storage = redis, storage
        self._listed: dict[tuple[str, Feed], deque[Segment]] = {}

    def page(self, job_id: str, feed: Feed, cursor: int, listing_start: int = 0) -> list[Entry]:
        """The next entries after `cursor`, in order. An empty list means that the reader has caught up.

        Segments that start before `listing_start` are not listed.
        """
        entries: list[Entry] = []
        if self._redis is not None:
            key = keys.feed(feed, job_id)
            present, found = self._redis.pipeline().exists(key).xrange(key, f"0-{cursor + 1}", count=_PAGE).execute()
            entries = [(_number(entry), entry[1][b"d"]) for entry in found]
            if present and (not entries or entries[0][0] == cursor + 1):
                return entries
        # A listing is reused while the reader goes through it in order, unless compaction has removed a segment.
        ahead = self._listed.pop((job_id, feed), None)
        for tries_left in reversed(range(_TRIES)):
            if not ahead or ahead[0][0] != cursor + 1:
                ahead = deque(
                    each for each in segments(self._storage(), job_id, feed, listing_start) if each[1] > cursor
                )
            if ahead and ahead[0][0] > cursor + 1 and tries_left == _TRIES - 1:
                ahead = None  # A listing is not atomic: it can miss both a merged segment and its parts.
            elif ahead:
                try:
                    stored = read(self._storage(), ahead.popleft())
                except MissingObjectError:
                    if not tries_left:
                        raise
                    ahead = None
                else:
                    self._listed[job_id, feed] = ahead
                    return [entry for entry in stored if entry[0] > cursor]
            else:
                break
        return entries  # If Redis has later entries, storage has lost the ones between.


def recent(redis: Any | None, job_id: str, feed: Feed, before: int | None) -> Iterator[Entry]:
    """The entries that Redis still has, newest first."""
    key, count = keys.feed(feed, job_id), 2
    while redis is not None and (
        found := redis.xrevrange(key, "+" if before is None else f"0-{before - 1}", count=count)
    ):
        yield from ((_number(entry), entry[1][b"d"]) for entry in found)
        before, count = _number(found[-1]), min(2 * count, _PAGE)


def read(storage: Storage, segment: Segment) -> list[Entry]:
    return list(enumerate(storage.get(segment[2]).removesuffix(b"\n").split(b"\n"), segment[0]))


def segment_key(job_id: str, feed: Feed, first: int, last: int) -> str:
    return layout.job(job_id, feed, f"{first:012d}-{last:012d}{_SUFFIX}")


def segments(storage: Storage, job_id: str, feed: Feed, listing_start: int = 0) -> list[Segment]:
    """List the feed's segments that start at entry `listing_start` or later."""
    folder = layout.job(job_id, feed)
    names = (
        storage.keys_after(folder, f"{listing_start:012d}", sys.maxsize) if listing_start else storage.children(folder)
    )
    return [(int(name[:12]), int(name[13:25]), f"{folder}/{name}") for name in names if name.endswith(_SUFFIX)]


def roll_over(redis: Any, targets: list[Storage], job_id: str, feed: Feed, *, compactable: bool = True) -> None:
    """Copy new entries to storage, and trim older ones from Redis. A sweep's journal is not `compactable`."""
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
            storage.put(segment_key(job_id, feed, first, done), body)
        # The newest segment stays, so that followers who are a moment behind need not read storage.
        pipeline = redis.pipeline().hset(keys.cursors(job_id), feed, done)
        if compactable:
            pipeline.hincrby(keys.UNCOMPACTED, f"{feed}/{job_id}", max(len(body), _LEAST_WEIGHT))
        pipeline.xtrim(key, minid=f"0-{first}", approximate=False).execute()


def drop_orphans(redis: Any, targets: list[Storage], job_id: str, feed: Feed) -> None:
    """After a failover that lost writes, delete the segments whose entry numbers Redis has reused."""
    server, cursors = redis.info("server")["run_id"], keys.cursors(job_id)
    checked, done = redis.hmget(cursors, "server", feed)
    if checked != str(server).encode() and (oldest := redis.xrange(keys.feed(feed, job_id), count=1)):
        for storage in targets:
            for first, _, key in segments(storage, job_id, feed):
                if first > int(done or 0) and first >= _number(oldest[0]):
                    storage.delete(key)
        redis.hset(cursors, "server", server)


def archived_length(storage: Storage, job_id: str, feed: Feed) -> int:
    return max((last for _, last, _ in segments(storage, job_id, feed)), default=0)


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


def _number(entry: tuple[bytes, object]) -> int:
    return int(entry[0][2:])
