"""Importing a checkpoint's copy of some code, although this process may have other modules of the same names."""

import contextlib
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def modules_from(location: Path, tops: Collection[str]) -> Iterator[None]:
    """For a while, the top-level modules `tops` come from this folder or archive."""

    def take_out() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}

    theirs = take_out()
    sys.path.insert(0, str(location))
    try:
        yield
    finally:
        sys.path.remove(str(location))
        take_out()
        sys.modules.update(theirs)
