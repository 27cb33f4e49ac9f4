"""Jobs that arrive as `fleet.submit` tasks, from any Celery client.

A Celery consumer can lose a message between taking it and acknowledging it. So messages are moved to a
second list in one step, and leave that list only once their job is recorded.
"""

import base64
import json
import threading
from datetime import UTC, datetime
from typing import Any

import redis
import structlog
from kombu import compression
from kombu.transport.redis import PRIORITY_STEPS, Channel

from fleet.model import limits
from fleet.model.errors import FleetError, SpecError, StorageError
from fleet.model.spec import JobSpec, parse_spec
from fleet.store import inbox, keys
from fleet.store.broker import SUBMIT_TASK
from fleet.store.storage import Storage
from fleet.system.settings import absolute

log = structlog.get_logger()

_PRIORITY_QUEUES = [f"{keys.SUBMIT_QUEUE}{Channel.sep}{step}" for step in PRIORITY_STEPS if step]

_NEXT = """
local waiting = redis.call('LINDEX', KEYS[1], -1)
for i = 2, #KEYS do
    waiting = waiting or redis.call('LMOVE', KEYS[i], KEYS[1], 'RIGHT', 'LEFT')
end
return waiting
"""


class Intake(threading.Thread):
    def __init__(self, client: Any, storage: Storage, over: threading.Event) -> None:
        super().__init__(name="intake", daemon=True)
        self._redis, self._storage, self._over = client, storage, over

    def run(self) -> None:
        take = self._redis.register_script(_NEXT)
        while not self._over.is_set():
            try:
                if message := take(keys=[keys.INTAKE, keys.SUBMIT_QUEUE, *_PRIORITY_QUEUES]):
                    self._accept(message)
                    self._redis.lrem(keys.INTAKE, -1, message)
                else:
                    # Moving the queue's tail onto itself waits for a message without taking it.
                    self._redis.blmove(keys.SUBMIT_QUEUE, keys.SUBMIT_QUEUE, 1, "RIGHT", "RIGHT")
            except (redis.RedisError, StorageError) as error:
                log.warning("could not take a submission; retrying", error=str(error))
                self._over.wait(1)

    def _accept(self, message: bytes) -> None:
        try:
            envelope = json.loads(message)
            job_id = envelope["headers"].get("id") or envelope["properties"]["correlation_id"]
            usable = job_id.isprintable() and 0 < len(job_id) <= limits.ID_LENGTH
        except (ValueError, LookupError, TypeError, AttributeError):
            usable = False
        if not usable:
            log.error("dropped a queue message that has no usable task id", message=repr(message[:100]))
        elif not inbox.known(self._redis, self._storage, job_id):
            try:
                inbox.submit(self._redis, self._storage, job_id, _spec(envelope))
            except FleetError as error:
                if isinstance(error, StorageError) and error.transient and self._storage.url in str(error):
                    raise
                inbox.reject(self._redis, self._storage, job_id, str(error))


def _spec(envelope: dict[str, Any]) -> JobSpec:
    if envelope.get("content-type") != "application/json":
        raise SpecError(f"the message is {envelope.get('content-type')}; send it with serializer='json'")
    try:
        headers, body = envelope["headers"], envelope["body"]
        if envelope["properties"].get("body_encoding") == "base64":
            body = base64.b64decode(body)
        if "compression" in headers:
            body = compression.decompress(body, headers["compression"])
        body = json.loads(body)
        if "task" not in headers:  # Celery's protocol 1 keeps everything in the body.
            headers, body = body, (body.get("args"), body.get("kwargs"))
        arguments = [*(body[0] or []), *(body[1] or {}).values()]
        expires = headers.get("expires") and datetime.fromisoformat(headers["expires"]).astimezone(UTC)
        if len(arguments) == 1 and isinstance(arguments[0], str):
            arguments = [json.loads(arguments[0])]
    except Exception as error:
        raise SpecError(f"the message is not a Celery task with a JSON spec ({error})") from None
    if headers.get("task") != SUBMIT_TASK:
        raise SpecError(f"this queue takes the task {SUBMIT_TASK!r}, not {str(headers.get('task'))[:100]!r}")
    if headers.get("eta"):
        raise SpecError("eta and countdown are not supported; send the task when the job should be queued")
    if expires and expires < datetime.now(UTC):
        raise SpecError(f"the task expired at {expires:%Y-%m-%d %H:%M:%S} UTC, before a coordinator took it")
    if len(arguments) != 1:
        raise SpecError(f"{SUBMIT_TASK} takes one argument, the spec (got {len(arguments)})")
    spec = parse_spec(arguments[0])
    for name in ("working_dir", "storage_path", "start_from"):
        location = getattr(spec, name)
        if location and "://" not in location and not location.startswith("/"):
            raise SpecError(f"{name} must be an absolute path on the queue (got {location!r})")
        if location:
            spec = spec.model_copy(update={name: absolute(location)})
    return spec
