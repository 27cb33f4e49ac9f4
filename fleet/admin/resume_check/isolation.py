"""Makes a copy of a job that shares no name, folder or storage with the real run."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

from fleet.client.backend import PackedJob
from fleet.client.display import console
from fleet.client.submission import submitting
from fleet.launch.requests import Request
from fleet.model import layout
from fleet.model.errors import SpecError
from fleet.model.spec import JobSpec

_OF_THE_REAL_RUN = {
    "name": None,
    "storage_path": None,
    "resume": False,
    "max_failures": 0,
    "keep_checkpoints": None,
    "keep_latest_checkpoints": 1,
    "checkpoint_score": None,
}
"""The keys that the check sets for itself, with their defaults."""


def pack(request: Request) -> PackedJob:
    """It is packed once, so that every run has the same code, and the same seed if an experiment draws one."""
    if request.sweep:
        raise SpecError(
            "check-resume checks one job, and this is a sweep. Give it one trial's command; for an experiment "
            "file, add --set searcher.name=single"
        )
    spec, folder = request.checked()
    _refuse_direct_writes(spec, folder)
    request.warn()
    if replaced := [key for key, default in _OF_THE_REAL_RUN.items() if getattr(spec, key) != default]:
        console.say(f"these are for the real run, and the check's jobs do not use them: {', '.join(replaced)}")
    # A name finds the newest job that has it, so the real run's would lead `--after` and `--start-from` here.
    fields = {**request.fields, **_OF_THE_REAL_RUN, "name": f"check-resume-{os.urandom(3).hex()}"}
    earlier_saves = [each for each in (spec.checkpoint_dir, _run_folder(spec)) if each and "://" not in each]
    packed = submitting.pack_command(fields, request.folder, always_send=True, never=earlier_saves)
    workers = spec.min_workers or spec.workers
    if workers != spec.workers:
        console.say(f"runs of different sizes are never alike, so the check's jobs all have {workers} of the ranks")
    fixed = {"workers": workers, "min_workers": None, "keep_checkpoints": 1}
    return replace(packed, spec=packed.spec.model_copy(update=fixed))


def _run_folder(spec: JobSpec) -> str | None:
    return layout.run_folder(spec.storage_path, spec.name) if spec.storage_path and spec.name else None


def _refuse_direct_writes(spec: JobSpec, folder: Path) -> None:
    """The check's jobs run in a copy of the folder, and an absolute path would lead them back to the real one."""
    given = json.dumps([spec.command, spec.resume_args, spec.env, spec.params], ensure_ascii=False)
    has_own_folder = spec.checkpoint_dir not in (None, ".")
    for place in (_run_folder(spec), os.path.abspath(folder / str(spec.checkpoint_dir)) if has_own_folder else None):
        if place and re.search(rf"(?<![\w.-]){re.escape(place)}(?![\w.-])", given):
            raise SpecError(
                f"the job is given the path {place}, so the check could change the real run's files there; give the "
                "script a relative path or '${FLEET_CHECKPOINT_DIR}', and read a checkpoint with --start-from"
            )
