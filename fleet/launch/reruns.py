"""Running a job again with its stored code, as a new run that shares nothing with the first."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fleet.client.backend import PackedJob
from fleet.client.display import console
from fleet.client.job import Job, get_job
from fleet.client.submission import first_folder, kept_code, parent_job, submitting
from fleet.launch.documents import Document, typed
from fleet.model import limits
from fleet.model.errors import SpecError
from fleet.model.records import JobRecord
from fleet.model.shell_words import drops_arguments, split_command
from fleet.model.spec import CLIENT_FIELDS, JobSpec, parse_spec

_FIXED_KEYS = CLIENT_FIELDS | {"working_dir", "resume"}
_RERUN_SUFFIX = re.compile(r"-rerun-[0-9a-f]{6}$")


def rerun(job: Job | str, /, args: str | Sequence[str] = (), **options: Any) -> Job:
    """Queue a job again with the code and the settings that it had, and return the new job's handle.

    `args` are added to its command. `options` are the spec's keys, such as `workers=2`, and win over the job's own.
    """
    return submit(job if isinstance(job, Job) else get_job(job), args, options)


def submit(job: Job, args: str | Sequence[str], options: Mapping[str, Any], assignments: Iterable[str] = ()) -> Job:
    record, assignments = job._record(), list(assignments)
    _require_repeatable(record)
    changed = {*options, *(re.split(r"[.=]", each)[0] for each in assignments)}
    if fixed := changed & _FIXED_KEYS:
        raise SpecError(f"a rerun is a new run of the same code, so it cannot set {min(fixed)}; use `fleet submit`")
    if record["spec"].get("function") and "params" in changed:
        raise SpecError("a training function's config is pickled with it, so params cannot change it")
    document = Document(_fields(record))
    for assignment in assignments:
        document.set(assignment)
    fields = submitting.merge_options({**document.fields, "params": typed(document.fields.get("params", {}))}, options)
    if "checkpoint_score" in changed and "checkpoint_order" not in changed:
        fields.pop("checkpoint_order", None)
    if "workers" in changed and "min_workers" not in changed:
        fields.pop("min_workers", None)
    spec = _with_arguments(submitting.parse_fields(fields, given=changed), args)
    name = _new_name(spec.name) if spec.name and "name" not in changed else None
    spec = spec.model_copy(update={"name": name or spec.name})

    folder = None if record["spec"].get("code") else record["spec"].get("working_dir")
    if not folder and record["spec"].get("submitter"):  # The local fleet gives the job this shell's PYTHONPATH.
        spec = first_folder.with_own_modules(spec, Path.cwd())
    packed = kept_code.pack(record, spec, Path(folder)) if folder else PackedJob(spec, {}, ["."])
    provenance = replace(parent_job.provenance_of(job.id), rerun_of=job.id)
    new = submitting.submit(replace(packed, provenance=provenance))
    if name:
        console.say(f"the new run is named {spec.name!r}, so that the first keeps its name and its files")
    return new


def _require_repeatable(record: JobRecord) -> None:
    spec, why = record["spec"], None
    if spec is None:
        why = "its spec was rejected"
    elif spec.get("sweep"):
        why = "it is a sweep; submit its job file or its Tuner again, or continue it with Tuner.restore"
    elif spec.get("trial"):
        why = f"it is a trial, which runs only within its sweep; `fleet status {record['id']}` has its config"
    elif spec.get("resume_drill"):
        why = "it is part of a check; run `fleet check-resume` again"
    if why:
        raise SpecError(f"cannot rerun job {record['id']}: {why}")


def _fields(record: JobRecord) -> dict[str, Any]:
    """The job's spec, without what belongs to its own submission. It waits for only what the job still waits for."""
    spec, awaited = record["spec"], record.get("awaiting", []) if record["finished_at"] is None else []
    spec = parent_job.with_pinned_image(spec, record.get("image_digest"))
    fields = {**spec, "tags": record.get("tags", {}), "submitter": None, "working_dir": None}
    others = {key: [each for each in spec.get(key, []) if each in awaited] for key in ("after_any", "after_failure")}
    after = [each for each in awaited if not any(each in ids for ids in others.values())]
    return {**fields, **others, "after": after}


def _with_arguments(spec: JobSpec, args: str | Sequence[str]) -> JobSpec:
    command = spec.command
    if command and command[0].endswith(".py"):
        command = ["python", *command]
    try:
        words = split_command(f"_ {args}")[1:] if isinstance(args, str) else list(args)
    except ValueError as error:
        raise SpecError(f"cannot split the arguments {args!r}: {error}") from None
    if words and command is None:
        raise SpecError("the job runs a training function, and has no command to add arguments to")
    if words and command and drops_arguments(command):
        raise SpecError(
            "the job's command is sh -c '...', so arguments would not reach the program; set command instead"
        )
    return parse_spec({**dict(spec), "command": command and [*command, *words]})


def _new_name(name: str) -> str:
    suffix = f"-rerun-{os.urandom(3).hex()}"
    return _RERUN_SUFFIX.sub("", name)[: limits.ID_LENGTH - len(suffix)] + suffix
