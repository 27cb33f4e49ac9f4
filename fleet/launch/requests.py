"""A job or a sweep as it was asked for, with the document that its mistakes are to be found in."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fleet.client import submission
from fleet.client.job import Job
from fleet.launch.documents import Document, typed
from fleet.model.errors import FieldError
from fleet.model.fields import unknown_key
from fleet.model.spec import CLIENT_FIELDS, JobSpec

if TYPE_CHECKING:
    from fleet.launch.sweeps import SweepSection

FILE_KEYS = (JobSpec.model_fields.keys() - CLIENT_FIELDS) | {"sweep"}


@dataclass(frozen=True)
class Request:
    document: Document
    fields: dict[str, Any]
    folder: Path
    warnings: tuple[str, ...] = ()
    sweep: "SweepSection | None" = None

    def resolved(self) -> dict[str, Any]:
        """Checked, and with every default filled in. Contacts nothing."""
        shown = self._checked()[0].model_dump(mode="json", exclude=set(CLIENT_FIELDS))
        return {**shown, "sweep": self.sweep.model_dump(mode="json")} if self.sweep else shown

    def submit(self) -> Job:
        spec, folder = self._checked()
        self.warn()
        if self.sweep:
            return self.sweep.submit(spec, folder)
        return submission.submit(submission.pack_command(self.fields, self.folder))

    def warn(self) -> None:
        for warning in self.warnings:
            from fleet.client import console

            console.say(f"warning: {warning}")

    def _checked(self) -> tuple[JobSpec, Path]:
        with self.document.blamed():
            spec, folder = submission.resolve(self.fields, self.folder)
        with self.document.blamed("command"):
            submission.check_script(spec, folder)
        if self.sweep:
            with self.document.blamed("sweep"):
                self.sweep.check(spec, folder)
        return spec, folder


def request_for(document: Document, given: Mapping[str, Any], folder: Path, warnings: tuple[str, ...] = ()) -> Request:
    fields = {name: typed(value) if name == "params" else value for name, value in given.items()}
    with document.blamed():
        for name in fields.keys() - FILE_KEYS - (CLIENT_FIELDS if document.path is None else set()):
            raise FieldError([((name,), unknown_key((name,), {*FILE_KEYS, "entrypoint"}))])
        if (section := fields.pop("sweep", None)) is None:
            return Request(document, fields, folder, warnings)
        if fields.get("params"):
            raise FieldError([(("params",), "a sweep's trials get no params; put constants in sweep.space")])
        from fleet.launch import sweeps

        return Request(document, fields, folder, warnings, sweeps.parse(section))
