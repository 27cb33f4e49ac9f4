"""Keeps the events that this coordinator cannot act on, so that none is discarded unread.

An event that a newer Fleet wrote stays in Redis, and each new leader tries it again. The latest malformed entries are
kept in another list, for an operator to inspect.
"""

import contextlib
import json
from collections.abc import Container
from typing import Any, NamedTuple

import structlog
from pydantic import ValidationError

from fleet.model import codec, events
from fleet.model.errors import FormatError
from fleet.store.redis import keys
from fleet.store.redis.transactions import Operation

log = structlog.get_logger()

_GARBAGE_KEPT, _GARBAGE_BYTES = 100, 16 * 1024
_SIGNS_OF_NEWER = ("extra_forbidden", "literal_error")


class Received(NamedTuple):
    event: events.Event
    entry: bytes | None = None
    """The event's bytes in the inbox, or None if the coordinator made the event itself."""


class DeadLetters:
    """A new one is made each time that the state is loaded."""

    def __init__(self, client: Any, unreadable: dict[str, str], failing_entries: Container[bytes]) -> None:
        """`unreadable` has the jobs that could not be loaded. `failing_entries` made the core raise."""
        self._redis, self._unreadable, self._failing_entries = client, unreadable, failing_entries
        self._earlier: list[bytes] = client.lrange(keys.UNREADABLE_EVENTS, 0, -1)
        self._count = len(self._earlier)
        self.held = set(unreadable)
        """Jobs whose events must wait, because an earlier event of the same job is waiting."""
        self._taken: list[bytes] = []
        self._kept: list[bytes] = []
        self._garbage: list[bytes] = []

    def read(self, entries: list[bytes], jobs: Container[str]) -> list[Received]:
        """The events to act on. The first call also gives those that an earlier leader had kept."""
        earlier, self._earlier, found = self._earlier, [], []
        for number, entry in enumerate((*earlier, *entries)):
            event, keep = self._read(entry, jobs)
            if event:
                found.append(Received(event, entry))
            elif not keep:
                self._garbage.append(entry[:_GARBAGE_BYTES])
            if number < len(earlier):
                if not keep:
                    self._taken.append(entry)
            elif keep:
                self._kept.append(entry)
        return found

    def take_changes(self) -> list[Operation]:
        """The changes to both lists, for the commit that removes the same entries from the inbox."""
        changes: list[Operation] = [("LREM", keys.UNREADABLE_EVENTS, 1, entry) for entry in self._taken]
        if self._kept:
            changes.append(("RPUSH", keys.UNREADABLE_EVENTS, *self._kept))
            if not self._count:
                log.warning("kept an event for a coordinator that can read it", begins=repr(self._kept[0][:60]))
        if self._garbage:
            changes.append(("RPUSH", keys.INVALID_EVENTS, *self._garbage[-_GARBAGE_KEPT:]))
            changes.append(("LTRIM", keys.INVALID_EVENTS, -_GARBAGE_KEPT, -1))
            log.error("set aside events that cannot be read", count=len(self._garbage), list=keys.INVALID_EVENTS)
        self._count += len(self._kept)
        self._taken, self._kept, self._garbage = [], [], []
        return changes

    def problem(self) -> str:
        self._count = self._count and self._redis.llen(keys.UNREADABLE_EVENTS)
        found = []
        if self._unreadable:
            names = ", ".join(sorted(self._unreadable)[:5])
            found.append(f"it cannot load the records of {len(self._unreadable)} jobs ({names}), which wait")
        if self._count:
            found.append(f"it keeps {self._count} events that it cannot read for a newer coordinator; upgrade it")
        return "; ".join(found)

    def _read(self, entry: bytes, jobs: Container[str]) -> tuple[events.Event | None, bool]:
        """The event if it is to be acted on, and otherwise whether to keep the entry."""
        if entry in self._failing_entries:
            return None, False
        try:
            event = codec.decode_event(entry)
        except Exception as error:
            return None, self._is_newer(entry, error)
        job_id = event.job.id if isinstance(event, events.Submitted) else getattr(event, "job_id", None)
        # A user can still stop a job that is held.
        if job_id in self.held and not (isinstance(event, events.Requested) and job_id in jobs):
            return None, True
        return event, False

    def _is_newer(self, entry: bytes, error: Exception) -> bool:
        if isinstance(error, ValidationError):
            if not any(each["type"] in _SIGNS_OF_NEWER for each in error.errors()):
                return False
        elif not isinstance(error, FormatError):
            return False
        version, name, body = entry.split(b" ", 2)
        if not (version.isdigit() and name.isalnum()):
            return False
        # A known kind of event holds up its job's later ones: an exit that overtook a failure would look a success.
        if name.decode() in events.STORED_NAMES.values():
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                fields = json.loads(body)
                self.held.add(fields.get("job_id") or fields["job"]["id"])
        return True
