"""Named runs: where each is stored, and whether a new job may continue from its checkpoints."""

import contextlib
import dataclasses
import json
from typing import Any

from fleet.model import codec, layout, metrics, run_inputs
from fleet.model.checkpoints import CommittedCheckpoint
from fleet.model.errors import JobNotFoundError, SpecError
from fleet.model.jobs import Job
from fleet.model.run_inputs import RunInputs, Submission
from fleet.store import documents
from fleet.store.checkpoints import manifests
from fleet.store.documents import Document
from fleet.store.jobs.history import History
from fleet.store.objects.storage import Storage, open_storage

_CHANGES_SHOWN = 8


def locate(storage_path: str, name: str) -> str:
    """The run's folder. The first release percent-encoded names, and its runs keep those folders."""
    plain, encoded = layout.run_folder(storage_path, name), layout.join(storage_path, layout.segment(name))
    if plain != encoded and not _has_jobs(plain) and _has_jobs(encoded):
        return encoded
    return plain


def stored_checkpoints(job: Job) -> list[CommittedCheckpoint]:
    """The checkpoints in the job's storage, whichever job made them."""
    fields = ("id", "number", "job_id", "attempt", "index", "path")
    return [
        CommittedCheckpoint(
            **{name: manifest[name] for name in fields},
            score=metrics.score(manifest["metrics"], job.wanted.checkpoint_score),
            unscored=metrics.why_unscored(manifest["metrics"], job.wanted.checkpoint_score),
            position=metrics.position(manifest["metrics"]),
            lineage=manifest.get("lineage", ""),
            empty=not manifest["files"],
        )
        for manifest in manifests.read_all(open_storage(job.root))
    ]


def check_continuation(redis: Any, job: Job, inputs: RunInputs) -> str:
    """Check that a job may continue from its run's checkpoints, and return a note for its log.

    Changed settings are refused. Changed code is how a failed run is repaired, so it is refused only once the run has
    finished. If every checkpoint is damaged, the job cannot return the old result: it starts over, and nothing is
    refused.
    """
    spec, latest, home = job.wanted, job.checkpoints[-1], open_storage(job.home)
    history = History(redis, lambda: home)
    if spec.start_from == latest.path:
        inputs = dataclasses.replace(inputs, start_from=None)
    now = Submission(spec.model_dump(mode="json"), inputs)
    refused, tolerated, finished = [], [], None
    if author := _record(history, latest.job_id):
        refused = run_inputs.setting_changes(_submission(home, author), now)
        finished = _last_success(history, home, since=author)
        tolerated = run_inputs.code_changes(_submission(home, finished or author), now)
    changes = _listed([*refused, *tolerated])
    job.changes_run = bool(refused or (finished and tolerated))
    if job.changes_run and not spec.resume:
        if damage := _damage_if_none_intact(job):
            job.damaged = list(job.checkpoints)  # Otherwise a node could resume from an intact copy in its cache.
            return f"the run {spec.name!r} starts over, and keeps its checkpoints, since each is damaged: {damage}"
        raise SpecError(
            f"the run {spec.name!r} at {job.root} {'has finished' if finished else 'has checkpoints'}, and this job "
            f"differs from it: {changes}. Choose another name for a new run, or continue from the run's latest "
            "checkpoint with --resume (resume=True in Python, `resume: true` in a spec)"
        )
    job.continues_finished_run = finished is not None
    note = f"the run {spec.name!r} exists, so it resumes from its latest checkpoint"
    if spec.start_from not in (None, latest.path):
        argument = "resume_from_checkpoint" if spec.function else "start_from"
        note += f", and not from {argument} ({spec.start_from})"
    return f"{note}. Since that was saved: {changes}" if changes else note


def require_unused(job: Job) -> None:
    """A rerun is a new run. Its own submission may be a repeat, and so may have left a folder there."""
    if job.checkpoints or set(open_storage(job.root).children("jobs")) - {layout.segment(job.id)}:
        raise SpecError(f"a rerun is a new run, and the run at {job.root} exists; choose another name, or set none")


def store_inputs(job: Job, inputs: RunInputs) -> None:
    open_storage(job.home).put(layout.run_inputs(job.id), json.dumps(dataclasses.asdict(inputs)).encode())


def _damage_if_none_intact(job: Job) -> str | None:
    """What is wrong with the run's latest checkpoint, if the run has none that a job could continue from."""
    root, problems = open_storage(job.root), []
    for checkpoint in reversed(job.checkpoints):
        if not (damage := manifests.why_not_intact(root, checkpoint.id)):
            return None
        problems.append(f"in {checkpoint.path}, {damage}")
    return problems[0]


def _has_jobs(folder: str) -> bool:
    return bool(open_storage(folder).keys_after("jobs", "", 1))


def _record(history: History, job_id: str) -> Document | None:
    with contextlib.suppress(JobNotFoundError, documents.DamagedError):
        return history.record(job_id)
    return None


def _last_success(history: History, home: Storage, since: Document) -> Document | None:
    """The newest of the run's jobs to have succeeded, unless another has trained further since."""
    with contextlib.suppress(documents.DamagedError):
        stored = History(None, lambda: home).records(everything=True)
        for each in reversed(stored):
            # Redis records a job's end before the run's folder does.
            if each["submitted_at"] > since["submitted_at"] and _succeeded(_record(history, each["id"])):
                return each
    return since if _succeeded(since) else None


def _succeeded(record: Document | None) -> bool:
    return record is not None and record["state"] == "succeeded"


def _submission(home: Storage, record: Document) -> Submission:
    """A job's spec and inputs. The first release stored no inputs."""
    if stored := documents.read_if_intact(home, layout.run_inputs(record["id"])):
        return Submission(record["spec"], codec.from_document(RunInputs, stored))
    return Submission(record["spec"], RunInputs(start_from=record["spec"]["start_from"]))


def _listed(changes: list[str]) -> str:
    distinct = list(dict.fromkeys(changes))
    if len(distinct) > _CHANGES_SHOWN:
        distinct[_CHANGES_SHOWN:] = [f"and {len(distinct) - _CHANGES_SHOWN} more"]
    return "; ".join(distinct)
