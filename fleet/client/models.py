"""Named models: checkpoints that are kept under a name and a version, whatever becomes of their jobs."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from fleet.client import connection
from fleet.client.checkpoint import Checkpoint
from fleet.client.submission import start_from
from fleet.model import limits, model_names
from fleet.model.errors import MissingObjectError, SpecError
from fleet.store.documents import Document

_CHOICES = 5


@dataclass(frozen=True)
class Model:
    """One version of a model. `str` gives NAME@VERSION, and `start_from` takes either that or the model itself."""

    name: str
    version: int
    path: str = field(repr=False)
    job: str | None = field(repr=False)
    owner: str | None = field(repr=False)
    added_at: float = field(repr=False)
    metrics: dict[str, Any] = field(repr=False, compare=False)
    git: dict[str, Any] | None = field(repr=False, compare=False)

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.path)

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"


def add_model(name: str, source: Any) -> Model:
    """Keep a committed checkpoint as the next version of `name`. `source` is anything that `start_from` takes."""
    model_names.check(name)
    given = start_from.normalize(source, Path.cwd())
    if not (given and isinstance(given, str)):
        raise SpecError(f"a model is made from a job, a run's folder or a checkpoint (got {source!r})")
    backend, request_id = connection.current(), os.urandom(16).hex()
    tried = [backend.resolve_start(given)]
    while True:
        try:
            if added := backend.add_model(name, tried[-1], request_id, limits.LONGEST_WAIT_S):
                return _model(added)
        except MissingObjectError:
            # Retention may delete the chosen checkpoint of a running job, which then has a newer or a better one.
            if given in tried or len(tried) == _CHOICES or (path := backend.resolve_start(given)) in tried:
                raise
            tried.append(path)


def list_models(name: str | None = None) -> list[Model]:
    """The versions of one model or of all, newest first."""
    return list(map(_model, connection.current().models(name)))


def get_model(reference: str) -> Model:
    """The version that NAME@VERSION names."""
    if model := find(reference):
        return model
    model_names.split(reference)
    raise MissingObjectError(model_names.missing(reference))


def remove_model(reference: str | Model) -> None:
    """Delete a version and its files. It is refused while an unfinished job needs them."""
    connection.current().remove_model(str(reference), os.urandom(16).hex())


def find(text: str) -> Model | None:
    named = model_names.match(text)
    return next((each for each in list_models(named[0]) if each.version == named[1]), None) if named else None


def _model(document: Document) -> Model:
    return Model(**{each.name: document[each.name] for each in fields(Model)})
