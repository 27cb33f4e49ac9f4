"""Named users and their roles."""

import re
from dataclasses import dataclass
from typing import Literal

from fleet.model.errors import NotAllowedError, SpecError

Role = Literal["viewer", "user", "admin"]
ROLES: tuple[Role, ...] = ("viewer", "user", "admin")
"""Each can do all that the one before it can."""

NAME = r"[A-Za-z0-9_][A-Za-z0-9_.@+-]{0,99}"


@dataclass(frozen=True)
class Caller:
    """Whom a call to a backend is made for."""

    name: str | None
    """None for a job that has no owner, such as one from the queue."""
    role: Role
    via: str = ""
    """The client's address, or the job that makes the call."""

    def require(self, role: Role, action: str) -> None:
        if ROLES.index(self.role) < ROLES.index(role):
            needed = "an admin" if role == "admin" else "a user or an admin"
            raise NotAllowedError(f"only {needed} may {action}, and this call has a {self.role}'s rights")

    def owns(self, owner: str | None) -> bool:
        return self.role == "admin" or owner == self.name

    def require_owner(self, owner: str | None, what: str) -> None:
        if not self.owns(owner):
            whose = f"belongs to {owner}; ask its owner, or an admin" if owner else "has no owner; ask an admin"
            raise NotAllowedError(f"{what} {whose}")


def check_name(name: str) -> None:
    if not re.fullmatch(NAME, name):
        raise SpecError(f"a user's name is 1 to 100 letters, digits and _ . @ + - (got {name[:120]!r})")
