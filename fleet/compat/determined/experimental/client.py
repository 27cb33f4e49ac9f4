"""The client's calls. They go to the fleet that `fleet` commands use. An id is a number, or a job's own id or name."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml

from fleet.client import connection
from fleet.client.job import Job, get_job
from fleet.compat.determined.errors import CheckpointNotFound
from fleet.compat.determined.experimental.checkpoints import (
    Checkpoint,
    CheckpointSortBy,
    CheckpointState,
    DownloadMode,
    OrderBy,
)
from fleet.compat.determined.experimental.experiments import Experiment
from fleet.compat.determined.experimental.trials import State, Trial, TrialMetrics, TrialSortBy
from fleet.launch import determined_ids, info
from fleet.model.errors import JobNotFoundError, SpecError

__all__ = [
    "Checkpoint",
    "CheckpointOrderBy",
    "CheckpointSortBy",
    "CheckpointState",
    "Determined",
    "DownloadMode",
    "Experiment",
    "ExperimentState",
    "OrderBy",
    "Trial",
    "TrialMetrics",
    "TrialOrderBy",
    "TrialSortBy",
    "TrialState",
    "create_experiment",
    "get_checkpoint",
    "get_experiment",
    "get_trial",
    "iter_trials_metrics",
    "list_experiments",
    "login",
    "stream_trials_metrics",
]

ExperimentState = TrialState = State
CheckpointOrderBy = TrialOrderBy = OrderBy


def login(master: str | None = None, user: str | None = None, password: str | None = None, **certificate: Any) -> None:
    if master or user or password or certificate:
        print("fleet: login's arguments are not used; `fleet login` chooses the fleet and the user", file=sys.stderr)


def create_experiment(config: str | os.PathLike[str] | Mapping[str, Any], model_dir: str | None = None) -> Experiment:
    """`config` is a mapping, YAML text or a file's path. `model_dir` has the code, and is by default this folder."""
    from fleet.launch.submitting import submit

    if isinstance(config, os.PathLike) or (isinstance(config, str) and os.path.isfile(config)):
        with open(config) as file:
            config = file.read()
    fields = yaml.safe_load(config) if isinstance(config, str) else config
    if not isinstance(fields, Mapping):
        raise SpecError(f"config is neither an experiment nor a file that exists: {str(config)[:100]!r}")
    with contextlib.chdir(model_dir or "."):
        return Experiment(submit(fields))


def get_experiment(experiment_id: int | str) -> Experiment:
    return Experiment(_job(experiment_id))


def list_experiments(*, name: str | None = None, states: Sequence[State] | None = None) -> list[Experiment]:
    """The jobs and sweeps that were made from experiment files, oldest first."""
    backend = connection.current()
    records = sorted(backend.jobs(everything=True), key=lambda record: record["submitted_at"])
    specs = [(record, record["spec"] or {}) for record in records]
    return [
        Experiment(Job(record["id"], backend))
        for record, spec in specs
        if info.CONFIG_VARIABLE in spec.get("env", {}) and not spec.get("trial")
        if (name or "") in (spec.get("name") or "") and (not states or State(record["state"]) in states)
    ]


def get_trial(trial_id: int | str) -> Trial:
    return Trial(_job(trial_id))


def get_checkpoint(uuid: str) -> Checkpoint:
    if found := determined_ids.find(uuid):
        return Checkpoint(get_trial(found["job_id"]), found)
    raise CheckpointNotFound(f"this fleet has no checkpoint {uuid}; if Determined wrote it, read its folder directly")


def iter_trials_metrics(trial_ids: Sequence[int | str], group: str) -> Iterator[TrialMetrics]:
    return (metrics for each in trial_ids for metrics in get_trial(each).iter_metrics(group))


stream_trials_metrics = iter_trials_metrics


class Determined:
    """The same calls, as an object's methods."""

    def __init__(self, *args: Any, **options: Any) -> None:
        login(*args, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules[__name__], name)


def _job(given: int | str) -> Job:
    if not str(given).isdecimal():
        return get_job(str(given))
    with contextlib.suppress(JobNotFoundError):
        if job_id := determined_ids.job_id(int(given)):
            return get_job(job_id)
    raise JobNotFoundError(
        f"this fleet has no experiment or trial {given}. Determined's own ids are not carried over; give a job's id "
        "or name, as `fleet jobs` lists them"
    )
