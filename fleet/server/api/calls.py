"""Turns an annotated function into a route: POST, with its arguments as a JSON object, and its result as JSON."""

import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import FastAPI, Response
from pydantic import AfterValidator, ConfigDict, Field, PlainValidator, create_model

from fleet.client import permissions, wire
from fleet.client.backend import Cursor
from fleet.model import limits
from fleet.model.events import Prioritized, Requested, TraceAsked

_NAMED_LATE = {kind.__name__: kind for kind in (Prioritized, Requested, TraceAsked)}
_Count = Annotated[int, Field(ge=0, le=2**53)]
_Seconds = Annotated[float, Field(ge=0, le=2**40)]
_BOUNDED: dict[object, object] = {
    int: _Count,
    int | None: _Count | None,
    float: _Seconds,
    float | None: _Seconds | None,
}


def _within_feeds(cursor: Cursor) -> Cursor:
    if not all(0 <= entry <= 2**53 for entry in cursor.entries.values()):
        raise ValueError("an entry's number should be 0 or more")
    return cursor


def _any_text(value: object) -> str:
    """A file's name need not be UTF-8, and pydantic's own check of a text would refuse such a one."""
    if not isinstance(value, str):
        raise ValueError("should be text")
    return value


_BY_NAME = {
    "location": Annotated[str, PlainValidator(_any_text, json_schema_input_type=str)],
    "cursor": Annotated[Cursor, AfterValidator(_within_feeds)],
    "wait_s": Annotated[float, Field(ge=0, le=limits.LONGEST_WAIT_S)],
    "rank": Annotated[int, Field(ge=0, lt=2 * limits.WORKERS)] | None,
    "metrics": Annotated[str, Field(max_length=limits.REQUEST_BYTES)],
    "count": Annotated[int, Field(ge=1, le=2**31)],
}
CONFIG = ConfigDict(extra="forbid", str_max_length=4_096, val_json_bytes="base64", allow_inf_nan=False)


def add(app: FastAPI, route: str, declared: Callable[..., Any], call: Callable[..., Any]) -> None:
    """`declared` gives the signature, the description and the permission, which `call` must enforce."""
    hints = typing.get_type_hints(declared, localns=_NAMED_LATE, include_extras=True)
    fields: dict[str, Any] = {
        name: (_checked(name, hints[name]), ... if each.default is each.empty else each.default)
        for name, each in inspect.signature(declared).parameters.items()
        if name != "self"
    }
    model = create_model(f"{route.replace('/', '_')}_arguments", __config__=CONFIG, **fields)

    def endpoint(arguments: model) -> Response:  # type: ignore[valid-type]
        return Response(wire.result_to_json(declared, call(**dict(arguments))), media_type="application/json")

    returned = inspect.formatannotation(declared.__annotations__["return"])
    description = f"{inspect.getdoc(declared) or ''}\n\nNeeds: {permissions.of(declared).level}.".strip()
    app.post(f"/v1/{route}", name=route, description=description, response_description=returned)(endpoint)


def _checked(name: str, kind: object) -> object:
    if name == "rank" and kind is int:
        return typing.get_args(_BY_NAME[name])[0]
    return _BY_NAME.get(name) or _BOUNDED.get(kind, kind)
