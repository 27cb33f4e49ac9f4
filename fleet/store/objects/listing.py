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
    """A probe or an unfinished upload, which a writer that died may have left behind."""

    kind: Literal["probe", "upload"]
    key: str
    size: int
    modified: float
    delete: Callable[[], None]
