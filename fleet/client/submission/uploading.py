"""Sending a checkpoint on this machine through a server, so that a job can start from it or a model be made of it."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlencode

from fleet.client import wire
from fleet.client.display import console
from fleet.model import layout, limits
from fleet.model.errors import SpecError
from fleet.store.checkpoints import folder_details, manifests, plain_folders, restoring, starting_points, uploaded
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
    located, (names, details) = manifests.locate(path), plain_folders.describe(open_storage(path))
    metrics = json.dumps(located[1]["metrics"] if located else {})
    sources = {name: Path(path, name) for name in _allowed(Path(path), names)}
    with tempfile.NamedTemporaryFile() as described:
        if details and not located:
            sources[folder_details.FILE] = Path(described.name)
            sources[folder_details.FILE].write_bytes(details.encode())
        listed = _hashed(sources)
        digest = hashlib.sha256(json.dumps([listed, metrics]).encode()).hexdigest()[:32]
        upload = uploaded.of_user(server.session["roots"][0], server.session["user"], digest)
        present = set(server.call("files/keys", wire.dumps({"location": upload.path})))
        if wanted := [file for file in listed if file.path not in present]:
            console.say(f"uploading {limits.size(sum(file.size for file in wanted))} of {path}")
            transfers.in_parallel(lambda file: _send(server, digest, sources[file.path], file), wanted, threads=4)
    checked = [file for file in listed if file.path != layout.METADATA_FILE]
    server.call("uploads/commit", wire.dumps({"digest": digest, "files": checked, "metrics": metrics}))
    return upload.path


def _allowed(folder: Path, names: list[str]) -> list[str]:
    if len(names) >= limits.UPLOADED_FILES:
        raise _over_limit(f"{folder} has {len(names):,} files", f"fewer than {limits.UPLOADED_FILES:,}")
    if odd := next((name for name in names if not folder_details.is_text(name)), None):
        raise SpecError(f"the name of {os.fsencode(folder / odd)!r} is not in UTF-8; rename the file")
    if secret := [name for name in names if key_files.holds_credentials(folder, name)]:
        console.say(f"leaving out {', '.join(secret[:5])}, since everyone could read the credentials there")
    if len(secret) == len(names):
        raise SpecError(f"{folder} has no files to upload")
    return [name for name in names if name not in secret]


def _hashed(sources: dict[str, Path]) -> list[UploadedFile]:
    try:
        sizes = {name: source.stat().st_size for name, source in sources.items()}
        for name, size in sizes.items():
            if size > limits.UPLOADED_FILE_BYTES:
                raise _over_limit(f"{sources[name]} is {limits.size(size)}", limits.size(limits.UPLOADED_FILE_BYTES))
        return transfers.in_parallel(lambda name: UploadedFile(name, sizes[name], files.sha256(sources[name])), sizes)
    except OSError as error:
        raise SpecError(f"cannot read {error.filename}: {error.strerror}") from None


def _over_limit(found: str, limit: str) -> SpecError:
    return SpecError(f"{found}, and a server takes {limit}; ask an admin to serve its place with --storage-root")


def _send(server: Server, digest: str, path: Path, file: UploadedFile) -> None:
    def pieces() -> Iterator[bytes]:
        """Exactly as many bytes as were announced. If the file has changed, the server refuses them."""
        try:
            with open(path, "rb") as source:
                for start in range(0, file.size, limits.MIB):
                    count = min(limits.MIB, file.size - start)
                    yield source.read(count).ljust(count, b"\0")
        except OSError as error:
            raise SpecError(f"cannot read {path}: {error.strerror}") from None

    query = urlencode({"digest": digest, "path": file.path, "sha256": file.sha256})
    server.request("PUT", f"uploads?{query}", pieces, {"Content-Length": str(file.size)}, silence_s=_SILENCE_S)
