"""From what a user typed to an accepted job. Everything that can be checked is, before anything is stored."""

import functools
import hashlib
import os
import shutil
import site
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fleet.client import connection as connections
from fleet.client.job import Job
from fleet.client.submission import pickled_paths, start_from
from fleet.client.submission.runtime_env import interpreter, requirements
from fleet.model import layers, layout
from fleet.model.errors import SpecError, UnavailableError
from fleet.model.run_inputs import RunInputs
from fleet.model.spec import Function, JobSpec, Submitter, parse_spec, split_command
from fleet.system.settings import absolute

Command = str | os.PathLike[str] | Sequence[str]


@dataclass(frozen=True)
class Parcel:
    """A job that is ready to be stored."""

    spec: JobSpec
    blobs: Mapping[str, bytes]
    import_path: list[str]
    inputs: RunInputs | None = None
    """Of a named run, as far as its spec does not show them."""


def words(command: Command) -> list[str]:
    """A string is split as a shell would, unless it is a file's name."""
    if isinstance(command, str | os.PathLike):
        path = os.fspath(command)
        return [path] if os.path.exists(path) or not isinstance(command, str) else _split(path)
    return [os.fspath(word) if isinstance(word, os.PathLike) else word for word in command]


def resolve(fields: Mapping[str, Any], folder: Path) -> tuple[JobSpec, Path]:
    """The spec of a job that runs a command, and the folder that it is to run in."""
    spec = _merge(fields)
    if spec.code and spec.working_dir:
        raise SpecError("code names a folder that an earlier job sent, so leave out either code or working_dir")
    if spec.command and spec.command[0].endswith(".py"):
        spec = spec.model_copy(update={"command": ["python", *spec.command]})
    folder = Path(spec.working_dir or folder)
    if not folder.is_dir():
        raise SpecError(f"the working folder {folder} does not exist")
    return spec, folder


def check_script(spec: JobSpec, folder: Path) -> Path | None:
    """The script that the command runs, if it plainly runs one."""
    if spec.code or not spec.command:
        return None
    position = layers.script_position(spec.command)
    if position is None:
        return None
    name = spec.command[position]
    script = Path(os.path.abspath(folder / name))
    if not script.is_file():
        where = "" if os.path.isabs(name) else f" in {folder}"
        raise SpecError(f"there is no script {name}{where}; check the path")
    return script


def is_named_run(spec: JobSpec) -> bool:
    return bool(spec.name and spec.storage_path)


def pack_command(fields: Mapping[str, Any], folder: Path, *, always_travel: bool = False) -> Parcel:
    spec, folder = resolve(fields, folder)
    if spec.code or not spec.command:  # It runs again what an earlier job stored.
        return Parcel(spec, {}, ["."])
    parcel = _pack_folder(spec, folder, always_travel)
    if not is_named_run(spec):
        return parcel
    from fleet.client.submission import source_inputs

    return replace(parcel, inputs=source_inputs.of_command(spec.command, folder))


def _pack_folder(spec: JobSpec, folder: Path, always_travel: bool) -> Parcel:
    connection = connections.current()
    script = check_script(spec, folder)
    assert spec.command
    program = spec.command[0]
    if connection.local and program not in ("python", "python3") and not (spec.pip or spec.python):
        found = shutil.which(folder / program if "/" in program else program, path=spec.env.get("PATH"))
        if found is None:
            raise SpecError(
                f"cannot run {program}: it is not a .py script, a job file or an executable on PATH. No shell runs "
                "the command; for one, write sh -c '...'"
            )
    if connection.local and spec.working_dir is None and not always_travel:
        return Parcel(spec.model_copy(update={"working_dir": str(folder)}), {}, _import_path(None))
    from fleet.client.submission import packing

    command = spec.command
    if script:
        if not script.is_relative_to(folder):
            if spec.working_dir:
                raise SpecError(f"{script} is outside the working folder {folder}, so it would not travel")
            folder = script.parent
        position = layers.script_position(command)
        assert position
        command = [*command[:position], str(script.relative_to(folder)), *command[position + 1 :]]
    code = packing.archive(folder, always=script, skip=connection.settings.home)
    spec = spec.model_copy(update={"command": command, "working_dir": None})
    return Parcel(spec, {"code": code}, _import_path(None if connection.local else folder))


def pack_function(
    fields: Mapping[str, Any],
    function: bytes,
    callbacks: bytes | None = None,
    *,
    gated: bool = False,
    fresh: bool = False,
    torch: bool = True,
) -> Parcel:
    connection = connections.current()
    blobs = {"function": function, **({"callbacks": callbacks} if callbacks else {})}
    chosen, folder = connection.defaults.working_dir, None
    if connection.local and not chosen:
        folder, import_path = os.getcwd(), _import_path(None)
    else:
        from fleet.client.submission import packing

        root = Path(chosen) if chosen else _source_root()
        blobs["code"] = packing.archive(root, source_only=not chosen, skip=connection.settings.home)
        import_path = _import_path(root)
    entry = Function(
        blob=digest(function),
        python="{}.{}".format(*sys.version_info),
        callbacks=digest(callbacks) if callbacks else None,
        gated=gated,
        fresh=fresh,
        torch=torch,
        import_path=import_path,
    )
    spec = _merge({**fields, "function": entry}).model_copy(update={"working_dir": folder})
    return Parcel(spec, blobs, import_path)


def submit(parcel: Parcel, job_id: str | None = None, place: tuple[str, str] | None = None) -> Job:
    """`place` is the home and the root of the sweep that the job restores."""
    connection, spec, blobs = connections.current(), parcel.spec, parcel.blobs
    job_id = job_id or f"job-{os.urandom(6).hex()}"
    update: dict[str, Any] = {"code": digest(blobs["code"])} if "code" in blobs else {}
    with connection.using() as redis:
        from fleet.store import ownership
        from fleet.store.jobs import inbox

        storage = connection.storage()
        if not connection.established:  # No coordinator has led this Redis, so none has checked whose the storage is.
            ownership.require(storage, ownership.claimant(redis, connection.address, storage))
        by_key = {layout.blob(digest(data)): data for data in blobs.values()}
        pickles = [by_key.get(layout.blob(part.blob)) for part in (spec.function, spec.sweep) if part]
        paths = {path for pickled in filter(None, pickles) for path in pickled_paths.find(pickled)}
        variables = None
        if connection.local:
            earlier = inbox.awaited(redis, storage, spec)
            variables = connection.local.remember_environment(job_id, spec, parcel.import_path, earlier)
            update["submitter"] = Submitter(python=sys.executable, environment_file=str(variables))
        inputs = parcel.inputs
        if inputs and inputs.shell_variables is not None:
            inherited = {name: text for name, text in inputs.shell_variables.items() if name not in spec.secrets}
            inputs = replace(inputs, shell_variables=inherited if variables else None)
        try:
            inbox.submit(redis, storage, job_id, spec.model_copy(update=update), place, by_key, paths, inputs)
        except BaseException as error:
            # After an UnavailableError, the job may yet run.
            if connection.local and variables and not isinstance(error, UnavailableError):
                connection.local.forget_environment(variables)
            raise
    return Job(job_id, connection)


def overlaid(fields: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options win. Mappings are merged key by key."""
    merged = dict(fields)
    for name, value in options.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
        merged[name] = {**merged[name], **value} if both else value
    return merged


def _merge(fields: Mapping[str, Any]) -> JobSpec:
    """With `fleet.init`'s defaults beneath."""
    defaults = connections.current().defaults
    merged = overlaid({**defaults.fields, "working_dir": None if fields.get("code") else defaults.working_dir}, fields)
    merged["python"] = interpreter(merged.get("python"), Path.cwd())
    if "pip" in merged:
        merged["pip"] = requirements(merged["pip"], Path.cwd())
    merged["start_from"] = start_from.normalize(merged.get("start_from"), Path.cwd())
    for name in ("working_dir", "storage_path"):
        value = getattr(merged.get(name), "path", merged.get(name))
        if isinstance(value, str | os.PathLike):
            merged[name] = absolute(value)
    return parse_spec(merged)


def _split(command: str) -> list[str]:
    try:
        return split_command(command)
    except ValueError as error:
        raise SpecError(f"cannot split the command {command!r}: {error}") from None


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def is_installed(path: Path) -> bool:
    """Whether it belongs to the interpreter or its packages, which the nodes have for themselves."""
    return f"{path}/".startswith(_installed_roots())


@functools.cache
def _installed_roots() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    roots = (paths["stdlib"], paths["scripts"], *site.getsitepackages(), site.getusersitepackages())
    return tuple(f"{Path(root)}/" for root in roots)


def search_path() -> list[Path]:
    return [path for path in map(Path, map(os.path.abspath, sys.path)) if not is_installed(path)]


def _import_path(root: Path | None) -> list[str]:
    """Where this process imports its own modules from: as it stands, or within a folder that travels."""
    if root is None:
        return [str(entry) for entry in search_path()]
    return list(dict.fromkeys([*(str(e.relative_to(root)) for e in search_path() if e.is_relative_to(root)), "."]))


def _source_root() -> Path:
    """The folder whose Python source travels with a function: the one that its script imports from."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    # A notebook has no script, a launcher such as pytest is not the user's, and `-m` imports from here.
    if script and os.path.isfile(script) and not is_installed(Path(script).absolute()):
        beside = Path(script).resolve().parent
        if beside in search_path():
            return beside
    return Path.cwd()
