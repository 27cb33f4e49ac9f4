"""The variables by which other processes learn that `import ray` or `import determined` is to give Fleet."""

import os
from collections.abc import Iterable, Mapping

FACES = "FLEET_COMPAT"
_SITE_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "compat", "site")


def enable(faces: Iterable[str]) -> None:
    """For this process's children, and for the jobs that it submits."""
    os.environ[FACES] = ",".join(faces)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (_SITE_FOLDER, os.environ.get("PYTHONPATH"))))


def for_spec() -> dict[str, dict[str, str]]:
    """Defaults for the spec of a job that this process submits."""
    return {"env": {FACES: os.environ[FACES]}} if os.environ.get(FACES) else {}


def removed_from(variables: Mapping[str, str]) -> dict[str, str]:
    """The local fleet serves other programs too, and a changed PYTHONPATH would cost a job its warm start."""
    kept = dict(variables)
    if kept.pop(FACES, None) and "PYTHONPATH" in kept:
        entries = [entry for entry in kept.pop("PYTHONPATH").split(os.pathsep) if entry != _SITE_FOLDER]
        if entries:
            kept["PYTHONPATH"] = os.pathsep.join(entries)
    return kept
