"""Turns the spec in a `fleet.submit` message into a `JobSpec`. It says what a job file can, but has no folder."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fleet.model import codec, credentials, layout, sweep_section
from fleet.model.errors import SpecError
from fleet.model.events import Submitted
from fleet.model.jobs import Job
from fleet.model.spec import Gang, JobSpec, Sweep, check_size, parse_spec
from fleet.model.sweep_section import SweepSection
from fleet.system.settings import absolute

PREVIOUS = "previous"
"""In a spec, the name of the job whose result the previous step gave."""


def parse(given: object, previous: Sequence[Any], parent_id: str | None, time_limits: Sequence[Any]) -> JobSpec:
    """`previous` has the value that came before the spec, if one did. `time_limits` are Celery's hard and soft ones."""
    section = None
    if isinstance(given, Mapping):
        given, section = sweep_section.split(_fields(given))
        if section:
            given["helpers"] = section.bundles
    spec = parse_spec(given)
    for name in ("confined_to", "previous", "resume_drill", "submitter", "trial"):
        if getattr(spec, name):
            raise SpecError(f"unknown key {name!r}")
    changes = _locations(spec)
    if spec.command and spec.command[0].endswith(".py"):
        changes["command"] = ["python", *spec.command]
    if limits := [parse_spec({"command": "-", "time_limit_s": each}).time_limit_s for each in time_limits if each]:
        if section:
            raise SpecError(
                "a sweep cannot have Celery's time_limit; set sweep.time_budget_s, or time_limit_s for a trial"
            )
        changes["time_limit_s"] = min(filter(None, (*limits, spec.time_limit_s)))
    spec = spec.model_copy(update=changes)
    if previous:
        spec = _naming_previous(spec, previous[0], parent_id)
    if section and previous and section.restore == PREVIOUS:
        section = section.model_copy(update={"restore": _previous_id(previous[0], parent_id)})
    if section:
        spec = _as_sweep(spec, section)
    # Some values can be written and not read back, such as those that are nested very deeply.
    codec.decode_event(codec.encode_event(Submitted(Job("", spec, "", "", "", 0.0))))
    return spec


def _fields(given: Mapping[str, Any]) -> dict[str, Any]:
    if "entrypoint" in given and "command" not in given:
        raise SpecError("entrypoint: the queue does not take experiment files; give a command, and a sweep section")
    return {key: value for key, value in given.items() if value is not None and not key.startswith(("x-", "$schema"))}


def _as_sweep(spec: JobSpec, section: SweepSection) -> JobSpec:
    """The section is only stored here. It can name users' classes, so it is built by the driver, on a node."""
    if spec.working_dir and not layout.is_archive(spec.working_dir):
        raise SpecError(
            "working_dir: each trial of a sweep runs in a copy of the code, so give a .zip file or what `fleet pack` "
            "prints, and not a folder on the nodes"
        )
    given = section.model_dump(exclude_defaults=True)
    credentials.check_spec({}, {"sweep": given})
    credentials.check_location(section.restore or "")
    metric, mode = section.ranking()
    gang = Gang.model_construct(**{name: getattr(spec, name) for name in Gang.model_fields})
    sweep = Sweep(section=json.dumps(given), python="", import_path=["."], metric=metric, mode=mode, gangs=[gang])
    check_size(spec := spec.model_copy(update={"sweep": sweep}))
    return spec


def _locations(spec: JobSpec) -> dict[str, Any]:
    if spec.python and "/" in spec.python and not spec.python.startswith(("/", "~")):
        raise SpecError(f"python must be a program's name or an absolute path on the queue (got {spec.python!r})")
    found = {}
    for name in ("working_dir", "storage_path", "start_from"):
        location = getattr(spec, name)
        if location and ("://" in location or location.startswith("/")):
            found[name] = absolute(location)
        elif location and name != "start_from":  # That one may name a job.
            raise SpecError(f"{name} must be an absolute path on the queue (got {location!r})")
    folder = found.get("working_dir", "")
    if re.search(r"://|\.(tar(\.\w+)?|tgz|7z)$", folder) and not layout.is_archive(folder):
        raise SpecError("working_dir takes a folder on the nodes, a .zip file, or what `fleet pack` prints")
    return found


def _previous_id(value: Any, parent_id: str | None) -> str:
    if isinstance(value, dict) and "state" in value and isinstance(value.get("id"), str):
        return str(value["id"])
    if parent_id and value == parent_id:  # An errback is given the id of the task that failed.
        return parent_id
    raise SpecError(
        f"the spec names the job {PREVIOUS!r}, but the previous step gave a {type(value).__name__} that is not one "
        "job's result; name the job by its id, or read the value from the file at FLEET_PREVIOUS"
    )


def _naming_previous(spec: JobSpec, value: Any, parent_id: str | None) -> JobSpec:
    """After a sweep, `input` and `start_from` mean its best trial, which is what its result describes."""
    trial = value.get("trial") if isinstance(value, dict) else None

    def named(name: str, *, files: bool = False) -> str:
        if name != PREVIOUS:
            return name
        job_id = _previous_id(value, parent_id)
        return trial if files and isinstance(trial, str) else job_id

    changes: dict[str, Any] = {
        key: list(map(named, getattr(spec, key))) for key in ("after", "after_any", "after_failure")
    }
    changes["input"] = [f"{named(job, files=True)}:{path}" for job, path in spec.inputs]
    if spec.start_from:
        source, which = layout.split_start(spec.start_from)
        changes["start_from"] = f"{named(source)}:{which}" if which else named(source)
        if source == PREVIOUS and trial:
            path = value.get("checkpoint" if which == "latest" else "best_checkpoint")
            changes["start_from"] = path if isinstance(path, str) else changes["start_from"]
    return spec.model_copy(update=changes)
