"""A job's two feeds, its log and its results: a Redis stream whose old entries move to storage.

Entries are numbered 1, 2, 3... (stream ids 0-1, 0-2...), so a reader's cursor is one number, and a gap
tells it to look in storage. Each entry is a JSON list of rows. A segment in storage holds one entry a line.
"""

import json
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


def note_row(time: float, text: str, warning: bool = False) -> Document:
    return {"time": time, "stream": "warning" if warning else "fleet", "lines": text.split("\n")}


def read(
    redis: Any | None, storage: Callable[[], Storage], job_id: str, feed: Feed, cursor: int
) -> tuple[list[Document], int]:
    """The next rows after `cursor`, and the new cursor. No rows means that the reader has caught up."""
    if redis is not None:
        key = keys.feed(feed, job_id)
        present, entries = redis.pipeline().exists(key).xrange(key, f"0-{cursor + 1}", count=_PAGE).execute()
        if present and (not entries or _number(entries[0]) == cursor + 1):
            return _rows([fields[b"d"] for _, fields in entries]), cursor + len(entries)
    else:
        entries = []
    for first, last, key in _segments(storage(), job_id, feed):
        if last > cursor:
            return _rows(storage().get(key).splitlines()[max(0, cursor + 1 - first) :]), last
    # Storage has lost what lies between, so go on from what Redis has.
    return _rows([fields[b"d"] for _, fields in entries]), _number(entries[-1]) if entries else cursor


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


def _segments(storage: Storage, job_id: str, feed: Feed) -> list[tuple[int, int, str]]:
    folder = layout.job(job_id, feed)
    names = [name for name in storage.children(folder) if name.endswith(_SUFFIX)]
    return [(int(name[:12]), int(name[13:25]), f"{folder}/{name}") for name in names]


def _number(entry: tuple[bytes, object]) -> int:
    return int(entry[0][2:])


def _rows(entries: list[bytes]) -> list[Document]:
    return [row for entry in entries for row in json.loads(entry)]
