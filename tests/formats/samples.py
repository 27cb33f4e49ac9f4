"""An instance of each stored class with every field filled in, for the events and states that a short run misses."""

import dataclasses
import types
import typing

from fleet.model import codec, events
from fleet.model.jobs import Plan
from fleet.model.spec import JobSpec
from fleet.store.tasks.outbox import Reply

DOCUMENTS = {"plan": Plan, "reply": Reply}


def lines():
    """Each begins with a key of `DOCUMENTS`, or is an event."""
    documents = [b"%s %s" % (name.encode(), codec.encode(_sample(kind))) for name, kind in DOCUMENTS.items()]
    return documents + [codec.encode_event(_sample(kind)) for kind in events.STORED_NAMES]


def _sample(kind):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is JobSpec:
        return JobSpec(command=["train.py"])
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return kind(**{field.name: _sample(hints[field.name]) for field in dataclasses.fields(kind) if field.init})
    if origin is typing.Literal:
        return arguments[-1]
    if origin in (typing.Union, types.UnionType):
        return _sample(arguments[0])
    if origin is dict:
        return {_sample(arguments[0]): _sample(arguments[1])}
    if origin in (list, set, frozenset, tuple):
        return origin(_sample(each) for each in arguments if each is not ...)
    return {str: "text", int: 1, float: 0.5, bool: True}[kind]
