"""The functions that a training function or script calls, such as `report`."""

import enum
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fleet.client.checkpoint import Checkpoint
from fleet.train import session, staging
from fleet.train.context import TrainContext

_warned: set[str] = set()


class CheckpointUploadMode(enum.Enum):
    ASYNC = "ASYNC"
    """Copy the files aside and return. The default."""
    SYNC = "SYNC"
    """Return once this rank's files are in storage."""
    MEMORY = "MEMORY"
    """Keep a snapshot to resume from, in the memory of this node and of a peer. It is not a committed checkpoint."""


def report(
    metrics: Mapping[str, Any],
    checkpoint: Checkpoint | None = None,
    checkpoint_dir_name: str | None = None,
    checkpoint_upload_mode: CheckpointUploadMode = CheckpointUploadMode.ASYNC,
    delete_local_checkpoint_after_upload: bool | None = None,
    *,
    complete: bool = False,
) -> None:
    """Add this rank's share to the next result. Waits neither for other ranks nor for the upload.

    Every rank should report the same number of times. The checkpoint's folder may be changed or deleted
    as soon as this returns. With `complete`, this rank's files are committed without the other ranks'.
    """
    current = session_or_warn("report")
    if current is None or current.finished:
        return
    if checkpoint is None:
        current.emit(metrics, report=True)
        return
    if not isinstance(checkpoint, Checkpoint):
        raise TypeError(f"checkpoint must be a Checkpoint, as from Checkpoint.from_directory(...), not {checkpoint!r}")
    staging.check_name(checkpoint_dir_name)
    mode = CheckpointUploadMode(checkpoint_upload_mode)
    wait, snapshot = mode is CheckpointUploadMode.SYNC, is_snapshot(current, mode)
    with checkpoint.as_directory() as folder:
        may_be_empty = not (complete or current.is_background_caller)
        draft = staging.copy_of(Path(folder), may_be_empty=may_be_empty, link=current.link if snapshot else None)
        name = checkpoint_dir_name
        current.emit(metrics, draft, report=True, name=name, complete=complete, wait=wait, snapshot=snapshot)
    if delete_local_checkpoint_after_upload:
        shutil.rmtree(checkpoint.path, ignore_errors=True)


def log(metrics: Mapping[str, Any]) -> None:
    """Store values that belong to no result, such as those that only some ranks have."""
    if current := session_or_warn("log"):
        current.emit(metrics, report=False)


def get_context() -> TrainContext:
    current = session.current()
    return current.context if current else TrainContext()


def get_checkpoint() -> Checkpoint | None:
    """The checkpoint that this rank reported last, or else the one to resume from, or None."""
    current = session_or_warn("get_checkpoint")
    return current.latest_checkpoint() if current else None


def get_dataset_shard(dataset_name: str | None = None) -> Any:
    """This rank's share of the named dataset, or of the only one. None if there is no such dataset."""
    current = session_or_warn("get_dataset_shard")
    datasets = current.datasets if current else {}
    if dataset_name is None and len(datasets) > 1:
        raise ValueError(f"there are several datasets, so name one of {sorted(datasets)}")
    return datasets.get(dataset_name) if dataset_name else next(iter(datasets.values()), None)


def should_checkpoint_and_stop() -> bool:
    """Whether to save and return, because the job is being paused. Call it once a step on every rank.

    It turns true at the same call on all ranks, so they can save together.
    """
    current = session.current()
    return current.link.counters.should_stop() if current else False


def is_snapshot(current: session.RankSession, mode: CheckpointUploadMode) -> bool:
    """Whether a checkpoint with this mode stays in memory. Where it cannot, it is uploaded, and so is safer still."""
    if mode is not CheckpointUploadMode.MEMORY:
        return False
    if current.is_background_caller:
        raise RuntimeError("a snapshot must be made by the training function, not by a thread or process of its own")
    if not (current.link.greeting.get("snapshots") or current.simulated or "snapshots" in _warned):
        _warned.add("snapshots")
        warnings.warn("snapshots are uploaded as checkpoints, since this job's fleet is not all upgraded", stacklevel=3)
    return bool(current.link.greeting.get("snapshots"))


def session_or_warn(caller: str) -> session.RankSession | None:
    current = session.current()
    if current is None and caller not in _warned:
        _warned.add(caller)
        warnings.warn(f"fleet.train.{caller}() does nothing outside a Fleet job or Session", stacklevel=3)
    return current
