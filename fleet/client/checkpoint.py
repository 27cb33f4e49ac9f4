"""A folder of files that training can resume from, on disk or in S3."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from fleet.client import rank_view
from fleet.model import layout
from fleet.model.errors import DamagedCheckpointError, MissingObjectError
from fleet.store.checkpoints import folder_details, manifests, restoring
from fleet.store.objects.folder import Folder
from fleet.store.objects.storage import open_storage
from fleet.system.settings import absolute


class Checkpoint:
    """`path` is a folder or an s3:// address. Reading a committed checkpoint checks it against its manifest."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = absolute(path)

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> Self:
        if not os.path.isdir(os.path.expanduser(path)):
            raise NotADirectoryError(f"{os.fspath(path)} is not a folder; pass the folder that holds the files")
        return cls(path)

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        """Copy the files into `path`, or a new temporary folder, and return where they are."""
        target = tempfile.mkdtemp(prefix="checkpoint-") if path is None else absolute(path)
        try:
            if target != self.path:
                self._fetch(Path(target))
        except BaseException:
            if path is None:
                shutil.rmtree(target, ignore_errors=True)
            raise
        return target

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        """The files as a local folder, to read. A download is deleted afterwards."""
        if "://" in self.path or not isinstance(open_storage(self.path), Folder):
            with tempfile.TemporaryDirectory(prefix="checkpoint-") as folder:
                yield self.to_directory(folder)
        else:
            restoring.verify_in_place(self.path)
            if (rank := rank_view.current_rank()) and rank_view.is_needed(self.path):
                with tempfile.TemporaryDirectory(prefix="checkpoint-") as folder:
                    rank_view.link(Path(self.path), rank, Path(folder))
                    yield folder
            else:
                yield self.path

    def _fetch(self, target: Path) -> None:
        rank = rank_view.current_rank()
        restoring.fetch(self.path, target, ranks=[rank] if rank else None)
        folder_details.unpack(target)
        if rank:
            rank_view.promote(target, rank)

    def get_metadata(self) -> dict[str, Any]:
        try:
            return dict(json.loads(open_storage(self.path).get(layout.METADATA_FILE)))
        except MissingObjectError:
            return {}

    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        storage = open_storage(self.path)
        # Otherwise the metadata alone would pass for a checkpoint that retention has deleted.
        if not (os.path.isdir(self.path) or storage.keys("") or manifests.exists(self.path)):
            raise DamagedCheckpointError(f"there is no checkpoint at {self.path}; it may have been deleted")
        storage.put(layout.METADATA_FILE, json.dumps(dict(metadata)).encode())

    def update_metadata(self, metadata: Mapping[str, Any]) -> None:
        self.set_metadata({**self.get_metadata(), **metadata})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and other.path == self.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint({self.path!r})"
