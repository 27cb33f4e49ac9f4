"""The routes that take a checkpoint from a user's own machine: each file, and then the list that commits them."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, Query, Request
from starlette.concurrency import run_in_threadpool

from fleet.client.direct import guard
from fleet.client.permissions import needs
from fleet.model import layout
from fleet.model.errors import SpecError
from fleet.server.api import bodies, calls
from fleet.store.checkpoints import uploaded
from fleet.store.objects.roots import Roots
from fleet.store.objects.storage import open_storage
from fleet.system import files

Digest = Annotated[str, Query(description="32 hex digits that name the upload, among the caller's own.")]
Name = Annotated[str, Query(description="The file's path within the checkpoint.")]

_ACTION = "upload a checkpoint"


def add(app: FastAPI, guarded: guard.Guard, roots: Callable[[], Roots]) -> None:
    def own(digest: str) -> uploaded.Upload:
        (caller := guard.caller()).require("user", _ACTION)
        return uploaded.of_user(roots().fleet_storage, caller.name or "", digest)

    def locate(digest: str, path: str) -> tuple[str, str]:
        if path.endswith("/") or not path:
            raise SpecError(f"{path[:300]!r} is not a file's path")
        return roots().split(layout.join(own(digest).path, path))

    @app.put("/v1/uploads", status_code=204)
    async def upload_file(request: Request, digest: Digest, path: Name, sha256: str) -> None:
        """Store one file of a checkpoint. Needs: user."""
        root, key = await run_in_threadpool(locate, digest, path)
        async with bodies.on_disk(request) as body:
            await run_in_threadpool(_store, root, key, body, sha256)

    @needs("user")
    def commit(digest: str, files: list[uploaded.UploadedFile], metrics: str) -> str:
        """Commit the uploaded files, each given as [path, size, sha256]. Returns the checkpoint's path."""
        upload = own(digest)
        with guarded.recording(_ACTION, upload.path):
            uploaded.commit(upload, files, metrics)
        return upload.path

    calls.add(app, "uploads/commit", commit, commit)


def _store(root: str, key: str, body: Path, sha256: str) -> None:
    if files.sha256(body) != sha256:
        raise SpecError(f"{key.rpartition('/')[2]} has changed since its upload began; repeat the command")
    open_storage(root).put_file(key, body)
