"""What a job that a rank submits takes from the rank's own job: its environment and its code."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fleet.client import connection
from fleet.client.driver_backend import FOLDER_VARIABLE
from fleet.model import codec, images
from fleet.model.provenance import GitState, Parent, Provenance
from fleet.model.spec import JobSpec
from fleet.store.jobs import code

_INHERITED = ("python", "pip", "secrets", "pool", "project", "uv", "conda", "image", "mount", "startup_hook")
_PACKAGES = ("python", "pip", "uv", "conda")


def _submits_to_own_fleet() -> bool:
    return FOLDER_VARIABLE in os.environ and not (connection.defaults().address or "FLEET_REDIS_URL" in os.environ)


def own_attempt() -> Parent | None:
    """This rank's attempt, unless the jobs that it submits go to another fleet."""
    return Parent(os.environ["FLEET_JOB_ID"], int(os.environ["FLEET_ATTEMPT"])) if _submits_to_own_fleet() else None


def _spec() -> dict[str, Any] | None:
    if not _submits_to_own_fleet():
        return None
    record = connection.current().get(os.environ["FLEET_JOB_ID"])
    return with_pinned_image(record["spec"], record.get("image_digest"))


def with_pinned_image(spec: Mapping[str, Any], digest: str | None) -> dict[str, Any]:
    """A stored spec, changed so that another job that is made from it runs the same image."""
    return {**spec, "image": images.pinned(spec["image"], digest)} if spec.get("image") else dict(spec)


def fields(given: Mapping[str, Any]) -> dict[str, Any]:
    """Defaults for the spec of a new job that has been `given` these keys. Outside a rank there are none."""
    if (spec := _spec()) is None:
        return {}
    variables = {name: value for name, value in spec["env"].items() if not name.startswith(("FLEET_", "MASTER_"))}
    replaced = _PACKAGES if any(given.get(name) for name in ("uv", "conda", "image")) else ()
    return {**{name: spec[name] for name in _INHERITED if name in spec and name not in replaced}, "env": variables}


def provenance() -> Provenance:
    """For a job that runs the same code as this rank's job."""
    return provenance_of(os.environ["FLEET_JOB_ID"])


def provenance_of(job_id: str) -> Provenance:
    backend = connection.current()
    if (git := backend.get(job_id).get("git")) is None:
        return Provenance()
    return Provenance(codec.from_document(GitState, git), backend.patch(job_id) if git["dirty"] else b"")


def same_code(spec: JobSpec, folder: Path, script: Path | None) -> JobSpec | None:
    """The spec of a job that runs in what this rank's job started with, if that has the script.

    The rank's folder is not sent again, since it may be full of checkpoints and logs by now.
    """
    if spec.working_dir or (parent := _spec()) is None or not os.path.samefile(folder, os.environ[FOLDER_VARIABLE]):
        return None
    if parent["code"] is None:
        return spec.model_copy(update={"working_dir": parent["working_dir"]}) if parent["working_dir"] else None
    if script and (str(script) in (spec.command or ()) or script.stat().st_mtime != code.UNPACKED_TIME):
        return None
    return spec.model_copy(update={"code": parent["code"]})
