"""Sending a checkpoint on this machine through a server, so that a job can start from it or a model be made of it."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlencode

from fleet.client import wire
from fleet.client.display import console
from fleet.model import layout, limits
from fleet.model.errors import SpecError
from fleet.store.checkpoints import manifests, restoring, starting_points, uploaded
from fleet.store.checkpoints.uploaded import UploadedFile
from fleet.store.objects import transfers
from fleet.store.objects.storage import open_storage
from fleet.system import files, key_files
from fleet.system.server_requests import Server

_SILENCE_S = 3600.0
"""The server answers only when it has passed the whole file on to storage."""


def store(server: Server, start_from: str) -> str:
    """Return the path of the copy. Files that an earlier try has stored are not sent again."""
    path = starting_points.resolve(None, open_storage(layout.split_start(start_from)[0]), start_from)
    restoring.verify_in_place(path)
    listed, located = _list(Path(path)), manifests.locate(path)
    metrics = json.dumps(located[1]["metrics"] if located else {})
    digest = hashlib.sha256(json.dumps([listed, metrics]).encode()).hexdigest()[:32]
    upload = uploaded.of_user(server.session["roots"][0], server.session["user"], digest)
    present = set(server.call("files/keys", wire.dumps({"location": upload.path})))
    if wanted := [file for file in listed if file.path not in present]:
        console.say(f"uploading {limits.size(sum(file.size for file in wanted))} of {path}")
        transfers.in_parallel(lambda file: _send(server, digest, Path(path), file), wanted, threads=4)
    hashed = [file for file in listed if file.path != layout.METADATA_FILE]
    server.call("uploads/commit", wire.dumps({"digest": digest, "files": hashed, "metrics": metrics}))
    return upload.path


def _list(folder: Path) -> list[UploadedFile]:
    names = open_storage(str(folder)).keys("")
    if len(names) > limits.UPLOADED_FILES:
        raise _over_limit(f"{folder} has {len(names):,} files", f"{limits.UPLOADED_FILES:,}")
    if secret := [name for name in names if key_files.holds_credentials(folder, name)]:
        console.say(f"leaving out {', '.join(secret[:5])}, since everyone could read the credentials there")
    try:
        sizes = {name: os.path.getsize(folder / name) for name in names if name not in secret}
        for name, size in sizes.items():
            if size > limits.UPLOADED_FILE_BYTES:
                raise _over_limit(f"{folder / name} is {limits.size(size)}", limits.size(limits.UPLOADED_FILE_BYTES))
        return transfers.in_parallel(lambda name: UploadedFile(name, sizes[name], files.sha256(folder / name)), sizes)
    except OSError as error:
        raise SpecError(f"cannot read {error.filename}: {error.strerror}") from None


def _over_limit(found: str, limit: str) -> SpecError:
    return SpecError(f"{found}, and a server takes {limit}; ask an admin to serve its place with --storage-root")


def _send(server: Server, digest: str, folder: Path, file: UploadedFile) -> None:
    def pieces() -> Iterator[bytes]:
        """Exactly as many bytes as were announced. If the file has changed, the server refuses them."""
        try:
            with open(folder / file.path, "rb") as source:
                for start in range(0, file.size, limits.MIB):
                    count = min(limits.MIB, file.size - start)
                    yield source.read(count).ljust(count, b"\0")
        except OSError as error:
            raise SpecError(f"cannot read {folder / file.path}: {error.strerror}") from None

    query = urlencode({"digest": digest, "path": file.path, "sha256": file.sha256}, errors="surrogateescape")
    server.request("PUT", f"uploads?{query}", pieces, {"Content-Length": str(file.size)}, silence_s=_SILENCE_S)
