"""Several jobs side by side: the settings in which they differ, and their metrics."""

import json
import shlex
from typing import Any, NamedTuple

from fleet.client import views
from fleet.client.job import Job, get_job
from fleet.client.submission.submitting import digest
from fleet.model import limits
from fleet.model.errors import SpecError
from fleet.model.metrics import flatten
from fleet.model.records import JobRecord
from fleet.model.spec import JobSpec
from fleet.store.documents import Document
from fleet.store.jobs import entries
from fleet.store.jobs.history import is_sweep
from fleet.store.objects.transfers import in_parallel


class Described(NamedTuple):
    summary: Document
    settings: Document
    metrics: Document
    curves: list[Document]


def compare(*jobs: Job | str) -> dict[str, Any]:
    """What `fleet compare --json` prints. Each setting and metric has a value, or None, for each job."""
    if not 2 <= len(jobs) <= limits.COMPARED_JOBS:
        raise SpecError(f"give 2 to {limits.COMPARED_JOBS} jobs to compare (got {len(jobs)})")
    handles = [job if isinstance(job, Job) else get_job(job) for job in jobs]
    return side_by_side(in_parallel(lambda job: describe(job)._replace(curves=[]), handles))  # Curves may be large.


def side_by_side(jobs: list[Described]) -> dict[str, Any]:
    summaries, settings, metrics, _ = zip(*jobs, strict=True)
    differing = {name: values for name, values in _by_name(settings).items() if len(set(map(_text, values))) > 1}
    return {"jobs": list(summaries), "settings": differing, "metrics": _by_name(metrics)}


def describe(job: Job) -> Described:
    record = job._record()
    if is_sweep(record):
        raise SpecError(f"job {job.id} is a sweep; compare its trials, which `fleet trials {job.id}` lists")
    results = job._backend.results_summary(job.id)
    summary = views.mark_if_stopped(views.summary(record), job._backend.info().stopped)
    metrics = entries.last_values(results["last"], results["curves"])
    return Described(summary, _settings(job, record), metrics, results["curves"])


def _settings(job: Job, record: JobRecord) -> Document:
    """By dotted name. Keys that the first release did not store are at their defaults."""
    status = views.status(record)
    stored = status["spec"] or {}
    spec = {key: stored.get(key, field.default) for key, field in JobSpec.model_fields.items() if key != "name"}
    if spec["command"]:
        spec["command"] = shlex.join(spec["command"])
    spec["function"] = spec["function"] and spec["function"]["blob"]
    git = status["git"] or {}
    patch = job.diff() if git.get("dirty") else b""
    source = {**git, "diff": digest(patch) if patch else None}
    settings = flatten({**spec, "owner": status["owner"], "git": source}, separator=".")
    return {name: value for name, value in settings.items() if value != {}}


def _by_name(tables: tuple[Document, ...]) -> dict[str, list[Any]]:
    return {name: [table.get(name) for table in tables] for name in sorted(set().union(*tables))}


def _text(value: object) -> str:
    """Equal for 1 and 1.0, and for two NaNs, but not for 1 and true."""
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, sort_keys=True)
