"""Storing and restoring checkpoints by UUID. In a job they are Fleet's own, and outside one they are plain folders."""

import contextlib
import enum
import json
import os
import shutil
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fleet.client.checkpoint import Checkpoint
from fleet.compat.determined import lookup
from fleet.compat.determined.cluster_info import offered_label
from fleet.compat.determined.core import shards
from fleet.compat.determined.core.distributed import DistributedContext
from fleet.compat.determined.core.results import Results
from fleet.compat.determined.core.shards import Selector
from fleet.compat.determined.errors import CheckpointNotFound
from fleet.launch import determined_ids
from fleet.launch.info import get_experiment
from fleet.model import limits
from fleet.system import files
from fleet.train import session, staging
from fleet.train.partial_checkpoint import PartialCheckpoint

METADATA = "metadata.json"
_OURS = (METADATA, determined_ids.LABEL_FILE)
"""These are written afresh for each checkpoint. A program may upload a folder that it has restored them into."""

Folder = str | os.PathLike[str]
Metadata = Mapping[str, Any] | None


class DownloadMode(enum.Enum):
    LocalWorkersShareDownload = "LOCAL_WORKERS_SHARE_DOWNLOAD"
    """Every rank of a node makes the call, and they share one copy."""
    NoSharedDownload = "NO_SHARED_DOWNLOAD"


class CheckpointContext:
    def __init__(self, results: Results | None, peers: DistributedContext, outside: Path) -> None:
        """Outside a job there are no `results`, and checkpoints are kept in the folder `outside`."""
        self._results, self._peers, self._outside = results, peers, outside
        self._session = session.current() if results else None

    # Storing.

    def upload(
        self, ckpt_dir: Folder | None, metadata: Metadata = None, *, shard: bool = False, selector: Selector = None
    ) -> str:
        """The folder may be changed as soon as this returns. With `shard`, every rank calls it."""
        folder = None if ckpt_dir is None else Path(ckpt_dir)
        if not (shard or folder):
            raise ValueError("upload() needs a folder, unless it is sharded")
        if folder and not folder.is_dir():
            raise NotADirectoryError(f"{folder} is not a folder; pass the folder that holds the files")
        uuid = self._new_uuid(shard=shard)
        names = shards.own_files(self._peers, folder, selector) if shard else shards.listing(folder, selector)
        self._store(_draft(folder or Path(), names, link=False), uuid, metadata, shard=shard)
        if folder and self._session and selector is None:  # Otherwise it is stored again, among the job's outputs.
            self._session.link.tell("reported_folder", path=str(folder.resolve()), at_ns=time.time_ns())
        return uuid

    @contextlib.contextmanager
    def store_path(self, metadata: Metadata = None, *, shard: bool = False) -> Iterator[tuple[Path, str]]:
        """An empty folder that becomes a checkpoint unless the block raises. With `shard`, a node has one."""
        uuid = self._new_uuid(shard=shard)
        own = (self._session.link.folder if self._session else self._outside) / f"writing-{uuid}"
        folder = self._peers.broadcast_local(own) if shard else own
        folder.mkdir(parents=True, exist_ok=True)
        try:
            yield folder, uuid
            names = shards.own_files(self._peers, folder, None) if shard else shards.listing(folder, None)
            self._store(_draft(folder, names, link=True), uuid, metadata, shard=shard)
        finally:
            if folder == own:
                shutil.rmtree(folder, ignore_errors=True)

    def delete(self, storage_id: str) -> None:
        """In a job it returns at once, and the job's latest checkpoint is kept until there is a newer one."""
        if self._results is None:
            shutil.rmtree(self._find(storage_id).path)
        elif lookup.is_own(storage_id):
            self._results.delete(storage_id)
        else:
            warnings.warn(f"checkpoint {storage_id} is kept, since a trial can delete only its own", stacklevel=2)

    # Restoring.

    @contextlib.contextmanager
    def restore_path(
        self,
        storage_id: str,
        download_mode: DownloadMode = DownloadMode.LocalWorkersShareDownload,
        *,
        selector: Selector = None,
    ) -> Iterator[Path]:
        """The checkpoint as a folder, to read. It has at least the files that `selector` accepts."""
        if self._is_offered(storage_id) or DownloadMode(download_mode) is DownloadMode.NoSharedDownload:
            with self._find(storage_id).as_directory() as folder:
                yield Path(folder)
            return
        with contextlib.ExitStack() as stack:
            fetched = (
                stack.enter_context(self._find(storage_id).as_directory()) if self._peers.local_rank == 0 else None
            )
            yield Path(self._peers.broadcast_local(fetched))
            self._peers.gather_local(None)

    def download(
        self,
        storage_id: str,
        ckpt_dir: Folder,
        download_mode: DownloadMode = DownloadMode.LocalWorkersShareDownload,
        *,
        selector: Selector = None,
    ) -> None:
        is_shared = DownloadMode(download_mode) is DownloadMode.LocalWorkersShareDownload
        with self.restore_path(storage_id, download_mode) as source:
            wanted = [os.path.abspath(Path(ckpt_dir, name)) for name in shards.listing(source, selector)]
            earlier = self._peers.allgather_local(wanted)[: self._peers.local_rank] if is_shared else []
            for target in set(wanted).difference(*earlier):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                with files.replacing(Path(target)) as temporary:
                    files.clone(source / os.path.relpath(target, ckpt_dir), temporary)
            if is_shared:
                self._peers.gather_local(None)

    def get_metadata(self, storage_id: str) -> dict[str, Any]:
        return lookup.metadata(self._find(storage_id, reads=False).path)

    # Inside.

    def _new_uuid(self, *, shard: bool) -> str:
        if self._peers.rank and not shard:
            raise RuntimeError(f"only rank 0 may store a checkpoint alone; on rank {self._peers.rank}, pass shard=True")
        uuid = determined_ids.new_uuid(get_experiment().trial_id)
        return str(self._peers.broadcast(uuid)) if shard else uuid

    def _store(self, own: staging.Draft, uuid: str, metadata: Metadata, *, shard: bool) -> None:
        """Add the metadata to this rank's files, and hand them over."""
        peers, results = self._peers, self._results
        merged = shards.merge_metadata(peers.allgather(metadata or {})) if shard else dict(metadata or {})
        if results and "steps_completed" not in merged:
            raise ValueError("a checkpoint's metadata needs steps_completed, which pairs it with its validation")
        label = determined_ids.Label(uuid, int(merged.get("steps_completed", 0)))
        text = json.dumps(merged, indent=2)

        def write(target: Path) -> None:
            own.write(target)
            if peers.rank == 0:
                (target / METADATA).write_text(text)
                label.write(target)

        if results is None:
            (self._outside / uuid).mkdir(parents=True, exist_ok=True)
            write(self._outside / uuid)
            if shard:
                peers.gather(None)
        elif shard and peers.size > 1:
            results.save_shard(staging.Draft(own.size, write), uuid, label.steps_completed)
        else:
            results.save(staging.Draft(own.size, write), uuid, label.steps_completed)

    def _is_offered(self, uuid: str) -> bool:
        return bool(self._session and (label := offered_label()) and label.uuid == uuid)

    def _find(self, uuid: str, *, reads: bool = True) -> Checkpoint:
        if self._session is None:
            if not (determined_ids.UUID.fullmatch(uuid) and (self._outside / uuid).is_dir()):
                raise CheckpointNotFound(f"there is no checkpoint {uuid} in {self._outside}")
            return Checkpoint(self._outside / uuid)
        if not self._is_offered(uuid):
            return Checkpoint(lookup.checkpoint_path(uuid))
        worker = self._session.link
        if reads:
            self._session.has_resumed = True
            worker.tell("resumed")
        folder = worker.greeting["checkpoint"]
        return PartialCheckpoint(folder, worker) if worker.greeting.get("partial") and reads else Checkpoint(folder)


def _draft(folder: Path, names: list[str], *, link: bool) -> staging.Draft:
    """With `link`, nothing will write to the files again, so they need not be copied."""
    names = [name for name in names if name not in _OURS]
    if len(names) > limits.CHECKPOINT_FILES:
        raise ValueError(f"{folder} has over {limits.CHECKPOINT_FILES} files; is it the right folder?")
    staging.check_file_names(folder, names)

    def write(target: Path) -> None:
        for name in names:
            source, copy = folder / name, target / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            # A file that has another name, or is reached through a link, may be written again after all.
            is_private = link and source.resolve() == folder.resolve() / name and source.stat().st_nlink == 1
            if not (is_private and files.link(source, copy)):
                files.clone(source, copy)

    return staging.Draft(sum((folder / name).stat().st_size for name in names), write)
