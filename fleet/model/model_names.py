"""How a named model is written: NAME@VERSION."""

import re

from fleet.model import limits
from fleet.model.errors import SpecError

_NAME = re.compile(rf"\w[\w./-]{{0,{limits.MODEL_NAME_CHARS - 1}}}")
_REFERENCE = re.compile(rf"({_NAME.pattern})@([1-9][0-9]{{0,8}})")


def check(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise SpecError(
            f"a model's name is 1 to {limits.MODEL_NAME_CHARS} letters, digits and _ . / -, and begins with a letter, "
            f"a digit or _ (got {name[:120]!r})"
        )


def match(text: str) -> tuple[str, int] | None:
    """The name and the version, if the text has that form."""
    found = _REFERENCE.fullmatch(text)
    return (found[1], int(found[2])) if found else None


def split(reference: str) -> tuple[str, int]:
    if found := match(reference):
        return found
    raise SpecError(f"give a model as NAME@VERSION, such as resnet@2 (got {reference[:120]!r})")


def missing(reference: str) -> str:
    return f"there is no model {reference}; `fleet models list` lists them"
