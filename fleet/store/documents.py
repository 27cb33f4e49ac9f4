"""Parsing stored JSON and checking its format version, without the cost of importing the model's validators."""

import json
from typing import Any

from fleet.model.errors import FormatError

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
    if version > VERSION:
        raise FormatError(f"{what} has format version {version}, and this Fleet reads version {VERSION}; upgrade Fleet")
    return document
