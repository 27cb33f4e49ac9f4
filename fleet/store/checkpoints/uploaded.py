"""Checkpoints that users have uploaded from their own machines through a server, to start from or to keep as models."""

import json
import re
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fleet.model import layout, limits
from fleet.model.errors import SpecError
from fleet.store.checkpoints import manifests
from fleet.store.objects.listing import Stat
from fleet.store.objects.storage import Storage, open_storage
from fleet.system import files

FOLDER = "checkpoint"
_MAKER = "upload"
_ID = re.compile(rf"{_MAKER}-[0-9a-f]{{32}}\.0\.000000")


class UploadedFile(NamedTuple):
    path: str
    size: int
    sha256: str


class Upload(NamedTuple):
    root: Storage
    id: str

    @property
    def slot(self) -> str:
        return layout.join(self.root.url, layout.slot(self.id))

    @property
    def path(self) -> str:
        return layout.join(self.slot, FOLDER)


def of_user(fleet_storage: str, user: str, digest: str) -> Upload:
    """The digest is of the contents, so a folder is uploaded once, and a named run sees the same start each time."""
    if not _ID.fullmatch(checkpoint_id := layout.checkpoint_id(f"{_MAKER}-{digest}", 0, 0)):
        raise SpecError(f"an upload's digest is 32 hex digits (got {digest[:60]!r})")
    return Upload(open_storage(layout.join(fleet_storage, layout.UPLOADS, layout.segment(user))), checkpoint_id)


def commit(upload: Upload, listed: Sequence[UploadedFile], metrics: str) -> None:
    """Write the manifest, if every file has arrived. `metrics` is a JSON object."""
    try:
        for file in listed:
            files.check_relative(file.path)
        if not (isinstance(json.loads(metrics), dict) and 0 < len(listed) <= limits.UPLOADED_FILES):
            raise ValueError(f"it should have from 1 to {limits.UPLOADED_FILES} files, and an object of metrics")
    except (RecursionError, ValueError) as error:
        raise SpecError(f"the upload is not a checkpoint: {error}") from None
    from fleet.model import codec
    from fleet.model.checkpoints import File, Manifest

    stored = [File(*file, key=f"{FOLDER}/{file.path}") for file in listed]
    manifest = codec.encode(Manifest(upload.id, 0, "", 0, 0, FOLDER, metrics, [0], stored, time.time()))
    if problem := manifests.find_damage(upload.root, document := json.loads(manifest)):
        raise SpecError(f"the upload is not whole: {problem}; repeat the command")
    upload.root.put(layout.manifest(upload.id), json.dumps(document).encode())


def stored(storage: Storage) -> Iterator[tuple[Upload, list[Stat]]]:
    """Every user's uploads, whole or not, with their files and manifests."""
    found: dict[tuple[str, str], list[Stat]] = {}
    for key, stat in storage.describe_folder(layout.UPLOADS).items():
        if match := re.match(rf"([^/]+)/(?:checkpoints|manifests)/({_ID.pattern})(?:/|\.json$)", key):
            found.setdefault((match[1], match[2]), []).append(stat)
    for (user, checkpoint_id), stats in found.items():
        yield Upload(open_storage(layout.join(storage.url, layout.UPLOADS, user)), checkpoint_id), stats
