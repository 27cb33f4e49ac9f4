"""Lets a process that has dropped its privileges regain them to read S3 credentials. It does not import botocore."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

_privileges: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext


def read_with(privileges: Callable[[], AbstractContextManager[object]]) -> None:
    """From now on, load and refresh credentials inside the context `privileges()`, in whichever thread needs them."""
    global _privileges
    _privileges = privileges


def reading() -> AbstractContextManager[object]:
    return _privileges()
