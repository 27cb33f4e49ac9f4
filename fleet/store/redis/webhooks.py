"""The message that the webhook gets when a job ends, and the Redis stream in which it waits to be sent."""

import hashlib
import json

from fleet.model.jobs import Job
from fleet.model.spec import DOCTOR
from fleet.store.redis import keys
from fleet.store.redis.transactions import Operation

KEPT = 10_000
"""The most messages that wait. Beyond that, the oldest are dropped."""

# Chat services read markup in `text`, and a job's name must not make a link or call a whole channel.
_ESCAPE_MARKUP = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@\u200b", "[": "[\u200b", "]": "]\u200b"})


def queued(job: Job) -> list[Operation]:
    """The operations that queue a finished job's message, for the commit that stores the job. Trials send none."""
    if job.finished_at is None or (job.spec and (job.spec.trial or job.spec.project == DOCTOR)):
        return []
    return [("XADD", keys.WEBHOOKS, "MAXLEN", KEPT, "*", "d", json.dumps(_message(job)))]


def _message(job: Job) -> dict[str, object]:
    spec, error, reason = job.spec, job.error, job.reason[:1000]
    kind, name = "sweep" if spec and spec.sweep else "job", spec and spec.name
    text = f"Fleet {kind} {f'{name} ({job.id})' if name else job.id} {job.state}"
    if error:
        text += f": {reason}"
    return {
        "version": 1,
        "event": "job.ended",
        "id": hashlib.sha256(f"{job.id} {job.submitted_at}".encode()).hexdigest()[:32],
        "text": text.translate(_ESCAPE_MARKUP),
        "job": {
            "id": job.id,
            "name": name,
            "kind": kind,
            "state": job.state,
            "reason": reason,
            "pool": spec and spec.pool,
            "project": spec and spec.project,
            "attempts": job.attempts[-1].number if job.attempts else 0,
            "submitted_at": job.submitted_at,
            "finished_at": job.finished_at,
            "path": job.root,
            "error": error and {"type": error.type[:200], "rank": error.rank, "node": error.node},
        },
    }
