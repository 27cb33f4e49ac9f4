"""Storing a packed job, and entering it in Redis."""

import hashlib
import itertools
import os
import pickletools
import sys
from dataclasses import replace
from typing import Any

from fleet.client.backend import PackedJob
from fleet.client.direct.redis_connection import RedisConnection
from fleet.model import layout
from fleet.model.errors import SpecError, UnavailableError
from fleet.model.spec import Submitter
from fleet.store import ownership
from fleet.store.jobs import admission, predecessors, sweep_runs
from fleet.store.jobs.history import History, runs_of
from fleet.store.objects.storage import open_storage

_MOST_OPCODES = 200_000
"""Scanning this many takes a tenth of a second. An array counts as one, whatever its size."""
_LONGEST_PATH = 4096


def submit(
    connection: RedisConnection, job_id: str, packed: PackedJob, place: tuple[str, str] | None, owner: str | None
) -> None:
    spec, local = packed.spec, connection.local
    digests = {role: hashlib.sha256(data).hexdigest() for role, data in packed.blobs.items()}
    update: dict[str, Any] = {"code": digests["code"]} if "code" in digests else {}
    with connection.using() as redis:
        storage = connection.storage()
        if not connection.established:  # No coordinator has led this Redis, so none has checked whose the storage is.
            ownership.require(storage, ownership.claimant(redis, connection.address, storage))
        by_key = {layout.blob(digests[role]): data for role, data in packed.blobs.items()}
        pickles = [by_key.get(layout.blob(part.blob)) for part in (spec.function, spec.sweep) if part and part.blob]
        try:
            paths = {path for pickled in filter(None, pickles) for path in _paths_in(pickled)}
        except (LookupError, ValueError) as error:
            raise SpecError(f"the job's function is not a pickle: {error}") from None
        variables = None
        if local:
            earlier = predecessors.look_up(redis, storage, spec).awaited
            variables = local.remember_environment(job_id, spec, packed.import_path, earlier)
            update["submitter"] = Submitter(python=sys.executable, environment_file=str(variables))
        inputs = packed.inputs
        if inputs and inputs.shell_variables is not None:
            inherited = {name: text for name, text in inputs.shell_variables.items() if name not in spec.secrets}
            inputs = replace(inputs, shell_variables=inherited if variables else None)
        spec = spec.model_copy(update=update)
        try:
            admission.submit(
                redis, storage, job_id, spec, place, by_key, paths, inputs, owner=owner, provenance=packed.provenance
            )
        except BaseException as error:
            # After an UnavailableError, the job may yet run.
            if local and variables and not isinstance(error, UnavailableError):
                local.forget_environment(variables)
            raise
    store_sweep(connection, job_id, packed)


def store_sweep(connection: RedisConnection, job_id: str, packed: PackedJob) -> None:
    """Store what a submitted sweep is restored from, and make its folder lead to it. It is safe to repeat."""
    if packed.spec.sweep and (definition := packed.blobs.get("sweep")):
        with connection.using() as redis:
            record = History(redis, connection.storage).record(job_id)
        if runs := runs_of(record):
            open_storage(record["home"]).put(layout.sweep_definition(job_id), definition)
            sweep_runs.take_name(record["home"], record["root"], runs)


def _paths_in(pickled: bytes) -> set[str]:
    """The absolute paths in a pickle, such as those in a trainer's config, found without loading it.

    A pathlib.Path is a run of strings, any of which may be a reference to an earlier one.
    """
    paths: set[str] = set()
    memo: list[str | None] = []
    top, run = None, ""
    for opcode, argument, _ in itertools.islice(pickletools.genops(pickled), _MOST_OPCODES):
        if opcode.name == "MEMOIZE":
            memo.append(top)
        elif opcode.name != "FRAME":
            top = memo[argument] if opcode.name.endswith("BINGET") and isinstance(argument, int) else argument
            top = top if isinstance(top, str) and len(top) < _LONGEST_PATH and "\0" not in top else None
            if top and (run or top.startswith("/")) and len(run) < _LONGEST_PATH:
                paths.add(run := os.path.join(run, top))
            else:
                run = ""
    return paths
