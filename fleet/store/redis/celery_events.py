"""The Celery events that describe a rank as a task. Workers send them, and Flower corrects them from jobs' records.

A job is described in the same way, so that one search finds it and its ranks.
"""

from typing import Any

from fleet.model.attempts import Attempt
from fleet.model.failures import Failure
from fleet.model.recovery import Replacement
from fleet.model.spec import JobSpec
from fleet.store.jobs import names
from fleet.store.redis import broker, keys

Fields = dict[str, Any]


def identity(job_id: str, spec: JobSpec, attempt: Attempt, rank: int, replaced: Replacement | None = None) -> Fields:
    """Of the rank's present process, or else of the one that was `replaced`.

    There are only two names, since Flower makes Prometheus series for each. The rest is shown as arguments.
    """
    node, is_driver = replaced.former_node if replaced else attempt.ranks[rank].node, attempt.role == "driver"
    parent = spec.trial.sweep if spec.trial else job_id
    place = {} if is_driver else {"attempt": attempt.number, "rank": rank}
    if generation := replaced.former_generation if replaced else attempt.generation_of(rank):
        place["generation"] = generation
    return {
        "uuid": broker.task_id(attempt.token, rank, generation),
        "name": "fleet.driver" if is_driver else broker.RANK_TASK,
        "hostname": broker.worker_name(node),
        "args": "()",
        "kwargs": repr({"job": job_id, "name": _name(spec), **place, "node": node}),
        "fleet": [job_id, attempt.token, rank],
        "parent_id": parent,
        "root_id": parent,
    }


def job_identity(job_id: str, spec: JobSpec | None) -> Fields:
    """The task's real argument is the spec, whose command, variables and params must not be shown."""
    shown = {"job": job_id, "name": _name(spec)} if spec else {"job": job_id}
    return {"uuid": job_id, "name": keys.SUBMIT_TASK, "args": "()", "kwargs": repr(shown)}


def _name(spec: JobSpec) -> str:
    return names.of_spec(spec.model_dump(include={"name": True, "command": True, "sweep": True, "trial": {"name"}}))


def succeeded() -> Fields:
    return {"type": "task-succeeded", "result": "exit code 0"}


def revoked(why: str) -> Fields:
    return {"type": "task-revoked", "result": why}


def failed(failure: Failure) -> Fields:
    if failure.type == "Terminated" and not failure.traceback:
        return revoked("terminated")
    cause = failure.headline()
    return {"type": "task-failed", "result": cause, "exception": cause, "traceback": failure.traceback or None}
