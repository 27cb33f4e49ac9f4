"""Checks a user's options, packs the job's code, and submits it. All checks come before anything is stored."""

import functools
import hashlib
import os
import shutil
import site
import sys
import sysconfig
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fleet.client import connection
from fleet.client.backend import PackedJob
from fleet.client.job import Job
from fleet.client.submission import git_state, job_environment, parent_job, start_from
from fleet.client.submission.runtime_env import interpreter
from fleet.model import layers, layout
from fleet.model.errors import SpecError
from fleet.model.shell_words import split_command
from fleet.model.spec import Function, JobSpec, parse_spec
from fleet.store.objects.storage import open_storage
from fleet.system import compat_variables
from fleet.system.requirements import requirements
from fleet.system.settings import absolute

Command = str | os.PathLike[str] | Sequence[str]


def words(command: Command) -> list[str]:
    """The command as a list of words. A string is split as a shell would, unless it is a file's name."""
    if not isinstance(command, str | os.PathLike):
        return [os.fspath(word) if isinstance(word, os.PathLike) else word for word in command]
    if isinstance(command, os.PathLike) or os.path.exists(command):
        return [os.fspath(command)]
    try:
        return split_command(command)
    except ValueError as error:
        raise SpecError(f"cannot split the command {command!r}: {error}") from None


def resolve(fields: Mapping[str, Any], folder: Path) -> tuple[JobSpec, Path]:
    """The spec of a job that runs a command, and the folder that it is to run in."""
    spec = _merge(fields)
    if spec.code and spec.working_dir:
        raise SpecError("code names a folder that an earlier job sent, so leave out either code or working_dir")
    if spec.command and spec.command[0].endswith(".py"):
        spec = spec.model_copy(update={"command": ["python", *spec.command]})
    if layout.is_archive(spec.working_dir):
        return spec, folder
    folder = Path(spec.working_dir or folder)
    if not folder.is_dir():
        raise SpecError(f"the working folder {folder} does not exist")
    return spec, folder


def check_script(spec: JobSpec, folder: Path) -> Path | None:
    """The script that the command runs, if it plainly runs one."""
    if _has_stored_code(spec) or not spec.command or (position := layers.script_position(spec.command)) is None:
        return None
    name = spec.command[position]
    if job_environment.is_on_the_nodes(spec, folder, name):
        return None
    script = Path(os.path.abspath(folder / name))
    if not script.is_file():
        where = "" if os.path.isabs(name) else f" in {folder}"
        raise SpecError(f"there is no script {name}{where}; check the path")
    return script


def check_environment(spec: JobSpec, folder: Path) -> None:
    """Require the files that the job's environment is built from. Those in stored code are looked for on the nodes."""
    if not _has_stored_code(spec):
        job_environment.files(spec, folder)


def _has_stored_code(spec: JobSpec) -> bool:
    """Whether the job runs an archive, or the code that an earlier job sent."""
    return bool(spec.code) or layout.is_archive(spec.working_dir)


def is_named_run(spec: JobSpec) -> bool:
    return bool(spec.name and spec.storage_path)


def pack_command(
    fields: Mapping[str, Any], folder: Path, *, always_send: bool = False, never: Collection[str] = ()
) -> PackedJob:
    """`never` are folders to leave out of the code that is sent."""
    spec, folder = resolve(fields, folder)
    if _has_stored_code(spec) or not spec.command:
        return PackedJob(spec, {}, ["."])
    packed = _pack_folder(spec, folder, always_send or bool(spec.input), never)
    if not is_named_run(spec):
        return packed
    from fleet.client.submission import source_inputs

    return replace(packed, inputs=source_inputs.of_command(spec.command, folder))


def _pack_folder(spec: JobSpec, folder: Path, always_send: bool, never: Collection[str]) -> PackedJob:
    local = connection.current().info().local
    script = check_script(spec, folder)
    if not (local or always_send) and (inherited := parent_job.same_code(spec, folder, script)):
        return PackedJob(inherited, {}, ["."], provenance=parent_job.provenance())
    # A script from elsewhere is sent with its own folder.
    source = script.parent if script and not script.is_relative_to(folder) else folder
    in_place = local and spec.working_dir is None and not always_send
    git = git_state.Inquiry(source, in_place=in_place)
    assert spec.command
    command, program = spec.command, spec.command[0]
    has_own_programs = spec.pip or spec.python or spec.has_own_packages or spec.mount or spec.startup_hook
    if local and program not in ("python", "python3") and not has_own_programs:
        found = shutil.which(folder / program if "/" in program else program, path=spec.env.get("PATH"))
        if found is None:
            raise SpecError(
                f"cannot run {program}: it is not a .py script, a job file or an executable on PATH. No shell runs "
                "the command; for one, write sh -c '...'"
            )
    if in_place:
        check_environment(spec, folder)
        spec = spec.model_copy(update={"working_dir": str(folder)})
        return PackedJob(spec, {}, _import_path(None), provenance=git.result())
    from fleet.client.submission import packing

    if script:
        if not script.is_relative_to(folder):
            if spec.working_dir:
                raise SpecError(f"{script} is outside the working folder {folder}, so it would not travel")
            folder = source
        position = layers.script_position(command)
        assert position
        command = [*command[:position], str(script.relative_to(folder)), *command[position + 1 :]]
    always = [*job_environment.files(spec, folder), *([script] if script else [])]
    code = packing.archive(folder, always=always, never=[*never, *_mount_points(spec)])
    spec = spec.model_copy(update={"command": command, "working_dir": None})
    return PackedJob(spec, {"code": code}, _import_path(None if local else folder), provenance=git.result())


def _mount_points(spec: JobSpec) -> list[str]:
    """The job would not see what is in these folders here, which is often a local copy of the data."""
    return [mount.target for mount in spec.mounts if mount.in_working_folder]


def pack_function(
    fields: Mapping[str, Any],
    function: bytes,
    callbacks: bytes | None = None,
    *,
    gated: bool = False,
    fresh: bool = False,
    torch: bool = True,
) -> PackedJob:
    local = connection.current().info().local
    blobs = {"function": function, **({"callbacks": callbacks} if callbacks else {})}
    chosen, folder = connection.defaults().working_dir, None
    entry = Function(
        blob=digest(function),
        python="{}.{}".format(*sys.version_info),
        callbacks=digest(callbacks) if callbacks else None,
        gated=gated,
        fresh=fresh,
        torch=torch,
    )
    spec = _merge({**fields, "function": entry})
    is_project = bool(spec.uv or spec.conda or spec.startup_hook)  # Its files are not all Python source.
    root = Path(chosen) if chosen else Path.cwd() if is_project else _source_root()
    source_only, always = not (chosen or is_project), job_environment.files(spec, root)
    in_place = local and not (chosen or fields.get("input"))
    git = git_state.Inquiry(root, source_only=source_only, in_place=in_place)
    if in_place:
        folder, import_path = os.getcwd(), _import_path(None)
    else:
        from fleet.client.submission import packing

        blobs["code"] = packing.archive(root, source_only=source_only, always=always, never=_mount_points(spec))
        import_path = _import_path(root)
    entry = entry.model_copy(update={"import_path": import_path})
    spec = spec.model_copy(update={"function": entry, "working_dir": folder})
    return PackedJob(spec, blobs, import_path, provenance=git.result())


def submit(packed: PackedJob, job_id: str | None = None, place: tuple[str, str] | None = None) -> Job:
    """`place` is the home and the root of the sweep that the job restores."""
    backend, job_id = connection.current(), job_id or f"job-{os.urandom(6).hex()}"
    backend.submit(job_id, packed, place)
    return Job(job_id, backend)


def store_folder(folder: Path) -> str:
    """Keep a folder in the fleet's storage, and return the value for `working_dir` that names it."""
    from fleet.client.submission import packing
    from fleet.store.jobs import archives

    archive = packing.archive(Path(os.path.abspath(folder)))
    return archives.store(open_storage(connection.current().storage_url()), archive)


def merge_options(fields: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Lay `options` over `fields`. Mappings are merged key by key."""
    merged = dict(fields)
    for name, value in options.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
        merged[name] = {**merged[name], **value} if both else value
    return merged


def _merge(fields: Mapping[str, Any]) -> JobSpec:
    """Parse the fields into a spec, filling in the defaults that `fleet.init` set, and those of a rank's job."""
    defaults = connection.defaults()
    inherited = merge_options(parent_job.fields({**defaults.fields, **fields}), defaults.fields)
    inherited = merge_options(compat_variables.for_spec(), inherited)
    merged = merge_options({**inherited, "working_dir": None if fields.get("code") else defaults.working_dir}, fields)
    return parse_fields(merged, given=merged.keys())


def parse_fields(fields: Mapping[str, Any], given: Collection[str]) -> JobSpec:
    """Parse a spec, in which the keys that the user has just `given` may name files from the current folder."""
    merged = {name: value for name, value in fields.items() if name in given}
    if "python" in merged:
        merged["python"] = interpreter(merged["python"], Path.cwd())
    if "pip" in merged and not layout.is_archive(str(merged.get("working_dir"))):
        merged["pip"] = requirements(merged["pip"], Path.cwd())
    merged |= job_environment.with_absolute_paths(merged, Path.cwd())
    if "start_from" in merged:
        merged["start_from"] = start_from.normalize(merged["start_from"], Path.cwd())
    for name in ("working_dir", "storage_path"):
        value = getattr(merged.get(name), "path", merged.get(name))
        if isinstance(value, str | os.PathLike):
            merged[name] = absolute(value)
    return parse_spec({**fields, **merged})


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def is_installed(path: Path) -> bool:
    """Whether the path belongs to the interpreter or its packages, of which each node has its own."""
    return f"{path}/".startswith(_installed_roots())


@functools.cache
def _installed_roots() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    roots = (paths["stdlib"], paths["scripts"], *site.getsitepackages(), site.getusersitepackages())
    return tuple(f"{Path(root)}/" for root in roots)


def search_path() -> list[Path]:
    return [path for path in map(Path, map(os.path.abspath, sys.path)) if not is_installed(path)]


def _import_path(root: Path | None) -> list[str]:
    """The folders from which this process imports the user's modules. With a `root` to send, relative to that."""
    if root is None:
        return [str(entry) for entry in search_path()]
    return list(dict.fromkeys([*(str(e.relative_to(root)) for e in search_path() if e.is_relative_to(root)), "."]))


def _source_root() -> Path:
    """The folder whose Python source is sent with a function: the one that its script imports from."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    # A notebook has no script, a launcher such as pytest is not the user's, and `-m` imports from here.
    if script and os.path.isfile(script) and not is_installed(Path(script).absolute()):
        beside = Path(script).resolve().parent
        if beside in search_path():
            return beside
    return Path.cwd()
