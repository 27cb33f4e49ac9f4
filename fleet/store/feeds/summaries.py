"""A long feed's summary, which spares readers from reading it all: an index of its segments, and its main contents.

For a log, those are Fleet's own latest messages (`story`) and the count of earlier ones (`untold`). For results, they
are the curves, the ranks' usage and the last report. A summary covers the feed up to its `cursor`, and readers add
later entries. It can always be rebuilt from the feed, so one that is missing, damaged or of another version is treated
as empty.
"""

import contextlib
import json
from collections.abc import Iterable

from fleet.model import layout, limits
from fleet.model.errors import FormatError, MissingObjectError
from fleet.model.layout import Feed
from fleet.store import documents
from fleet.store.documents import Document
from fleet.store.feeds.curves import Curves
from fleet.store.feeds.segments import Entry, field_pattern
from fleet.store.objects.storage import Storage

_USAGE_KEPT = 4096
_NOTE = field_pattern(b"stream", b'"(?:fleet|warning)"')


def empty(feed: Feed) -> Document:
    """Each row of `segments` has a segment's first and last entries, its size, and a hexadecimal mask of its ranks."""
    contents: dict[Feed, Document] = {
        "log": {"story": [], "untold": 0},
        "results": {"curves": Curves(), "usage": [], "last": None},
    }
    return {"version": 1, "cursor": 0, "segments": [], **contents.get(feed, {})}


def load(storage: Storage, job_id: str, feed: Feed) -> Document:
    with contextlib.suppress(MissingObjectError, FormatError):
        summary = documents.parse(storage.get(layout.summary(job_id, feed)), "a summary")
        return {**summary, "curves": Curves(summary["curves"])} if "curves" in summary else summary
    return empty(feed)


def save(storage: Storage, job_id: str, feed: Feed, summary: Document) -> None:
    data = json.dumps(summary, separators=(",", ":"), default=Curves.stored)
    storage.put(layout.summary(job_id, feed), data.encode())


def listing_start(summary: Document) -> int:
    """The entry from which to list segments. None that goes past the cursor starts earlier, even after compaction."""
    return int(summary["segments"][-1][0]) if summary["segments"] else 0


def add(summary: Document, entries: Iterable[Entry]) -> None:
    for summary["cursor"], data in entries:
        if "curves" in summary:
            _add_results(summary, json.loads(data))
        elif "story" in summary and _NOTE.search(data):
            notes = summary["story"] + [row for row in json.loads(data) if row["stream"] in ("fleet", "warning")]
            summary["story"] = notes[-limits.STORY_LINES :]
            summary["untold"] += len(notes) - len(summary["story"])


def has_all_usage(summary: Document, attempt: int) -> bool:
    return len(summary["usage"]) < _USAGE_KEPT or bool(summary["usage"][0]["attempt"] < attempt)


def _add_results(summary: Document, rows: list[Document]) -> None:
    for row in rows:
        summary["curves"].add(row)
        if row["kind"] == "usage":
            summary["usage"].append(row)
        elif row["kind"] == "report" and row["rank"] == 0:
            summary["last"] = row
    del summary["usage"][:-_USAGE_KEPT]
