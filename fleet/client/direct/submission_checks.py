"""What a named user may not do by submitting a job: take another's id, run or sweep, or reach beyond the roots."""

import re

from fleet.client.backend import PackedJob
from fleet.client.direct.backend import DirectBackend
from fleet.model import layout
from fleet.model.errors import NotAllowedError, SpecError
from fleet.model.spec import JobSpec
from fleet.model.users import Caller
from fleet.store.jobs import admission
from fleet.store.jobs.history import is_trial, runs_of, stored_records
from fleet.store.objects.roots import Roots
from fleet.store.objects.storage import open_storage

_NEW_ID = re.compile(r"job-[0-9a-f]{12}|sweep-[0-9a-f]{10}")
_TRIAL_ID = re.compile(r"sweep-[0-9a-f]{10}-.*")
_OF_A_RUN = re.compile(rf"/(jobs|checkpoints|manifests|{re.escape(layout.SWEEP_INDEX)})(?![^/])")


def is_repeat(
    backend: DirectBackend,
    caller: Caller,
    roots: Roots | None,
    job_id: str,
    packed: PackedJob,
    place: tuple[str, str] | None = None,
) -> bool:
    """Raises if the caller may not submit this. Returns whether the caller has submitted it already."""
    spec = packed.spec
    if not _NEW_ID.fullmatch(job_id):
        raise SpecError(f"a new job's id is job- and 12 hex digits, or sweep- and 10 (got {job_id[:60]!r})")
    if spec.trial or spec.submitter or (spec.sweep and spec.sweep.section):
        raise SpecError("trial, submitter and sweep.section are set by the fleet, and cannot be submitted")
    with backend.using() as redis:
        if not admission.unused_ids(redis, backend.storage(), [job_id]):
            caller.require_owner(backend.get(job_id).get("owner"), f"job {job_id}")
            return True
    if roots:
        roots.require(spec.working_dir if layout.is_archive(spec.working_dir) else None, *(place or ()))
        roots.require_for_start(spec.start_from)
        roots.require_for_runs(spec.storage_path)
    _check_restore(backend, caller, spec, place)
    if spec.storage_path and not place:
        name = spec.name or job_id
        # The second is the folder that the first release gave a run.
        for root in {layout.run_folder(spec.storage_path, name), layout.join(spec.storage_path, layout.segment(name))}:
            if roots:
                roots.require(root)
            _check_run(caller, root, backend.storage().url)
    return False


def _check_restore(backend: DirectBackend, caller: Caller, spec: JobSpec, place: tuple[str, str] | None) -> None:
    earlier = spec.sweep.earlier if spec.sweep else []
    if bool(earlier) != bool(place):
        raise SpecError("a sweep that restores another has that sweep's place, and no other job has one")
    if place:
        last = backend.get(earlier[-1], place[0])
        if earlier != runs_of(last):
            raise SpecError(f"{last['id']} is not a sweep that has had these runs")
        # An admin may have restored it, which does not take it from the user who began it.
        if not caller.owns(last.get("owner")):
            caller.require_owner(backend.get(earlier[0], place[0]).get("owner"), f"sweep {earlier[0]}")
        if place != (last["home"], last["root"]):
            raise SpecError(f"sweep {last['id']} ran in {last['root']}, and can be restored only there")


def _check_run(caller: Caller, root: str, fleet_storage: str) -> None:
    """A job can change the checkpoints of the run that it continues, and of one among whose own files it lies."""
    around = [root[: found.start()] for found in _OF_A_RUN.finditer(root)]
    if f"{root}/".startswith(f"{fleet_storage}/jobs/") or root == fleet_storage:
        raise NotAllowedError(f"a run cannot be at {root}, among the fleet's own files")
    for run in {root, *around} - {fleet_storage, "", "s3:/"}:
        folders = [each for each in open_storage(run).children("jobs") if not _TRIAL_ID.fullmatch(each)]
        if records := [each for each in stored_records(open_storage(run), folders) if not is_trial(each)]:
            first = min(records, key=lambda record: record["submitted_at"])
            caller.require_owner(first.get("owner"), f"choose another name, since the run at {run}")
