"""Packs the source that the local fleet has kept of a job which ran in its submitter's folder."""

import os
import tempfile
from pathlib import Path

from fleet.client import connection
from fleet.client.backend import PackedJob
from fleet.client.display import console
from fleet.client.submission import first_folder, job_environment, packing
from fleet.model import layers, limits
from fleet.model.errors import SpecError
from fleet.model.records import JobRecord
from fleet.model.spec import JobSpec
from fleet.store.jobs import code
from fleet.system import terminal

_PROJECT_FILES = (
    "pyproject.toml",
    "setup.cfg",
    "uv.toml",
    ".python-version",
    "requirements*",
    "README*",
    "LICEN[CS]E*",
)


def pack(record: JobRecord, spec: JobSpec, folder: Path) -> PackedJob:
    """A job that runs in a copy of that source, where it can neither read nor overwrite what the first one wrote."""
    job_id, first = record["id"], record["spec"]
    source = connection.current().kept_source(job_id)
    if source is None:
        raise SpecError(
            f"cannot rerun job {job_id}: it ran in {folder} itself, and its code is gone. Only a local fleet keeps "
            f"such code, for its last {limits.KEPT_SOURCES} jobs; --working-dir stores a job's code with it"
        )
    root, command, script = Path(os.path.realpath(folder)), list(spec.command or ()), None
    position = layers.script_position(command)
    if position and not job_environment.is_on_the_nodes(spec, root, command[position]):
        script = Path(os.path.realpath(root / command[position]))
        if str(script) not in source:
            raise SpecError(f"cannot rerun job {job_id}: its kept source has no {command[position]}")
        root = root if script.is_relative_to(root) else script.parent
        command[position] = str(script.relative_to(root))
    inside = [path for path in source if Path(path).is_relative_to(root)]
    sent = {*packing.would_send(root, inside), *([str(script)] if script else [])}
    command = first_folder.with_own_files(command, root, sent)
    # What the user has given for this run is taken as it is.
    inherited = first_folder.with_own_files(first.get("command") or [], root, sent)
    texts = {"its command": " ".join(word for word in command if word in inherited)}
    for key, given in (("env", spec.env), ("params", spec.params)):
        same = (name for name, each in given.items() if each == first.get(key, {}).get(name) and name != "PYTHONPATH")
        texts |= {f"{key}.{name}": str(given[name]) for name in same}
    named = (os.path.normpath(root / word.rpartition("=")[2]) for word in command)
    texts |= {os.path.relpath(path, root): source[path].decode(errors="replace") for path in named if path in sent}
    first_folder.check_paths(record, root, texts)
    if spec.function:
        first_folder.check_function(record, root)
    spec = first_folder.with_own_modules(spec, root)
    note = f"job {job_id} ran in {folder} itself, so this job gets a copy of its source and config files, and no data"
    if left := sorted(os.path.relpath(path, root) for path in inside if path not in sent):
        note += f"; these are ignored or hold credentials, and are left out: {terminal.abbreviate(left)}"
    if added := _environment_files(spec, root):
        note += f"; its environment is built from these as they now are: {terminal.abbreviate(sorted(added))}"
    console.say(note)

    function = spec.function
    if function:
        function = function.model_copy(update={"import_path": [_within(root, each) for each in function.import_path]})
    archive = _archive({os.path.relpath(path, root): source[path] for path in sent} | added)
    return PackedJob(
        spec.model_copy(update={"command": command or None, "function": function}), {"code": archive}, ["."]
    )


def _environment_files(spec: JobSpec, root: Path) -> dict[str, bytes]:
    """The kept source has no lock file, nor the other files that a package's build reads."""
    paths = [str(path) for path in job_environment.files(spec, root)]
    if spec.uv or spec.conda or spec.startup_hook:
        paths += packing.would_send(root, (str(path) for each in _PROJECT_FILES for path in root.glob(each)))
    return {os.path.relpath(path, root): Path(path).read_bytes() for path in paths if os.path.isfile(path)}


def _within(root: Path, path: str) -> str:
    real = Path(os.path.realpath(path))
    return str(real.relative_to(root)) if real.is_relative_to(root) else path


def _archive(contents: dict[str, bytes]) -> bytes:
    with tempfile.TemporaryDirectory() as copy:
        for name, data in contents.items():
            (path := Path(copy, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            if data.startswith(b"#!"):
                path.chmod(0o755)
        return code.pack(Path(copy), contents)
