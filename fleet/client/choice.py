"""Choosing one checkpoint of a job, or of a sweep's trials."""

from fleet.client.checkpoint import Checkpoint
from fleet.store import choice
from fleet.store.documents import Document


def choose(record: Document, roots: list[str], which: str) -> Checkpoint | None:
    """`which` is "latest", "best" or an id."""
    chosen = choice.choose(record, choice.read(record, roots), which)
    return Checkpoint(chosen["path"]) if chosen else None
