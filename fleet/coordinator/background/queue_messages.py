"""Parses a `fleet.submit` task from the queue. Anyone may have written it, so no bytes make `read` raise."""

import base64
import bz2
import contextlib
import json
import lzma
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from kombu import compression

from fleet.model import codec, limits
from fleet.model.errors import FleetError, SpecError
from fleet.model.events import Submitted
from fleet.model.jobs import Job
from fleet.model.spec import JobSpec, parse_spec
from fleet.store.redis.broker import SUBMIT_TASK
from fleet.system.settings import absolute

_BODY_BYTES = 16 * limits.SPEC_BYTES
"""Room for the largest spec, however its sender has escaped and indented it."""
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "application/x-gzip": zlib.decompressobj,
    "application/x-bz2": bz2.BZ2Decompressor,
    "application/x-lzma": lzma.LZMADecompressor,
}
_IDS = [re.compile(rb'"%s"\s*:\s*("(?:[^"\\]|\\.){1,1200}")' % key) for key in (b"correlation_id", b"id")]


@dataclass(frozen=True)
class Message:
    raw: bytes
    job_id: str
    spec: JobSpec | None
    refusal: str = ""
    """Why the message is refused, if `spec` is None."""


def read(raw: bytes) -> Message | None:
    """Returns None if the message has no task id that a job could have."""
    ids: list[object] = []
    spec, refusal = None, ""
    try:
        spec = _spec(*_task(raw, ids))
    except Exception as error:
        refusal = reason(error)
    job_id = next((each for each in ids if isinstance(each, str) and _is_usable(each)), None)
    return Message(raw, job_id, spec, refusal) if job_id else None


def reason(error: BaseException) -> str:
    """Text that can be stored, whatever the error quotes."""
    text = str(error) if isinstance(error, FleetError) else f"it cannot be made a job ({type(error).__name__}: {error})"
    return text[:2000].encode(errors="backslashreplace").decode()


def _is_usable(job_id: str) -> bool:
    return job_id.isprintable() and 0 < len(job_id) <= limits.ID_LENGTH


def _task(raw: bytes, ids: list[object]) -> tuple[dict[str, Any], list[Any]]:
    """The task's headers and arguments. Ids are added to `ids` as they come to light, the best first."""
    try:
        envelope = json.loads(raw)
    except (ValueError, RecursionError) as error:
        for found in filter(None, (pattern.search(raw) for pattern in _IDS)):
            with contextlib.suppress(ValueError):
                ids.append(json.loads(found[1]))
        raise SpecError(f"the message is not JSON that can be read ({error})") from None
    headers, properties = (
        part if isinstance(part := envelope.get(key), dict) else {} for key in ("headers", "properties")
    )
    ids += [headers.get("id"), properties.get("correlation_id")]
    if envelope.get("content-type") != "application/json":
        raise SpecError(f"the message is {str(envelope.get('content-type'))[:100]}; send it with serializer='json'")
    try:
        body = json.loads(_body(envelope["body"], headers, properties))
        if "task" not in headers:  # Celery's protocol 1 keeps everything in the body.
            ids.insert(0, body.get("id"))
            headers, body = body, (body.get("args"), body.get("kwargs"))
        arguments = [*(body[0] or []), *(body[1] or {}).values()]
        if len(arguments) == 1 and isinstance(arguments[0], str):
            arguments = [json.loads(arguments[0])]
    except Exception as error:
        raise SpecError(f"the message is not a Celery task with a JSON spec ({error})") from None
    return headers, arguments


def _body(body: Any, headers: dict[str, Any], properties: dict[str, Any]) -> Any:
    if properties.get("body_encoding") == "base64":
        body = base64.b64decode(body)
    if (method := headers.get("compression")) in _DECOMPRESSORS:
        body = _DECOMPRESSORS[method]().decompress(body, _BODY_BYTES + 1)
    elif method:
        body = compression.decompress(body, method)
    if len(body) > _BODY_BYTES:
        raise ValueError(f"its body is over {limits.size(_BODY_BYTES)}")
    return body


def _spec(headers: dict[str, Any], arguments: list[Any]) -> JobSpec:
    if headers.get("task") != SUBMIT_TASK:
        raise SpecError(f"this queue takes the task {SUBMIT_TASK!r}, not {str(headers.get('task'))[:100]!r}")
    if headers.get("eta"):
        raise SpecError("eta and countdown are not supported; send the task when the job should be queued")
    expires = headers.get("expires") and datetime.fromisoformat(headers["expires"]).astimezone(UTC)
    if expires and expires < datetime.now(UTC):
        raise SpecError(f"the task expired at {expires:%Y-%m-%d %H:%M:%S} UTC, before a coordinator took it")
    if len(arguments) != 1:
        raise SpecError(f"{SUBMIT_TASK} takes one argument, the spec (got {len(arguments)})")
    spec = parse_spec(arguments[0])
    for name in ("submitter", "trial"):
        if getattr(spec, name):
            raise SpecError(f"unknown key {name!r}")
    for name in ("working_dir", "storage_path", "start_from"):
        location = getattr(spec, name)
        if location and ("://" in location or location.startswith("/")):
            spec = spec.model_copy(update={name: absolute(location)})
        elif location and name != "start_from":  # That one may name a job.
            raise SpecError(f"{name} must be an absolute path on the queue (got {location!r})")
    # Some values can be written and not read back, such as those that are nested very deeply.
    codec.decode_event(codec.encode_event(Submitted(Job("", spec, "", "", "", 0.0))))
    return spec
