"""How long a job has held its CPUs and GPUs, and how much of that work was kept, as its record shows."""

import contextlib
import time
from collections import Counter
from typing import Any

from fleet.model import resources
from fleet.model.errors import JobNotFoundError
from fleet.store.documents import Document
from fleet.store.jobs.history import FINISHED, History, is_sweep
from fleet.store.objects.transfers import in_parallel

ReservedTime = dict[str, float]
"""Seconds by RESOURCE/FATE, such as "GPU/kept". The other fates are "lost", and "open" in a running attempt."""


def of_job(history: History, record: Document) -> ReservedTime:
    """A sweep's is that of the trials which it launched."""
    return total([_of_record(each) for each in _members(history, record) if each])


def if_settled(history: History, record: Document) -> ReservedTime | None:
    """None if the time may yet change. Storage can have a sweep's final record before it has its trials'."""
    members = _members(history, record)
    settled = [each for each in members if each and each["state"] in FINISHED]
    return total(list(map(_of_record, settled))) if len(settled) == len(members) else None


def _members(history: History, record: Document) -> list[Document | None]:
    def trial(job_id: str) -> Document | None:
        with contextlib.suppress(JobNotFoundError):
            return history.record(job_id)
        return None

    return in_parallel(trial, history.trial_roots(record, [record["id"]])) if is_sweep(record) else [record]


def total(parts: list[ReservedTime]) -> ReservedTime:
    added: Counter[str] = Counter()
    for part in parts:
        added.update(part)
    return dict(added)


def _of_record(record: Document) -> ReservedTime:
    stopped_by_sweep = (record.get("steering") or {}).get("halt") == "stop"
    return total([_of_attempt(attempt, stopped_by_sweep) for attempt in record["attempts"]])


def _of_attempt(attempt: dict[str, Any], stopped_by_sweep: bool) -> ReservedTime:
    """The rule is that of the coordinator's `fleet_reserved_seconds_total`."""
    ranks, start, end = attempt["ranks"], attempt["started_at"], attempt["ended_at"]
    whole = not any(rank["interrupted"] for rank in ranks if not rank.get("helper"))
    done = (whole or stopped_by_sweep) and not (attempt["failures"] or attempt.get("storage_error"))
    safe_until = end if end and done else attempt.get("saved_at") or start
    spans = {"kept": safe_until - start, "lost" if end else "open": (end or time.time()) - safe_until}
    found: ReservedTime = {}
    for resource in (resources.CPU, resources.GPU):
        held = sum(rank["resources"].get(resource, 0) for rank in ranks) / resources.UNIT
        if size := attempt.get("size"):  # An old attempt lists only its first ranks.
            held *= size / len(ranks)
        found |= {f"{resource}/{fate}": round(held * span, 3) for fate, span in spans.items() if held and span > 0}
    return found
