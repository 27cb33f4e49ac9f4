"""How a `Backend` method declares who may call it. `fleet.client.direct.guard` enforces it."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
Level = Literal["viewer", "user", "owner", "admin"]


class Permission(NamedTuple):
    level: Level
    """The least role. "owner" is the user who owns the method's `job_id`, or any admin."""
    action: str | None
    """What the call does, for refusals and for the audit log, which omits a call that has none.

    It is formatted with the call's arguments. The first argument is the action's subject.
    """


def needs(level: Level, action: str | None = None) -> Callable[[F], F]:
    def mark(method: F) -> F:
        vars(method)["permission"] = Permission(level, action)
        return method

    return mark


def of(method: Callable[..., Any]) -> Permission:
    """A method that declares nothing only reads."""
    return getattr(method, "permission", Permission("viewer", None))
