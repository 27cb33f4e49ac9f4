"""Finding a checkpoint by its UUID: among a job's own, or where Determined left it."""

import json
import os
import time
from pathlib import Path
from typing import Any

from fleet.client import connection
from fleet.compat.determined.errors import CheckpointNotFound
from fleet.launch import determined_ids
from fleet.launch.info import get_experiment
from fleet.model.errors import MissingObjectError
from fleet.store.objects.storage import open_storage

_UNHEARD_S = 10.0
"""How long the coordinator may take to hear of a checkpoint that a rank has handed over."""


def is_own(uuid: str) -> bool:
    """Whether this job's trial has made the checkpoint."""
    if not determined_ids.UUID.fullmatch(uuid):
        raise CheckpointNotFound(f"{uuid!r} is not a checkpoint's UUID")
    return determined_ids.job_of(uuid) in (get_experiment().trial_id, os.environ.get("FLEET_JOB_ID", ""))


def checkpoint_path(uuid: str) -> str:
    """A checkpoint of this job's own may still be uploading, in which case this waits for its commit."""
    may_be_uploading, busy_at = is_own(uuid), time.monotonic()
    while not (found := determined_ids.find(uuid)) and may_be_uploading and time.monotonic() - busy_at < _UNHEARD_S:
        attempt: Any = connection.current().get(os.environ["FLEET_JOB_ID"])["attempts"][-1]
        busy_at = time.monotonic() if attempt.get("pending") else busy_at
        time.sleep(0.25)
    if found:
        return str(found["path"])
    if path := determined_ids.find_in_storage(uuid, get_experiment().config.get("checkpoint_storage", {}), Path.cwd()):
        return path
    raise CheckpointNotFound(
        f"there is no checkpoint {uuid}. Fleet prunes a trial's checkpoints as it trains, so to keep more, raise "
        "save_trial_latest or save_trial_best. If Determined wrote it, name its storage in checkpoint_storage"
    )


def metadata(path: str) -> dict[str, Any]:
    try:
        return dict(json.loads(open_storage(path).get("metadata.json")))
    except MissingObjectError:
        return {}
