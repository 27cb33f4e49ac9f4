"""The few files that someone with no keys may write, through a server or through their job's worker."""

import hashlib
import re
from urllib.parse import unquote

from fleet.client.direct import guard
from fleet.client.direct.backend import DirectBackend
from fleet.model import layout
from fleet.model.errors import NotAllowedError, SpecError
from fleet.store.objects.roots import Roots
from fleet.store.objects.storage import open_storage

_BY_DIGEST = re.compile(r"blobs/([0-9a-f]{64})|packs/([0-9a-f]{64})\.zip")
_METADATA = re.compile(rf"(.*)/checkpoints/{layout.CHECKPOINT_ID.pattern}/[^/]+/{re.escape(layout.METADATA_FILE)}")


def write(backend: DirectBackend, guarded: guard.Guard, roots: Roots, location: str, data: bytes) -> None:
    """Store a blob or a pack under its SHA-256, or the metadata of one of the caller's checkpoints."""
    guard.caller().require("user", "store files")
    root, key = roots.split(location)
    if root == roots.fleet_storage and (named := _BY_DIGEST.fullmatch(key)):
        if hashlib.sha256(data).hexdigest() != (named[1] or named[2]):
            raise SpecError(f"what was sent for {key} has another SHA-256")
        open_storage(root).put(key, data)
        return
    with guarded.recording("write", location):
        _require_own_metadata(backend, location)
        open_storage(root).put(key, data)


def _require_own_metadata(backend: DirectBackend, location: str) -> None:
    if (match := _METADATA.fullmatch(location)) is None:
        raise NotAllowedError(f"{location} is not among the files that a server's users and their jobs may write")
    root, job_id = match[1], unquote(match[2])
    if f"{root}/".startswith(layout.join(backend.storage_url(), layout.MODELS, "")):
        raise NotAllowedError("a model cannot be changed through a server; set a checkpoint's metadata, and add that")
    # A trial's root is a folder in its sweep's home.
    record = backend.get(job_id, root.rpartition("/jobs/")[0] or root)
    guard.caller().require_owner(record.get("owner"), f"job {job_id}")
    if record["root"] != root:
        raise NotAllowedError(f"{location} is not one of the files of job {job_id}")
