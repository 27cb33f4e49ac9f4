"""Jobs that arrive as `fleet.submit` tasks, from any Celery client.

A Celery consumer can lose a message between taking it and acknowledging it. So messages are moved to a
second list in one step, and leave that list only once their job is recorded.
"""

import base64
import contextlib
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

_BATCH = 256
_BATCH_BYTES = 4 * limits.MIB

# Newest first. What is already in the second list, from a batch that was cut short, is dealt with before any more.
_NEXT = """
if redis.call('EXISTS', KEYS[1]) == 0 then
    local count, bytes = tonumber(ARGV[1]), tonumber(ARGV[2])
    for i = 2, #KEYS do
        while count > 0 and bytes > 0 do
            local message = redis.call('LMOVE', KEYS[i], KEYS[1], 'RIGHT', 'LEFT')
            if not message then break end
            count, bytes = count - 1, bytes - #message
        end
    end
end
return redis.call('LRANGE', KEYS[1], 0, -1)
"""


class Intake(threading.Thread):
    def __init__(self, client: Any, storage: Storage, over: threading.Event) -> None:
        super().__init__(name="intake", daemon=True)
        self._redis, self._storage, self._over = client, storage, over

    def run(self) -> None:
        take = self._redis.register_script(_NEXT)
        while not self._over.is_set():
            try:
                if messages := take([keys.INTAKE, keys.SUBMIT_QUEUE, *_PRIORITY_QUEUES], [_BATCH, _BATCH_BYTES])[::-1]:
                    self._accept(messages)
                    pipeline = self._redis.pipeline(transaction=False)
                    for message in messages:
                        pipeline.lrem(keys.INTAKE, -1, message)
                    pipeline.execute()
                else:
                    # Moving the queue's tail onto itself waits for a message without taking it.
                    self._redis.blmove(keys.SUBMIT_QUEUE, keys.SUBMIT_QUEUE, 1, "RIGHT", "RIGHT")
            except (redis.RedisError, StorageError) as error:
                log.warning("could not take a submission; retrying", error=str(error))
                self._over.wait(1)

    def _accept(self, messages: list[bytes]) -> None:
        """In order. Neighbours that stand alone are stored together."""
        envelopes: dict[str, dict[str, Any]] = {}
        for job_id, envelope in filter(None, map(_opened, messages)):
            envelopes.setdefault(job_id, envelope)
        together: dict[str, JobSpec] = {}
        for job_id in inbox.unknown(self._redis, self._storage, list(envelopes)):
            with contextlib.suppress(FleetError):
                if inbox.stands_alone(spec := _spec(envelopes[job_id])):
                    together[job_id] = spec
                    continue
            self._several(together, envelopes)
            together = {}
            self._one(job_id, envelopes[job_id])
        self._several(together, envelopes)

    def _several(self, specs: dict[str, JobSpec], envelopes: dict[str, dict[str, Any]]) -> None:
        try:
            if specs:
                inbox.submit_all(self._redis, self._storage, specs)
        except FleetError:
            for job_id in specs:  # To find out which are at fault.
                self._one(job_id, envelopes[job_id])

    def _one(self, job_id: str, envelope: dict[str, Any]) -> None:
        try:
            inbox.submit(self._redis, self._storage, job_id, _spec(envelope))
        except FleetError as error:
            if isinstance(error, StorageError) and error.transient and self._storage.url in str(error):
                raise
            inbox.reject(self._redis, self._storage, job_id, str(error))


def _opened(message: bytes) -> tuple[str, dict[str, Any]] | None:
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        envelope = json.loads(message)
        job_id = envelope["headers"].get("id") or envelope["properties"]["correlation_id"]
        if job_id.isprintable() and 0 < len(job_id) <= limits.ID_LENGTH:
            return job_id, envelope
    log.error("dropped a queue message that has no usable task id", message=repr(message[:100]))
    return None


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
