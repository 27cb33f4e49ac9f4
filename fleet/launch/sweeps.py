"""The `sweep` section of a job file, which makes the job's command the trainable of a `Tuner`."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from fleet import tune
from fleet.client.display import console
from fleet.client.job import Job
from fleet.client.submission.start_from import JobReference
from fleet.launch import sweep_components
from fleet.launch.documents import typed
from fleet.model.errors import FieldError, SpecError
from fleet.model.fields import Amount, Model, Seconds, Text, Whole, explained
from fleet.model.spec import JobSpec

Count = Annotated[Whole, Field(ge=1)]
Part = str | dict[str, Any]


class SweepSection(Model):
    space: dict[str, Any] = {}
    metric: Text | None = None
    mode: Literal["min", "max"] | None = None
    num_samples: Annotated[Whole, Field(ge=-1)] = 1
    max_concurrent_trials: Count | None = None
    max_pending_trials: Count | None = None
    time_budget_s: Seconds | None = None
    searcher: Part | None = None
    scheduler: Part | None = None
    stop: dict[Text, float] = {}
    stopper: Part | None = None
    fail_fast: bool = False
    needs_success: bool = True
    """The sweep fails if all of its trials do."""
    restore: Text | None = None
    """The id or the path of a sweep to restore."""
    errored: Literal["resume", "restart"] | None = None
    """What a restore does with the sweep's failed trials."""
    callbacks: list[Part] = []
    bundles: list[dict[Text, Amount]] = []
    """Resources to reserve in addition to the job's own, for `tune.get_executor()`."""

    def check(self, spec: JobSpec, folder: Path) -> None:
        with _importing_from(folder):
            self._tuner(spec, folder)._check(spec.command or [])

    def submit(self, spec: JobSpec, folder: Path) -> Job:
        with _importing_from(folder):
            tuner = self._tuner(spec, folder)
            if self.restore:
                console.say(f"{self.restore} goes on with this file's job and constants, and with its own search")
                failed = {f"{self.errored}_errored": True} if self.errored else {}
                tuner = tune.Tuner.restore(self.restore, tuner._bound, param_space=tuner._space, **failed)  # type: ignore[arg-type]
            tuner._needs_success = self.needs_success
            return tuner.submit()

    def _tuner(self, spec: JobSpec, folder: Path) -> tune.Tuner:
        def part(role: str) -> Any:
            return getattr(self, role) and sweep_components.build(role, getattr(self, role), ("sweep", role))

        if self.stop and self.stopper:
            raise SpecError("give sweep.stop or sweep.stopper, but not both")
        if self.errored and not self.restore:
            raise SpecError("sweep.errored is for a sweep that sweep.restore names")
        options = spec.model_dump(exclude_defaults=True)
        if "checkpoint_order" in spec.model_fields_set:
            options["checkpoint_order"] = spec.checkpoint_order
        if spec.start_from and "://" not in spec.start_from and not spec.start_from.startswith("/"):
            options["start_from"] = JobReference(spec.start_from)
        script = tune.Script(**options, helpers=self.bundles)
        script._folder = folder
        limits = self.model_dump(
            include={"num_samples", "max_concurrent_trials", "max_pending_trials", "time_budget_s"}
        )
        callbacks = [
            sweep_components.build("callback", each, ("sweep", "callbacks", n)) for n, each in enumerate(self.callbacks)
        ]
        return tune.Tuner(
            script,
            param_space={
                name: sweep_components.space(value, ("sweep", "space", name)) for name, value in self.space.items()
            },
            tune_config=tune.TuneConfig(self.mode, self.metric, part("searcher"), part("scheduler"), **limits),
            run_config=tune.RunConfig(
                stop=self.stop or part("stopper"),
                failure_config=tune.FailureConfig(fail_fast=self.fail_fast),
                callbacks=callbacks,
            ),
        )


def parse(section: object) -> SweepSection:
    try:
        return SweepSection.model_validate(typed(section))
    except ValidationError as error:
        raise explained(error, SweepSection.model_fields, ("sweep",)) from None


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
