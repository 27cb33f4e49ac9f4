"""Snapshots of a sweep's state. They only shorten a replay: the journal alone is enough to continue from."""

import json
import random
import sys
from dataclasses import dataclass
from typing import Any

from fleet.model import layout
from fleet.model.errors import FormatError, MissingObjectError
from fleet.model.version import VERSION
from fleet.store import documents
from fleet.store.objects.storage import Storage
from fleet.system import pickles
from fleet.train import pickling
from fleet.tune.engine.params import SpaceObjects
from fleet.tune.engine.state import SweepState


@dataclass
class Snapshot(pickles.RenamedAttributes):
    run: str
    cursor: int
    step: str
    """The id of the last step that it includes. If the journal has another step there, Redis has lost this one."""
    state: SweepState
    callbacks: list[Any]
    generators: tuple[Any, Any]


def encode(snapshot: Snapshot, objects: SpaceObjects) -> bytes:
    return json.dumps({"version": 1, "fleet": VERSION}).encode() + b"\n" + objects.dumps(snapshot)


def why_unpicklable(state: SweepState, callbacks: list[Any]) -> str:
    """Say which part of a snapshot cannot be pickled."""
    trail, found = pickling.culprit({**vars(state.algorithms), "callbacks' state": callbacks})
    return f"its {trail} is a {type(found).__name__}, which cannot be pickled" if trail else "it cannot be pickled"


def load(home: Storage, run: str, objects: SpaceObjects) -> Snapshot | None:
    """Return the run's snapshot, if it has one. Raise `FormatError` if this version cannot use it."""
    try:
        header, _, data = home.get(layout.sweep_snapshot(run)).partition(b"\n")
    except MissingObjectError:
        return None
    try:
        documents.parse(header, "it")
        snapshot: Snapshot = objects.loads(data)
    except Exception as error:  # Unpickling runs the user's code, which can raise anything.
        raise FormatError(f"the snapshot of {run} cannot be loaded ({type(error).__name__}: {error})") from error
    return snapshot


def generators() -> tuple[Any, Any]:
    """Return the states of the global random generators, which users' searchers often draw from."""
    numpy = sys.modules.get("numpy")
    return random.getstate(), numpy and numpy.random.get_state()


def set_generators(states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    if states[1] is not None:
        import numpy

        numpy.random.set_state(states[1])


def seed_generators(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
