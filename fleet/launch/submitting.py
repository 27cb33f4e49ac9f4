"""From a command, a job file or a mapping to a submitted job or sweep."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fleet.client import submission
from fleet.client.job import Job
from fleet.client.runtime_env import interpreter, requirements
from fleet.launch import documents
from fleet.launch.documents import Document
from fleet.model.errors import FieldError, SpecError
from fleet.model.fields import unknown_key
from fleet.model.spec import CLIENT_FIELDS, JobSpec

if TYPE_CHECKING:
    from fleet.launch.sweeps import SweepSection

Target = submission.Command | Mapping[str, Any] | None

FILE_KEYS = (JobSpec.model_fields.keys() - CLIENT_FIELDS) | {"sweep"}
_PATHS = ("working_dir", "storage_path", "start_from")


@dataclass(frozen=True)
class Request:
    """A job as it was asked for, with the document that its mistakes are to be found in."""

    document: Document
    fields: dict[str, Any]
    folder: Path
    sweep: "SweepSection | None" = None

    def resolved(self) -> dict[str, Any]:
        """Checked, and with every default filled in. Contacts nothing."""
        shown = self._checked()[0].model_dump(mode="json", exclude=set(CLIENT_FIELDS))
        return {**shown, "sweep": self.sweep.model_dump(mode="json")} if self.sweep else shown

    def submit(self) -> Job:
        spec, folder = self._checked()
        if self.sweep:
            return self.sweep.submit(spec, folder)
        return submission.submit(submission.pack_command(self.fields, self.folder))

    def _checked(self) -> tuple[JobSpec, Path]:
        with self.document.blamed():
            spec, folder = submission.resolve(self.fields, self.folder)
        with self.document.blamed("command"):
            submission.check_script(spec, folder)
        if self.sweep:
            with self.document.blamed("sweep"):
                self.sweep.check(spec, folder)
        return spec, folder


def submit(target: Target = None, /, **options: Any) -> Job:
    """Queue a job and return its handle.

    `target` is a script, a job file, a command (a list, or a string to split) or a spec as a mapping.
    `options` are the spec's keys, such as `workers=2`, and win over the target's own.
    """
    return read(target, options).submit()


def read(target: Target, options: Mapping[str, Any], assignments: Iterable[str] = ()) -> Request:
    """The options win over the assignments, and those over the target."""
    document, folder = _document(target)
    for assignment in assignments:
        document.set(assignment)
    document.lines |= {(name,): 0 for name, value in options.items() if not isinstance(value, Mapping)}
    fields = submission.overlaid({name: value for name, value in document.fields.items() if value is not None}, options)
    with document.blamed():
        # What only anchors are kept under, as in a Compose file, and what editors look for.
        fields = {str(name): value for name, value in fields.items() if not str(name).startswith(("x-", "$schema"))}
        for name in fields.keys() - FILE_KEYS - (CLIENT_FIELDS if document.path is None else set()):
            raise FieldError([((name,), unknown_key((name,), FILE_KEYS))])
        if (section := fields.pop("sweep", None)) is None:
            return Request(document, fields, folder)
        from fleet.launch import sweeps

        return Request(document, fields, folder, sweeps.parse(section))


def is_job_file(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in (".yaml", ".yml", ".json")


def _document(target: Target) -> tuple[Document, Path]:
    if target is None or isinstance(target, Mapping):
        return Document(dict(target or {})), Path.cwd()
    command = submission.words(target)
    if not (command and isinstance(command[0], str) and is_job_file(command[0])):
        return Document({"command": command}), Path.cwd()
    if len(command) > 1:
        raise SpecError(f"a job file takes no arguments (got {command[1]!r}); put options before it, and use --set")
    document, folder = documents.load(Path(command[0])), Path(command[0]).absolute().parent
    fields = document.fields
    fields["python"] = interpreter(fields.get("python"), folder)
    for name in _PATHS:
        if isinstance(given := fields.get(name), str) and "://" not in given:
            fields[name] = os.path.abspath(folder / os.path.expanduser(given))
    if isinstance(fields.get("command"), list):
        fields["command"] = list(map(_as_word, fields["command"]))
    if "pip" in fields:
        with document.blamed("pip"):
            fields["pip"] = requirements(fields["pip"], folder)
    return document, folder


def _as_word(item: object) -> object:
    """In a list, YAML takes an unquoted `{lr}` for a mapping."""
    return f"{{{next(iter(item))}}}" if isinstance(item, dict) and list(item.values()) == [None] else item
