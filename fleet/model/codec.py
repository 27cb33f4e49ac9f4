"""Encodes events and records as JSON, for Redis and storage. An event also carries a version and its stored name."""

import functools
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter

from fleet.model.errors import FormatError
from fleet.model.events import STORED_NAMES, Event
from fleet.model.jobs import Job, Plan

T = TypeVar("T")

_EVENT_VERSION = b"1"
_EVENTS: dict[bytes, type[Event]] = {name.encode(): kind for kind, name in STORED_NAMES.items()}


@functools.cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def prepare() -> None:
    """Build every validator now, in a process that is about to be forked many times."""
    for kind in (Job, *_EVENTS.values()):
        _adapter(kind)


def encode(value: object) -> bytes:
    kind: type = type(value)
    return _adapter(kind).dump_json(value)


def decode(kind: type[T], data: bytes) -> T:
    return cast(T, _adapter(cast(type, kind)).validate_json(data))


def from_document(kind: type[T], document: object) -> T:
    return cast(T, _adapter(cast(type, kind)).validate_python(document))


def encode_record(job: Job) -> bytes:
    return _adapter(Job).dump_json(job, exclude={"checkpoints"})


def encode_plan(plan: Plan) -> bytes:
    """Leaves out fields at their defaults, since a worker of an earlier release refuses a key that it does not know."""
    return _adapter(Plan).dump_json(plan, exclude_defaults=True)


def encode_event(event: Event) -> bytes:
    return b" ".join((_EVENT_VERSION, STORED_NAMES[type(event)].encode(), encode(event)))


def decode_event(data: bytes) -> Event:
    version, name, body = data.split(b" ", 2)
    if version != _EVENT_VERSION or name not in _EVENTS:
        raise FormatError(f"event {name[:80]!r} has version {version[:20]!r}; upgrade the coordinator")
    return decode(_EVENTS[name], body)
