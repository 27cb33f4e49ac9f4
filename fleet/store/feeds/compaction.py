"""Compacting a feed in storage: merging its small segments, and bringing its summary up to date.

A segment is deleted only after a larger one that contains it has been stored. So a crash, or two compactions at once,
can leave an entry in two segments, which readers allow for, but can never lose one.
"""

from fleet.model import limits
from fleet.model.layout import Feed
from fleet.store.documents import Document
from fleet.store.feeds import segments, summaries
from fleet.store.feeds.segments import Entry, Segment
from fleet.store.objects.storage import Storage
from fleet.store.objects.transfers import in_parallel

_MERGED_BYTES = 1 * limits.MIB
_PARALLEL_READS = 8
_RANK = segments.field_pattern(b"rank", b"([0-9]+)")


def compact(storage: Storage, job_id: str, feed: Feed) -> None:
    summary = summaries.load(storage, job_id, feed)
    table, listed = summary["segments"], segments.segments(storage, job_id, feed, summaries.listing_start(summary))
    if not any(last > summary["cursor"] for _, last, _ in listed):
        return
    # If the last merged segment is still small, as in a slow feed, merge the new entries into it.
    reached = table.pop()[0] - 1 if table and table[-1][2] < _MERGED_BYTES else summary["cursor"]
    run: list[Entry] = []
    size, stored = 0, {segment[:2] for segment in listed}
    for start in range(0, len(listed), _PARALLEL_READS):
        wanted = [segment for segment in listed[start : start + _PARALLEL_READS] if segment[1] > reached]
        for found in in_parallel(lambda segment: segments.read(storage, segment), wanted):
            if not (entries := [entry for entry in found if entry[0] > reached]):
                continue
            if run and (entries[0][0] != reached + 1 or size >= _MERGED_BYTES):
                table.append(_merge(storage, job_id, feed, run, stored))
                run, size = [], 0
            summaries.add(summary, [entry for entry in entries if entry[0] > summary["cursor"]])
            run += entries
            size, reached = size + sum(len(data) for _, data in entries), entries[-1][0]
    table.append(_merge(storage, job_id, feed, run, stored))
    summaries.save(storage, job_id, feed, summary)
    in_parallel(storage.delete, [segment[2] for segment in listed if _is_redundant(segment, summary)])


def _merge(storage: Storage, job_id: str, feed: Feed, run: list[Entry], stored: set[tuple[int, int]]) -> list[object]:
    """Store consecutive entries as one segment, and return its row for the summary's `segments`."""
    first, last, body = run[0][0], run[-1][0], b"".join(data + b"\n" for _, data in run)
    if (first, last) not in stored:
        storage.put(segments.segment_key(job_id, feed, first, last), body)
    ranks = sum(1 << int(rank) for rank in set(_RANK.findall(body))) if feed == "log" else 0
    return [first, last, len(body), f"{ranks:x}"]


def _is_redundant(segment: Segment, summary: Document) -> bool:
    first, last, _ = segment
    for start, end, *_ in reversed(summary["segments"]):
        if start <= first:
            return bool(last <= end and (start, end) != (first, last))
    return False
