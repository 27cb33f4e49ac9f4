"""A backend's arguments and results as JSON, for the server's API. Bytes are in base64.

Results are converted by their methods' annotations. A command that only reads must not wait for pydantic.
"""

import base64
import dataclasses
import functools
import inspect
import json
import types
import typing
from collections.abc import Callable
from typing import Any

from fleet.client.backend import Backend

OWN_TO_CLIENT = frozenset({"info", "connect", "user", "kept_source"})
"""The methods that a client answers by itself."""
METHODS = tuple(name for name in dir(Backend) if not name.startswith("_") and name not in OWN_TO_CLIENT)


_signature = functools.cache(inspect.signature)


def named_arguments(method: str, arguments: tuple[object, ...], options: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a call of one of the backend's methods was given, by name."""
    _, *given = _signature(getattr(Backend, method)).bind(None, *arguments, **options).arguments.items()
    return dict(given)


def dumps(value: object) -> bytes:
    return json.dumps(value, default=_plain, separators=(",", ":")).encode()


def result_to_json(function: Callable[..., Any], value: object) -> bytes:
    return dumps(_converted(function.__annotations__["return"], value, outgoing=True))


def result_from_json(function: Callable[..., Any], value: object) -> Any:
    return _converted(function.__annotations__["return"], value, outgoing=False)


def _plain(value: Any) -> object:
    if isinstance(value, bytes):
        return base64.urlsafe_b64encode(value).decode()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"a {type(value).__name__} cannot be sent to a server")


def _converted(kind: Any, value: Any, *, outgoing: bool) -> Any:
    """Bytes, tuples and named tuples are all that JSON lacks. A named tuple travels as an object."""
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if value is None:
        return None
    if kind is bytes:
        return value if outgoing else base64.urlsafe_b64decode(value)
    if fields := getattr(kind, "_fields", None):
        given = value._asdict() if outgoing else value
        converted = {name: _converted(kind.__annotations__[name], given[name], outgoing=outgoing) for name in fields}
        return converted if outgoing else kind(**converted)
    if origin is tuple:
        return tuple(_converted(each, item, outgoing=outgoing) for each, item in zip(members, value, strict=True))
    if origin is list:
        return [_converted(members[0], item, outgoing=outgoing) for item in value]
    if origin is dict and members[1] is not Any:
        return {key: _converted(members[1], item, outgoing=outgoing) for key, item in value.items()}
    if origin in (types.UnionType, typing.Union):
        return _converted(members[0], value, outgoing=outgoing)
    return value
