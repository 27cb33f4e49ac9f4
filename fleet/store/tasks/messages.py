"""Parses a message from the queue `fleet`. Anyone may have written it, so no bytes make `read` raise."""

import base64
import bz2
import contextlib
import hashlib
import json
import lzma
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from kombu import compression

from fleet.model import credentials, limits
from fleet.model.errors import FleetError, SpecError
from fleet.model.layout import is_id
from fleet.model.spec import JobSpec
from fleet.model.tasks import Task
from fleet.store.documents import Document
from fleet.store.redis.keys import CANCEL_TASK, SUBMIT_TASK, UNLOCK_TASK
from fleet.store.tasks import canvas, specs

_BODY_BYTES = 64 * limits.MIB
"""Well above every limit on a message's parts, so that a refusal can still reach the tasks that were to follow."""
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "application/x-gzip": zlib.decompressobj,
    "application/x-bz2": bz2.BZ2Decompressor,
    "application/x-lzma": lzma.LZMADecompressor,
}
_IDS = [re.compile(rb'"%s"\s*:\s*("(?:[^"\\]|\\.){1,1200}")' % key) for key in (b"correlation_id", b"id")]


@dataclass
class Message:
    raw: bytes
    task: Task
    id: str = ""
    """The task's id, which becomes its job's."""
    spec: JobSpec | None = None
    previous: bytes | None = None
    """The JSON of the value that a chain or a chord has put before the spec."""
    makes_job: bool = True
    """False for Celery's `chord_unlock` and for `fleet.cancel`, even if they are refused."""
    target: str | None = None
    """The job that a `fleet.cancel` task names."""
    members: str | None = None
    """For `chord_unlock`, the JSON of the results to wait for. The chord's body is the task's callback."""
    refusal: str = ""
    """Why the message is refused, if it is."""


def read(raw: bytes) -> Message | None:
    """Returns None if the message has no task id that a job could have."""
    message = Message(raw, Task(_digest(raw)))
    try:
        _parse(message)
    except Exception as error:
        message.refusal = reason(error)
    return message if message.id else None


def decode_body(envelope: Document) -> Any:
    """The JSON in one of kombu's envelopes."""
    return json.loads(_body(envelope["body"], _part(envelope, "headers"), _part(envelope, "properties")))


def reason(error: BaseException) -> str:
    """Text that can be stored, whatever the error quotes."""
    text = str(error) if isinstance(error, FleetError) else f"it cannot be made a job ({type(error).__name__}: {error})"
    return text[:2000].encode(errors="backslashreplace").decode()


def _parse(message: Message) -> None:
    """Fill in as much as can be read before any error, so that a refusal reaches whoever waits for the task."""
    headers, arguments, embedded = _open(message)
    message.makes_job = headers.get("task") not in (CANCEL_TASK, UNLOCK_TASK)
    followers, refusal = canvas.accept(message.id, embedded)
    group, index = _first_id(headers.get("group")), headers.get("group_index")
    message.task = replace(
        message.task,
        spec_digest=_digest(json.dumps(arguments[-1:], sort_keys=True).encode()),
        canvas=json.dumps(followers),
        group=group,
        group_index=index if type(index) is int and 0 <= index < 2**31 else None,
        chords=sorted(filter(is_id, canvas.chords(followers) | ({group} if group and "chord" in followers else set()))),
        root_id=_first_id(headers.get("root_id")),
        parent_id=_first_id(headers.get("parent_id")),
        ignore_result=headers.get("ignore_result") is True,
    )
    if refusal:
        raise SpecError(refusal)
    message.task = replace(message.task, eta=_moment(headers, "eta"), expires=_moment(headers, "expires"))
    if headers.get("task") == UNLOCK_TASK:
        message.members = json.dumps(arguments)
        message.task = replace(message.task, ignore_result=True)
    elif headers.get("task") == CANCEL_TASK:
        message.target = _target(message.task, arguments)
    elif headers.get("task") == SUBMIT_TASK:
        _read_submission(message, headers, arguments)
    else:
        name = str(headers.get("task"))[:100]
        raise SpecError(f"this queue takes the task {SUBMIT_TASK!r} or {CANCEL_TASK!r}, not {name!r}")


def _open(message: Message) -> tuple[Document, list[Any], Document]:
    """Set the message's id, and return its headers, its arguments and the signatures that are to follow it."""
    try:
        envelope = json.loads(message.raw)
    except (ValueError, RecursionError) as error:
        for found in filter(None, (pattern.search(message.raw) for pattern in _IDS)):
            with contextlib.suppress(ValueError):
                message.id = _first_id(message.id, json.loads(found[1])) or ""
        raise SpecError(f"the message is not JSON that can be read ({error})") from None
    headers, properties = _part(envelope, "headers"), _part(envelope, "properties")
    message.id = _first_id(headers.get("id"), properties.get("correlation_id")) or ""
    message.task = replace(message.task, reply_to=_first_id(properties.get("reply_to")))
    if envelope.get("content-type") != "application/json":
        raise SpecError(f"the message is {str(envelope.get('content-type'))[:100]}; send it with serializer='json'")
    try:
        body = decode_body(envelope)
        if "task" not in headers:  # Celery's protocol 1 keeps everything in the body.
            message.id = _first_id(body.get("id"), message.id) or ""
            headers = {**body, "group": body.get("group") or body.get("taskset")}
            body = body.get("args"), body.get("kwargs"), body
        if headers.get("task") == UNLOCK_TASK:
            return headers, list(body[1]["result"]), {"callbacks": [body[0][1]]}
        keywords = body[1] or {}
        arguments = [*(body[0] or []), *([keywords] if "command" in keywords else keywords.values())]
        if headers.get("task") == SUBMIT_TASK and arguments and isinstance(arguments[-1], str):
            arguments[-1] = json.loads(arguments[-1])
        return headers, arguments, dict(body[2] or {}) if len(body) > 2 else {}
    except Exception as error:
        raise SpecError(f"the message is not a Celery task with a JSON spec ({error})") from None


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


def _read_submission(message: Message, headers: Document, arguments: list[Any]) -> None:
    if not 1 <= len(arguments) <= 2:
        raise SpecError(
            f"{SUBMIT_TASK} takes one argument, the spec, which a chain's previous result may come before (got "
            f"{len(arguments)})"
        )
    if len(json.dumps(arguments[-1])) > 16 * limits.SPEC_BYTES:  # Too much to validate, however it is escaped.
        raise SpecError(f"the spec is over the limit of {limits.size(limits.SPEC_BYTES)}; pass large values in a file")
    spec = specs.parse(arguments[-1], arguments[:-1], message.task.parent_id, headers.get("timelimit") or ())
    if len(arguments) == 2:
        message.previous = json.dumps(arguments[0]).encode()
        if len(message.previous) > limits.PREVIOUS_BYTES:
            raise SpecError(
                f"the previous step's result is {limits.size(len(message.previous))}, over the limit of "
                f"{limits.size(limits.PREVIOUS_BYTES)}; make the signature immutable, or reduce it in a task first"
            )
        credentials.check_spec({}, {"the previous step's result": arguments[0]})
        spec = spec.model_copy(update={"previous": hashlib.sha256(message.previous).hexdigest()})
    message.spec = spec


def _target(task: Task, arguments: list[Any]) -> str:
    if task.eta or task.expires:
        raise SpecError(f"{CANCEL_TASK} takes effect at once, so it cannot have an eta, a countdown or an expiry")
    if not (len(arguments) == 1 and is_id(arguments[0])):
        raise SpecError(f"{CANCEL_TASK} takes one argument, a job's id; in a chain, make its signature immutable")
    return str(arguments[0])


def _moment(headers: Document, name: str) -> float | None:
    if not headers.get(name):
        return None
    try:
        moment = datetime.fromisoformat(headers[name])
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).astimezone(UTC).timestamp()
    except (ValueError, TypeError, OverflowError):
        raise SpecError(f"{name} is not a time in ISO 8601 (got {repr(headers[name])[:60]})") from None


def _part(envelope: Document, key: str) -> Document:
    return part if isinstance(part := envelope.get(key), dict) else {}


def _first_id(*values: Any) -> str | None:
    return next(filter(is_id, values), None)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
