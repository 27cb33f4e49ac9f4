"""From a command, a job file or a mapping to a submitted job or sweep."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fleet.client.job import Job
from fleet.client.submission import job_environment, start_from
from fleet.client.submission.runtime_env import interpreter
from fleet.client.submission.submitting import Command, merge_options, words
from fleet.launch import documents
from fleet.launch.documents import Document
from fleet.launch.requests import Request, request_for
from fleet.model import layout
from fleet.model.errors import SpecError
from fleet.system.requirements import requirements

Target = Command | Mapping[str, Any] | None

_EXPERIMENTS_KEYS = {"entrypoint", "hyperparameters", "searcher"}
_PATHS = ("working_dir", "storage_path")


def submit(target: Target = None, /, **options: Any) -> Job:
    """Queue a job and return its handle.

    `target` is a script, a job or experiment file, a command (a list, or a string to split) or a spec as a mapping.
    `options` are the spec's keys, such as `workers=2`, and win over the target's own.
    """
    return read(target, options).submit()


def read(
    target: Target, options: Mapping[str, Any], assignments: Iterable[str] = (), *, submitting: bool = True
) -> Request:
    """The options win over the assignments, and those over the target. Unless `submitting`, it contacts nothing."""
    document, folder = _document(target)
    assignments = list(assignments)
    if document.path and "pip" in document.fields and not _runs_archive(document, options, assignments):
        with document.locating_errors("pip"):
            document.fields["pip"] = requirements(document.fields["pip"], folder)
    for assignment in assignments:
        document.set(assignment)
    document.lines |= {(name,): 0 for name, value in options.items() if not isinstance(value, Mapping)}
    fields = merge_options({name: value for name, value in document.fields.items() if value is not None}, options)
    # `x-` keys only hold YAML anchors, as in a Compose file, and `$schema` is for editors.
    fields = {str(name): value for name, value in fields.items() if not str(name).startswith(("x-", "$schema"))}
    if fields.keys() & {"command", "function"} or not fields.keys() & _EXPERIMENTS_KEYS:
        return request_for(document, fields, folder)
    from fleet.launch.experiment.request import Experiment

    return Experiment(document, fields, folder).request(submitting=submitting)


def is_job_file(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in (".yaml", ".yml", ".json")


def _document(target: Target) -> tuple[Document, Path]:
    if target is None or isinstance(target, Mapping):
        return Document(dict(target or {})), Path.cwd()
    command = words(target)
    if not (command and isinstance(command[0], str) and is_job_file(command[0])):
        return Document({"command": command}), Path.cwd()
    if len(command) > 1:
        raise SpecError(f"a job file takes no arguments (got {command[1]!r}); put options before it, and use --set")
    document, folder = documents.load(Path(command[0])), Path(command[0]).absolute().parent
    fields = document.fields
    fields["python"] = interpreter(fields.get("python"), folder)
    fields |= job_environment.with_absolute_paths(fields, folder)
    for name in _PATHS:
        if isinstance(given := fields.get(name), str) and "://" not in given:
            fields[name] = os.path.abspath(folder / os.path.expanduser(given))
    if "start_from" in fields:
        with document.locating_errors("start_from"):
            fields["start_from"] = start_from.normalize(fields["start_from"], folder)
    if isinstance(fields.get("command"), list):
        fields["command"] = list(map(_as_word, fields["command"]))
    return document, folder


def _runs_archive(document: Document, options: Mapping[str, Any], assignments: list[str]) -> bool:
    """Whether the job's code is a zip, in which case its requirements files are read from that."""
    overridden = Document({"working_dir": document.fields.get("working_dir")})
    for assignment in assignments:
        if assignment.startswith("working_dir="):
            overridden.set(assignment)
    return layout.is_archive(str({**overridden.fields, **options}.get("working_dir")))


def _as_word(item: object) -> object:
    """In a list, YAML takes an unquoted `{lr}` for a mapping."""
    return f"{{{next(iter(item))}}}" if isinstance(item, dict) and list(item.values()) == [None] else item
