"""Asking a running job for torch.profiler traces, and fetching those that a job has stored."""

import os
from collections.abc import Iterable
from pathlib import Path

from fleet.client.backend import Backend
from fleet.client.follow import follow
from fleet.model import limits
from fleet.model.errors import FleetError, SpecError
from fleet.model.records import AttemptRecord, JobRecord
from fleet.store.documents import Document
from fleet.store.objects.storage import open_storage
from fleet.store.objects.transfers import in_parallel


def take(backend: Backend, record: JobRecord, steps: int, rank: int | None, timeout_s: float | None) -> list[Document]:
    """Trace the next steps, and return a row for each rank that has a trace. The job's log says why any has none."""
    job_id, attempt = record["id"], record["attempts"][-1] if record["attempts"] else None
    if isinstance(steps, bool) or not isinstance(steps, int) or not 1 <= steps <= limits.TRACE_STEPS:
        raise SpecError(f"a trace takes a count of steps, from 1 to {limits.TRACE_STEPS} (got {steps!r})")
    if attempt is None or attempt["ended_at"] is not None:
        raise FleetError(
            f"job {job_id} has no running ranks to trace (it is {record['state']}); "
            "to trace a job from its start, submit it with trace_steps"
        )
    request = _request_trace(backend, record, attempt, steps, rank)
    training = {number for number, each in enumerate(attempt["ranks"]) if not each["helper"]}
    wanted = training if rank is None else {rank}
    answers: dict[int, Document] = {}
    try:
        for update in follow(backend, job_id, ["profile"], timeout_s):
            rows = update.rows.get("profile", [])
            answers |= {row["rank"]: row for row in rows if row.get("request") == request}
            awaited = wanted - answers.keys()
            # A rank's answer comes before its exit, so one that has gone owes none once the feed has been read.
            if not awaited or not (rows or update.trouble or awaited & _running_ranks(update.record, attempt)):
                break
    except TimeoutError:
        raise TimeoutError(
            f"rank {min(wanted - answers.keys())} of job {job_id} has not finished {steps} more steps of a torch "
            f"optimizer in {timeout_s:g} s; if it does, `fleet profile {job_id} --traces FOLDER` fetches the trace"
        ) from None
    if traced := [answers[each] for each in sorted(answers) if answers[each]["key"]]:
        return traced
    why = answers[min(wanted)]["problem"] if min(wanted) in answers else "it ended first"
    raise FleetError(f"rank {min(wanted)} of job {job_id} has no trace: {why}")


def fetch(record: JobRecord, rows: Iterable[Document], folder: str | os.PathLike[str]) -> list[str]:
    home, target = open_storage(record["home"]), Path(folder).absolute()
    paths = {row["key"]: target / row["key"].rpartition("/")[2] for row in rows if row.get("key")}
    if paths:
        target.mkdir(parents=True, exist_ok=True)
    in_parallel(lambda key: home.get_file(key, paths[key]), paths)
    return sorted(map(str, paths.values()))


def _running_ranks(record: JobRecord, attempt: AttemptRecord) -> set[int]:
    ranks = [placed for each in record["attempts"] if each["number"] == attempt["number"] for placed in each["ranks"]]
    return {rank for rank, placed in enumerate(ranks) if placed["state"] != "exited"}


def _request_trace(backend: Backend, record: JobRecord, attempt: AttemptRecord, steps: int, rank: int | None) -> str:
    from fleet.model.attempts import TraceRequest
    from fleet.model.events import TraceAsked

    if rank is not None and rank >= record["spec"]["workers"]:
        raise SpecError(f"rank {rank} of job {record['id']} is a helper, which cannot be traced")
    if rank is not None and rank >= (size := len(attempt["ranks"])):
        raise SpecError(f"job {record['id']} has no rank {rank} now; its last is {size - 1}")
    request = TraceRequest(os.urandom(8).hex(), steps, rank)
    backend.request(TraceAsked(record["id"], attempt["number"], request))
    return request.id
