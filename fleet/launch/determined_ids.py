"""Determined's ids for Fleet's things: whole numbers for experiments and trials, and UUIDs for checkpoints.

No table is kept. A number spells out its job's id, and a UUID ends with its trial's number, so each leads back to its
job. A job whose id was chosen by its submitter gets a hash, which leads back only in that job itself.
"""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fleet.model import layout
from fleet.store.objects.storage import open_storage

UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
LABEL_FILE = ".fleet-determined.json"

_SWEEPS, _TRIALS, _HASHED = 1 << 48, 1 << 60, 1 << 61
"""Where each kind of number starts. Plain jobs' start at 0."""
_SMALLEST = 10**7
"""A smaller number is all but certain to be one that Determined gave."""
_TRIAL_BITS = 20
_NUMBER_BITS = 62


def number(job_id: str) -> int:
    """The number of a job, a sweep or a trial."""
    if match := re.fullmatch(r"job-([0-9a-f]{12})", job_id):
        return int(match[1], 16)
    if match := re.fullmatch(r"sweep-([0-9a-f]{10})(?:-(\d{1,6}))?", job_id):
        sweep = int(match[1], 16)
        return _SWEEPS + sweep if match[2] is None else _TRIALS + (sweep << _TRIAL_BITS) + int(match[2])
    return _HASHED + _hash(job_id) % _HASHED


def job_id(given: int) -> str | None:
    """The id that has this number, if the number can tell."""
    if 0 <= given < _SWEEPS:
        return f"job-{given:012x}"
    if _SWEEPS <= given < _SWEEPS + (1 << 40):
        return f"sweep-{given - _SWEEPS:010x}"
    if _TRIALS <= given < _HASHED:
        sweep, trial = divmod(given - _TRIALS, 1 << _TRIAL_BITS)
        return f"sweep-{sweep:010x}-{trial:05d}"
    own = os.environ.get("FLEET_JOB_ID")
    return own if own and given in (number(own), number(os.environ.get("FLEET_TRIAL_ID", own))) else None


def experiment_of(variables: Mapping[str, str]) -> str:
    """The id of the sweep that a rank with these variables is in or, outside one, of its job."""
    return variables.get("FLEET_TRIAL_ID", "").rpartition("-")[0] or variables.get("FLEET_JOB_ID", "")


def new_uuid(trial_id: str, key: str | None = None) -> str:
    """A random UUID for a checkpoint of this trial, or else the one that belongs to `key`."""
    upper = int.from_bytes(os.urandom(8)) if key is None else _hash(key)
    return str(uuid.UUID(int=upper << 64 | number(trial_id), version=4))


def job_of(checkpoint_uuid: str) -> str | None:
    return job_id(uuid.UUID(checkpoint_uuid).int % (1 << _NUMBER_BITS))


def uuid_of(checkpoint: Mapping[str, Any]) -> str:
    """`checkpoint` is one of `Job.checkpoints()`. Its folder is named for its UUID, if it was saved with one."""
    folder = checkpoint["path"].rpartition("/")[2]
    return folder if UUID.fullmatch(folder) else new_uuid(checkpoint["job_id"], checkpoint["id"])


def find(checkpoint_uuid: str) -> dict[str, Any] | None:
    """The committed checkpoint that has this UUID, as `Job.checkpoints()` lists it."""
    from fleet.client.job import get_job
    from fleet.model.errors import JobNotFoundError

    if not (UUID.fullmatch(checkpoint_uuid) and (job := job_of(checkpoint_uuid))):
        return None
    try:
        listed = get_job(job).checkpoints()
    except JobNotFoundError:
        return None
    return next((each for each in reversed(listed) if uuid_of(each) == checkpoint_uuid), None)


def find_in_storage(checkpoint_uuid: str, storage: Mapping[str, Any], folder: Path) -> str | None:
    """Where Determined itself has put this checkpoint, given an experiment's `checkpoint_storage`."""
    if storage.get("type") == "s3":
        root = layout.join(f"s3://{storage['bucket']}", (storage.get("prefix") or "").strip("/")).rstrip("/")
    elif storage.get("type") == "shared_fs":
        root = os.path.join(folder, storage["host_path"], storage.get("storage_path") or "")
    elif storage.get("type") == "directory":
        root = os.path.join(folder, storage["container_path"])
    else:
        return None
    path = f"{root.rstrip('/')}/{checkpoint_uuid}"
    is_there = UUID.fullmatch(checkpoint_uuid) and (
        open_storage(path).keys("") if "://" in path else os.path.isdir(path)
    )
    return path if is_there else None


def starting_point(given: str, storage: Mapping[str, Any], folder: Path, *, submitting: bool) -> str | None:
    """A `start_from` for a trial's number or a checkpoint's UUID. Unless `submitting`, this contacts nothing."""
    if given.isdecimal():
        return job_id(int(given)) if int(given) >= _SMALLEST else None
    if storage.get("type") == "s3" and not submitting:
        return given
    if path := find_in_storage(given.lower(), storage, folder):
        return path
    if not submitting:
        return given if job_of(given) else None
    return found["path"] if (found := find(given.lower())) else None


class Label(NamedTuple):
    """What a checkpoint says of itself, since the copy that a job resumes from is not named for its UUID."""

    uuid: str
    steps_completed: int

    def write(self, folder: Path) -> None:
        (folder / LABEL_FILE).write_text(json.dumps(self._asdict()))

    @classmethod
    def read(cls, folder: Path, trial_id: str) -> "Label":
        """A checkpoint that has no label gets a UUID that lasts for this trial."""
        try:
            saved = json.loads((folder / LABEL_FILE).read_bytes())
        except FileNotFoundError:
            return cls(new_uuid(trial_id, "offered"), 0)
        return cls(saved["uuid"], saved["steps_completed"])


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
