"""Records in a `Decision` that a job or a node has changed, and adds to a job's log, warnings and results."""

from fleet.core import index
from fleet.model.commands import AppendLog, AppendResult, Decision
from fleet.model.jobs import Job
from fleet.model.nodes import Node
from fleet.model.result_rows import Row
from fleet.model.state import State

_WARNINGS_KEPT = 10


def mark_dirty(state: State, out: Decision, job: Job) -> None:
    """Have the job stored with this decision, and advanced by the tick that ends this batch."""
    out.jobs[job.id] = job
    state.due[job.id] = out.now


def reindex(state: State, out: Decision, job: Job) -> None:
    """As `mark_dirty`, for a change that the index must show before the job is advanced."""
    index.of(state).sync(job, out.now)
    mark_dirty(state, out, job)


def mark_node_dirty(state: State, out: Decision, node: Node) -> None:
    out.nodes[node.info.name] = node
    index.of(state).node_changed(node.info.name)


def set_reason(out: Decision, job: Job, reason: str) -> None:
    if job.reason != reason:
        job.reason = reason
        out.jobs[job.id] = job


def log(out: Decision, job: Job, text: str) -> None:
    out.writes.append(AppendLog(job.id, text))


def warn(out: Decision, job: Job, text: str) -> None:
    """Write a warning to the job's log, and keep it in the job's status."""
    job.warnings = [*job.warnings, text][-_WARNINGS_KEPT:]
    out.writes.append(AppendLog(job.id, text, warning=True))


def warn_once(out: Decision, job: Job, text: str) -> None:
    if text not in job.warnings:
        warn(out, job, text)


def clear_warnings(out: Decision, job: Job, opening: str) -> None:
    """Remove the warnings that begin with `opening` from the job's status."""
    if any(text.startswith(opening) for text in job.warnings):
        job.warnings = [text for text in job.warnings if not text.startswith(opening)]
        out.jobs[job.id] = job


def add_row(out: Decision, job: Job, row: Row) -> None:
    out.writes.append(AppendResult(job.id, row))
