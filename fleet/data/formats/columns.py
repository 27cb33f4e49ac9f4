"""What the formats' blocks have in common."""

import hashlib
from collections.abc import Collection, Sequence

from fleet.model.errors import DataError

PATH = "path"


def pick(names: Sequence[str] | None, available: Sequence[str], where: str) -> list[str]:
    if names is None:
        return list(available)
    if unknown := set(names).difference(available):
        raise DataError(f"{where} has no column {min(unknown)!r}; its columns are {list(available)}")
    return list(names)


def check_unique(names: Sequence[str], where: str, fix: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise DataError(f"{where}: two columns are named {name!r}; {fix}")
        seen.add(name)


def check_path_is_free(names: Collection[str], where: str) -> None:
    if PATH in names:
        raise DataError(f"{where} already has a column {PATH!r}; rename it, or leave out include_paths")


def fingerprint(*facts: object) -> str:
    """The facts must have a repr that is the same in every process."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
