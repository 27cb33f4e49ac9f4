"""A request for a job or a sweep. It keeps its source document, so that errors can name a file and a line."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fleet.client.display import console
from fleet.client.job import Job
from fleet.client.submission import submitting
from fleet.launch.documents import Document, typed
from fleet.model import sweep_section
from fleet.model.errors import FieldError
from fleet.model.fields import unknown_key
from fleet.model.run_inputs import RunInputs
from fleet.model.spec import CLIENT_FIELDS, REPEATABLE_FIELDS, JobSpec

FILE_KEYS = (JobSpec.model_fields.keys() - CLIENT_FIELDS) | {"sweep"}


@dataclass(frozen=True)
class Request:
    document: Document
    fields: dict[str, Any]
    folder: Path
    warnings: tuple[str, ...] = ()
    sweep: sweep_section.SweepSection | None = None
    settings: dict[str, str] | None = None
    """For an experiment: the settings that affect its result, apart from its command and hyperparameters."""

    def resolved(self) -> dict[str, Any]:
        """The validated spec with every default filled in. This does not contact the fleet."""
        spec = self.checked()[0]
        unset = {name for name in CLIENT_FIELDS if not getattr(spec, name)}
        shown = {**spec.model_dump(mode="json", exclude=unset), "resume": spec.resume}
        return {**shown, "sweep": self.sweep.model_dump(mode="json")} if self.sweep else shown

    def submit(self) -> Job:
        spec, folder = self.checked()
        self.warn()
        if self.sweep:
            from fleet.launch import sweeps

            return sweeps.submit(self.sweep, spec, folder)
        packed = submitting.pack_command(self.fields, self.folder)
        return submitting.submit(replace(packed, inputs=replace(packed.inputs or RunInputs(), config=self.settings)))

    def warn(self) -> None:
        for warning in self.warnings:
            console.say(f"warning: {warning}")

    def checked(self) -> tuple[JobSpec, Path]:
        """The validated spec, and the folder that it is to run in."""
        with self.document.locating_errors():
            spec, folder = submitting.resolve(self.fields, self.folder)
        with self.document.locating_errors("command"):
            submitting.check_script(spec, folder)
        with self.document.locating_errors():
            submitting.check_environment(spec, folder)
        with self.document.locating_errors("resume"):
            spec.check_resume(is_sweep=self.sweep is not None)
        if self.sweep:
            from fleet.launch import sweeps

            with self.document.locating_errors("sweep"):
                sweeps.check(self.sweep, spec, folder)
        return spec, folder


def request_for(document: Document, given: Mapping[str, Any], folder: Path, warnings: tuple[str, ...] = ()) -> Request:
    fields = {name: typed(value) if name in ("params", "sweep") else value for name, value in given.items()}
    with document.locating_errors():
        if unknown := fields.keys() - FILE_KEYS - REPEATABLE_FIELDS:
            name = min(unknown)
            raise FieldError([((name,), unknown_key((name,), {*FILE_KEYS, "entrypoint"}))])
        fields, sweep = sweep_section.split(fields)
    return Request(document, fields, folder, warnings, sweep)
