"""What a listing of storage returns, from a bucket or from a folder."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

PROBE = re.compile(r"\.probe-[0-9a-f]{16}")
"""Matches the key of the temporary object that `storage.check` writes."""


class Stat(NamedTuple):
    size: int
    modified: float
    etag: str = ""


class Leftover(NamedTuple):
    """What a writer that died has left."""

    kind: Literal["probe", "upload"]
    key: str
    size: int
    modified: float
    delete: Callable[[], None]
