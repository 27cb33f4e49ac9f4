"""The Celery events that describe a rank as a task. Workers send them, and Flower corrects them from jobs' records."""

from typing import Any

from fleet.model.attempts import Attempt
from fleet.model.failures import Failure
from fleet.model.spec import JobSpec
from fleet.store.jobs import names
from fleet.store.redis import broker

Fields = dict[str, Any]


def identity(job_id: str, spec: JobSpec, attempt: Attempt, rank: int) -> Fields:
    """There are only two names, since Flower makes Prometheus series for each. The rest is shown as arguments."""
    node, is_driver = attempt.ranks[rank].node, attempt.role == "driver"
    name = names.of_spec(spec.model_dump(include={"name": True, "command": True, "sweep": True, "trial": {"name"}}))
    place = {} if is_driver else {"attempt": attempt.number, "rank": rank}
    return {
        "uuid": broker.task_id(attempt.token, rank),
        "name": "fleet.driver" if is_driver else broker.RANK_TASK,
        "hostname": broker.worker_name(node),
        "args": "()",
        "kwargs": repr({"job": job_id, "name": name, **place, "node": node}),
        "fleet": [job_id, attempt.token, rank],
    }


def succeeded() -> Fields:
    return {"type": "task-succeeded", "result": "exit code 0"}


def revoked(why: str) -> Fields:
    return {"type": "task-revoked", "result": why}


def failed(failure: Failure) -> Fields:
    if failure.type == "Terminated" and not failure.traceback:
        return revoked("terminated")
    cause = failure.headline()
    return {"type": "task-failed", "result": cause, "exception": cause, "traceback": failure.traceback or None}
