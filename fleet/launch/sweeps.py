"""The `sweep` section of a job file or a queue message, which makes the job's command the trainable of a `Tuner`."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fleet import tune
from fleet.client.display import console
from fleet.client.job import Job
from fleet.client.submission.start_from import JobReference
from fleet.launch import sweep_components
from fleet.model.errors import FieldError
from fleet.model.records import JobRecord
from fleet.model.spec import JobSpec
from fleet.model.sweep_section import SweepSection
from fleet.tune.engine.definition import Definition
from fleet.tune.runtime import packaging
from fleet.tune.tuner import locate


def check(section: SweepSection, spec: JobSpec, folder: Path) -> None:
    """Check as much as is possible without a fleet."""
    with _importing_from(folder):
        packaging.dry_run(_new_tuner(section, spec, folder)._define(None), spec.command)


def submit(section: SweepSection, spec: JobSpec, folder: Path) -> Job:
    with _importing_from(folder):
        tuner = _tuner(section, spec, folder)
        if section.restore:
            tuner._root, tuner._job_id = locate(section.restore)
        return tuner.submit()


def define_queued(spec: JobSpec, before: JobRecord | None) -> Definition:
    """Build a queued sweep in its driver, whose working folder has the job's code. `before` is the job it restores."""
    assert spec.sweep
    section = SweepSection.model_validate(json.loads(spec.sweep.section or ""))
    with _importing_from(Path.cwd()):
        return _tuner(section, spec, Path.cwd())._define(before)


def _tuner(section: SweepSection, spec: JobSpec, folder: Path) -> tune.Tuner:
    tuner = _new_tuner(section, spec, folder)
    if section.restore:
        console.say(f"{section.restore} goes on with this file's job and constants, and with its own search")
        tuner = tune.Tuner(tuner._bound, param_space=tuner._space)
        tuner._restoring = {"resume_unfinished": True, "errored": section.errored}
    tuner._needs_success = section.needs_success
    return tuner


def _new_tuner(section: SweepSection, spec: JobSpec, folder: Path) -> tune.Tuner:
    def part(role: str) -> Any:
        return getattr(section, role) and sweep_components.build(role, getattr(section, role), ("sweep", role))

    options = spec.model_dump(exclude_defaults=True, exclude={"helpers", "sweep"})
    if "checkpoint_order" in spec.model_fields_set:
        options["checkpoint_order"] = spec.checkpoint_order
    if spec.start_from and "://" not in spec.start_from and not spec.start_from.startswith("/"):
        options["start_from"] = JobReference(spec.start_from)
    script = tune.Script(**options, helpers=section.bundles)
    script._folder = folder
    limits = section.model_dump(include={"num_samples", "max_concurrent_trials", "max_pending_trials", "time_budget_s"})
    callbacks = [
        sweep_components.build("callback", each, ("sweep", "callbacks", n)) for n, each in enumerate(section.callbacks)
    ]
    return tune.Tuner(
        script,
        param_space={
            name: sweep_components.space(value, ("sweep", "space", name)) for name, value in section.space.items()
        },
        tune_config=tune.TuneConfig(section.mode, section.metric, part("searcher"), part("scheduler"), **limits),
        run_config=tune.RunConfig(
            stop=section.stop or part("stopper"),
            failure_config=tune.FailureConfig(fail_fast=section.fail_fast),
            callbacks=callbacks,
        ),
    )


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Import users' searchers and callbacks from the job file's folder. A wrong type is an error in the file."""
    sys.path.insert(0, str(folder))
    try:
        yield
    except TypeError as error:
        raise FieldError([(("sweep",), str(error))]) from None
    finally:
        sys.path.remove(str(folder))
