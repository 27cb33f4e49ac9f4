"""Adds up the history's reserved time by user and project."""

import contextlib
from collections import defaultdict
from typing import Any

from fleet.model.errors import JobNotFoundError
from fleet.model.job_query import JobQuery
from fleet.store.documents import Document
from fleet.store.jobs import catalog, reserved_time, search
from fleet.store.jobs.history import History
from fleet.store.jobs.reserved_time import ReservedTime
from fleet.store.objects.storage import Storage
from fleet.store.objects.transfers import in_parallel

_HOUR_S = 3600


def by_user_and_project(redis: Any | None, storage: Storage, since: float) -> list[Document]:
    """Of the jobs that had not ended by `since`. The most GPU hours come first."""
    history = History(redis, lambda: storage)

    def read_time(entry: Document) -> None:
        with contextlib.suppress(JobNotFoundError, ValueError):  # It has been removed, or its journal is damaged.
            entry["reserved"] = reserved_time.of_job(history, history.record(entry["job"]["id"]))

    found = [
        each for each in search.matching(redis, storage, JobQuery()) if (each["job"]["finished_at"] or since) >= since
    ]
    in_parallel(read_time, [each for each in found if "reserved" not in each], catalog.THREADS)
    groups = defaultdict(list)
    for each in found:
        groups[each["job"]["owner"], each["job"]["project"]].append(each.get("reserved", {}))
    rows = [
        {"owner": owner, "project": project, "jobs": len(times), **_figures(reserved_time.total(times))}
        for (owner, project), times in groups.items()
    ]
    return sorted(rows, key=lambda row: (-row["gpu_hours"], -row["cpu_hours"]))


def _figures(seconds: ReservedTime) -> Document:
    """Goodput is that of the GPUs or, where none were reserved, of the CPUs."""
    gpu, cpu = ([seconds.get(f"{name}/{fate}", 0) for fate in ("kept", "lost", "open")] for name in ("GPU", "CPU"))
    kept, lost, _ = gpu if any(gpu) else cpu
    goodput = kept / (kept + lost) if kept or lost else None
    return {"gpu_hours": sum(gpu) / _HOUR_S, "cpu_hours": sum(cpu) / _HOUR_S, "goodput": goodput}
