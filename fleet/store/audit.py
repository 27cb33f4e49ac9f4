"""The record of who did what, as a capped stream in Redis."""

import json
from collections.abc import Iterator
from typing import Any

import structlog

from fleet.model import limits
from fleet.model.users import Caller
from fleet.store.documents import Document
from fleet.store.redis import keys

_PAGE = 1_000
_TEXT_CHARS = 500


def add(redis: Any, caller: Caller, action: str, subject: str, error: str | None = None) -> None:
    """A service also writes the entry to its own log."""
    entry = {"user": caller.name, "via": caller.via, "action": action[:_TEXT_CHARS], "subject": subject[:_TEXT_CHARS]}
    entry["error"] = error and error[:_TEXT_CHARS]
    redis.xadd(keys.AUDIT, {"d": json.dumps(entry)}, maxlen=limits.AUDITED_ACTIONS)
    if structlog.is_configured():
        structlog.get_logger().info("action", **entry)


def newest_first(redis: Any) -> Iterator[Document]:
    before = b"+"
    while page := redis.xrevrange(keys.AUDIT, before, count=_PAGE):
        for number, fields in page:
            yield {"time": int(number.partition(b"-")[0]) / 1000, **json.loads(fields[b"d"])}
        before = b"(" + page[-1][0]
