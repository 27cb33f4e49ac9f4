"""The rights with which this process reads its credentials for storage. Importing this does not load botocore."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

_rights: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext


def read_with(rights: Callable[[], AbstractContextManager[object]]) -> None:
    """From now on, load and refresh credentials inside `rights()`, in whichever thread needs them."""
    global _rights
    _rights = rights


def reading() -> AbstractContextManager[object]:
    return _rights()
