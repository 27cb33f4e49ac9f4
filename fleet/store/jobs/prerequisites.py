"""Checking what a new job relies on: checkpoints, and blobs of code and data."""

import json
import os
from collections.abc import Collection, Mapping
from concurrent.futures import wait

from fleet.model import codec, layout, references
from fleet.model.errors import SpecError
from fleet.model.jobs import Job
from fleet.model.spec import JobSpec
from fleet.store.checkpoints import deletion_notices, manifests
from fleet.store.jobs import runs
from fleet.store.jobs.inbox import CheckpointGoneError
from fleet.store.objects.storage import Storage, open_storage
from fleet.store.objects.transfers import in_background, in_parallel

_LINK_TIMEOUT_S = 1.0


def stands_alone(spec: JobSpec) -> bool:
    """Whether the job can be accepted without looking at any other job or reading storage."""
    reads_storage = spec.storage_path or spec.resume or spec.start_from or spec.code or spec.function or spec.sweep
    has_archive = layout.is_archive(spec.working_dir)
    return not (spec.predecessors or reads_storage or has_archive or spec.previous or references.in_spec(spec))


def indirect_checkpoints(spec: JobSpec, blobs: Mapping[str, bytes], paths: Collection[str] = ()) -> list[str]:
    """The ids of the checkpoints that a job names in a pickle, such as a trainer's config, or through a link."""
    pickles = {layout.blob(part.blob) for part in (spec.function, spec.sweep) if part and part.blob}
    located = (os.path.join(spec.working_dir or "", word) for word in (*references.words(spec), *paths))
    found = references.in_texts(os.path.realpath(path) for path in set(located) if path.startswith("/"))
    found.update(*(references.in_bytes(blobs[key]) for key in pickles & blobs.keys()))
    return sorted(found - references.in_spec(spec))


def has_no_indirect_checkpoints(specs: Collection[JobSpec]) -> bool:
    """Also returns False if the check times out, as it does when a spec names a path on a dead mount."""
    looking = in_background(lambda: any(indirect_checkpoints(spec, {}) for spec in specs))
    return bool(wait([looking], _LINK_TIMEOUT_S).done) and not looking.result()


def _start_is_gone(job: Job) -> bool:
    start = job.wanted.start_from
    return bool(start and not job.choosing_start and not manifests.exists(start))


def require_start(job: Job) -> None:
    spec = job.wanted
    if _start_is_gone(job):
        raise CheckpointGoneError(
            f"there is no checkpoint to start from at {spec.start_from}; `fleet checkpoints` has paths"
        )


def require_blobs(storage: Storage, spec: JobSpec, blobs: Mapping[str, bytes], rerun_of: str | None) -> None:
    for key in _reused_blobs(spec, blobs):
        if not storage.exists(key):
            what = "code" if spec.code and key == layout.blob(spec.code) else "function"
            if rerun_of:
                raise SpecError(
                    f"cannot rerun job {rerun_of}: its {what} is gone, since the fleet's storage has no {key}; submit "
                    "the job from its own files"
                )
            raise SpecError(
                f"{what}: the fleet's storage has no {key}. It is there only for as long as the job that sent it; "
                f"leave {what} out, and submit the job from its own files"
            )


def store_blobs(storage: Storage, blobs: Mapping[str, bytes]) -> None:
    for key, data in blobs.items():
        if not storage.exists(key):
            storage.put(key, data)


def recheck_after_deletions(storage: Storage, job: Job, blobs: Mapping[str, bytes]) -> None:
    """Wait for any `fleet gc` or `fleet rm` that is under way, and then check that the job's prerequisites survived.

    Those commands spare what a stored job needs, but one may have begun before this job was stored.
    """
    spec = job.wanted
    if stands_alone(spec) and not (blobs or job.needs):
        return
    record = json.loads(codec.encode_record(job))

    def datasets() -> set[str]:
        pickles = deletion_notices.blobs(record)[1]
        return {key for pickled in pickles & blobs.keys() for key in deletion_notices.blobs_within(blobs[pickled])}

    def wanted() -> list[str]:
        return [*deletion_notices.needed_locations(record), *blobs, *_reused_blobs(spec, blobs), *datasets()]

    if not deletion_notices.wait_for_deletions(storage, job.id, wanted):
        return
    store_blobs(storage, blobs)
    require_blobs(storage, spec, blobs, job.rerun_of)
    lost = None
    if job.checkpoints and runs.stored_checkpoints(job) != job.checkpoints:
        lost = f"a checkpoint of the run {spec.name!r}"
    elif _start_is_gone(job):
        lost = f"the checkpoint {spec.start_from}"
    elif spec.sweep and not all(map(open_storage(job.home).exists, map(layout.sweep_definition, spec.sweep.earlier))):
        lost = "the sweep that it restores"
    elif not all(in_parallel(storage.exists, datasets())):
        lost = "the stored copy of a dataset"
    if lost:
        raise SpecError(f"{lost} was removed while the job was being submitted; submit it again")


def _reused_blobs(spec: JobSpec, blobs: Mapping[str, bytes]) -> set[str]:
    """The keys of the code and the functions that an earlier job stored, and that this one runs again."""
    function = spec.function
    digests = (spec.code, function and function.blob, function and function.callbacks)
    return {layout.blob(each) for each in digests if each} - blobs.keys()
