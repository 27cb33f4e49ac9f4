"""The metrics of a validation that came after its checkpoint, as in a program on Determined's Core API.

A manifest never changes, so they are an object of their own in the checkpoint's slot, and are deleted with it.
"""

import json

from fleet.model import layout
from fleet.store import documents
from fleet.store.documents import Document
from fleet.store.objects.storage import Storage


def put(root: Storage, checkpoint_id: str, metrics: str) -> None:
    """`metrics` is JSON text."""
    root.put(_key(checkpoint_id), json.dumps({"version": 1, "metrics": metrics}).encode())


def metrics_of(root: Storage, manifest: Document) -> Document:
    """The metrics of a manifest as it is stored, with those of its validation if that came later."""
    saved: Document = json.loads(manifest["metrics"])
    if not (saved.get("interim") and (late := documents.read_if_intact(root, _key(manifest["id"])))):
        return saved
    del saved["interim"]
    return {**saved, **json.loads(late["metrics"])}


def _key(checkpoint_id: str) -> str:
    return f"{layout.slot(checkpoint_id)}/.validation/metrics.json"
