"""The differences that a comparison of two runs has found."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

from fleet.system import terminal


@dataclass(frozen=True)
class Difference:
    name: str
    text: str
    """How it differs, as the rest of a sentence that begins with its name."""
    is_tensor: bool = False
    is_real: bool = False
    """It is a tensor of floating-point numbers, as weights are."""


@dataclass
class Findings:
    differences: dict[str, Difference] = field(default_factory=dict)
    """The first for each name, earliest first."""
    compared: set[str] = field(default_factory=set)
    """The names of what was compared. A metric counts only if a resumed attempt has reported it."""
    exempt: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The names of what differs and is exempt, by the reason."""

    def add(self, difference: Difference) -> None:
        self.differences.setdefault(difference.name, difference)

    def excuse(self, names: set[str], reason: str) -> None:
        self.compared -= names
        for name in names & self.differences.keys():
            del self.differences[name]
            self.exempt[reason].add(name)


def are_equal(first: object, second: object) -> bool:
    """NaN equals NaN."""
    return first == second or _text(first) == _text(second)


def instead(found: object, expected: object) -> str:
    return f"is {terminal.cut(_text(found), 60)} instead of {terminal.cut(_text(expected), 60)}"


def _text(value: object) -> str:
    return json.dumps(value, default=repr)
