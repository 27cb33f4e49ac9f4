"""Choosing one checkpoint of a job, or of a sweep's trials."""

from fleet.client.checkpoint import Checkpoint
from fleet.store.checkpoints import selection
from fleet.store.documents import Document


def choose(record: Document, roots: list[str], which: str) -> Checkpoint | None:
    """`which` is "latest", "best" or an id."""
    chosen = selection.choose(record, selection.read(record, roots), which)
    return Checkpoint(chosen["path"]) if chosen else None
