"""Parsing stored JSON and checking its format version, without the cost of importing the model's validators."""

import json
from typing import TYPE_CHECKING, Any

from fleet.model.errors import FormatError, MissingObjectError

if TYPE_CHECKING:
    from fleet.store.objects.storage import Storage

VERSION = 1

Document = dict[str, Any]


class DamagedError(FormatError):
    """The bytes are not a document of any version."""


def parse(data: bytes, what: str) -> Document:
    try:
        document: Document = json.loads(data)
        version = int(document["version"])
    except (ValueError, TypeError, KeyError):
        raise DamagedError(f"{what} is damaged: it is not a versioned JSON object") from None
    check_version(version, VERSION, what)
    return document


def read_if_intact(storage: "Storage", key: str) -> Document | None:
    """None if the document is missing or damaged. One of a newer version still raises."""
    try:
        return parse(storage.get(key), f"{storage.url.rstrip('/')}/{key}")
    except (MissingObjectError, DamagedError):
        return None


def check_version(version: int, newest: int, what: object) -> None:
    if version > newest:
        raise FormatError(f"{what} has format version {version}, and this Fleet reads version {newest}; upgrade Fleet")
