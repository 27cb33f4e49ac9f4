"""How uv and micromamba each build a project's locked environment, and which files decide what they build."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import yaml

from fleet.model import credentials, nodes
from fleet.system import files
from workers.environments.commands import Runner
from workers.environments.containers import parse_variables
from workers.errors import SetupError

_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "requirements*.txt")
_CHOOSES_PACKAGES = re.compile(r"UV_(NO_)?(DEV|\w*GROUPS?|EDITABLE|SOURCES|BINARY\w*|(MANAGED_)?PYTHON|PROJECT)")
"""These count wherever they were set, such as in the shell of a user of the local fleet."""
_DOING = "building the job's environment"
_ACTIVATIONS_KEPT = 64

_activations: dict[str, dict[str, str]] = {}


class PackageManager:
    program: str
    settings: tuple[str, ...]
    """How the variables begin that configure it."""

    def __init__(self, runner: Runner) -> None:
        ctx = runner.ctx
        self._spec = ctx.spec
        self._path = runner.view.programs.get(self.program) or shutil.which(self.program) or self.program
        # The worker's logins to package indexes are for the build, and not for the job.
        logins = {
            name: os.environ[name] for name in credentials.on_request(os.environ) if name.startswith(self.settings)
        }
        cache = ctx.node.settings.home / "environments" / f"{self.program}-cache"  # On one disk, files can be linked.
        variables = {**self._defaults(cache), **logins, **runner.variables, "NO_COLOR": "1"}
        self._runner = replace(runner, variables=variables)

    def fingerprint(self, source: Path) -> list[object]:
        """All that the environment depends on. This blocks."""
        digests = {os.path.relpath(path, source): _digest(path) for path in self._files(source) if path.is_file()}
        chosen = {name: value for name, value in self._spec.env.items() if name.startswith(self.settings)}
        chosen |= {name: value for name, value in self._runner.variables.items() if _CHOOSES_PACKAGES.fullmatch(name)}
        return [
            self._runner.view.digest,
            self._spec.python,
            self._spec.conda,
            *map(sorted, (digests.items(), chosen.items())),
        ]

    async def create(self, source: Path, folder: Path, python: str | None) -> None:
        raise NotImplementedError

    async def pip(self, python: str, source: Path, action: str, arguments: list[str]) -> None:
        runner, problem = replace(self._runner, folder=source), "the project's own package cannot be installed"
        await runner.check([*self._pip(python, action), *arguments], problem, doing=_DOING, local=False)

    async def activation(self, folder: Path, variables: dict[str, str]) -> dict[str, str]:
        """The variables that activating the environment sets."""
        raise NotImplementedError

    def _defaults(self, cache: Path) -> dict[str, str]:
        raise NotImplementedError

    def _files(self, source: Path) -> Iterator[Path]:
        raise NotImplementedError

    def _pip(self, python: str, action: str) -> list[str]:
        raise NotImplementedError

    def _read(self, source: Path, name: str) -> str:
        try:
            return files.decode((source / name).read_bytes())
        except (FileNotFoundError, IsADirectoryError, UnicodeDecodeError):
            raise SetupError(f"the job's working folder has no text file {name}, which {self.program} needs") from None


class Uv(PackageManager):
    program, settings = nodes.UV, ("UV_",)
    _AS_BUILT = ("UV_NO_SYNC", "UV_NO_INSTALL_PROJECT", "UV_NO_INSTALL_WORKSPACE")
    """With these, a job's `uv run` and `uv sync` do not put its own code into the environment that others share."""

    async def create(self, source: Path, folder: Path, python: str | None) -> None:
        overruled = {"UV_FROZEN", "UV_NO_SYNC", "VIRTUAL_ENV", *(self._AS_BUILT - self._spec.env.keys())}
        variables = {name: value for name, value in self._runner.variables.items() if name not in overruled}
        runner = replace(self._runner, variables={**variables, "UV_PROJECT_ENVIRONMENT": str(folder)}, folder=source)
        done = await runner.run(
            [self._path, "sync", "--locked", *(["--python", python] if python else [])], doing=_DOING
        )
        if done.code and "needs to be updated" in done.errors:
            raise SetupError("uv.lock is out of date with pyproject.toml; run `uv lock`, and submit the job again")
        if done.code:
            is_local = "No interpreter found" in done.errors or runner.ctx.number > 1
            raise runner.failure(done, "uv cannot build the job's environment", local=is_local)

    async def activation(self, folder: Path, variables: dict[str, str]) -> dict[str, str]:
        return {"VIRTUAL_ENV": str(folder), "UV_PROJECT_ENVIRONMENT": str(folder), **dict.fromkeys(self._AS_BUILT, "1")}

    def _defaults(self, cache: Path) -> dict[str, str]:
        return {"UV_CACHE_DIR": str(cache), "UV_PYTHON_INSTALL_DIR": str(cache.with_name("uv-pythons"))}

    def _files(self, source: Path) -> Iterator[Path]:
        self._read(source, "pyproject.toml")
        try:
            packages = tomllib.loads(self._read(source, "uv.lock")).get("package", [])
            places = [each["source"].get(kind) for each in packages for kind in ("editable", "directory", "virtual")]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise SetupError(f"uv.lock cannot be read ({error}); run `uv lock`, and submit the job again") from None
        yield from (source / name for name in ("uv.lock", "uv.toml", ".python-version"))
        for place in {".", *filter(None, places)}:
            yield from _project_files(source / place)

    def _pip(self, python: str, action: str) -> list[str]:
        return [self._path, "pip", action, "--python", python]


class Conda(PackageManager):
    program, settings = nodes.MICROMAMBA, ("CONDA_", "MAMBA_", "PIP_")

    async def create(self, source: Path, folder: Path, python: str | None) -> None:
        runner = replace(self._runner, folder=source)
        problem = f"micromamba cannot build the environment of {self._spec.conda}"
        with self._for_micromamba(source) as file:
            command = [self._path, "create", "--yes", "--prefix", str(folder), "--file", str(file)]
            await runner.check(command, problem, doing=_DOING, local=runner.ctx.number > 1)
        if not any(folder.glob("conda-meta/*.json")):  # The job would run with whatever the node has.
            raise SetupError(f"{self._spec.conda} lists no packages for the platform of {runner.ctx.node.name}")

    @contextlib.contextmanager
    def _for_micromamba(self, source: Path) -> Iterator[Path]:
        """It reads only UTF-8, and knows a lock only by its name. A copy lies beside the file, for relative paths."""
        file, text = source / (name := self._spec.conda or ""), self._read(source, name)
        is_lock = all(re.search(rf"(?m)^{key}:", text) for key in ("metadata", "package"))
        if text.encode() == file.read_bytes() and (not is_lock or name.endswith(("-lock.yml", "-lock.yaml"))):
            yield file
            return
        copy = Path(f"{files.temporary_beside(file)}{'-lock.yml' if is_lock else file.suffix}")
        try:
            copy.write_bytes(text.encode())
            yield copy
        finally:
            copy.unlink(missing_ok=True)

    async def activation(self, folder: Path, variables: dict[str, str]) -> dict[str, str]:
        """Packages bring scripts that set variables, and so may the file. They are run once for each set of inputs."""
        before = {name: value for name, value in self._runner.variables.items() if not name.startswith("FLEET_")}
        if (key := json.dumps([str(folder), before], sort_keys=True)) not in _activations:
            command = [self._path, "run", "--prefix", str(folder), "env", "-0"]
            done = await replace(self._runner, variables=before).check(command, "its environment cannot be activated")
            after = parse_variables(done.output)
            if len(_activations) >= _ACTIVATIONS_KEPT:
                del _activations[next(iter(_activations))]
            changed = (name for name in after if after[name] != before.get(name) and name.isidentifier())
            _activations[key] = {name: after[name] for name in changed if name not in ("_", "PWD", "SHLVL")}
        return {name: value for name, value in _activations[key].items() if name not in self._spec.env}

    def _defaults(self, cache: Path) -> dict[str, str]:
        return {"MAMBA_ROOT_PREFIX": str(cache), "PIP_USE_PEP517": "1", "PIP_NO_INPUT": "1"}

    def _files(self, source: Path) -> Iterator[Path]:
        name = self._spec.conda or ""
        text, file = self._read(source, name), source / name
        yield file
        try:
            listed = yaml.safe_load(text).get("dependencies", []) if name.endswith((".yml", ".yaml")) else []
            lines = [str(line) for entry in listed if isinstance(entry, dict) for line in entry.get("pip") or []]
        except (yaml.YAMLError, AttributeError, TypeError) as error:
            raise SetupError(f"{name} is not an environment file: {error}") from None
        yield from _named_files(lines, file.parent, file.parent, set())

    def _pip(self, python: str, action: str) -> list[str]:
        return [python, "-m", "pip", "--disable-pip-version-check", action, *["--yes"] * (action == "uninstall")]


def _named_files(lines: list[str], beside: Path, current: Path, seen: set[Path]) -> Iterator[Path]:
    """The local files that requirements name. pip finds an included file `beside` the one that includes it."""
    for line in lines:
        if included := re.match(r"\s*(?:-[rc]|--requirement|--constraint)[\s=]*(?:file:)?(\S+)", line):
            path = Path(os.path.normpath(beside / included[1]))
            if path not in seen and path.is_file():
                seen.add(path)
                yield path
                text = files.decode(path.read_bytes(), "replace")
                yield from _named_files(text.splitlines(), path.parent, current, seen)
        elif local := re.match(r"\s*(?:(?:-e|--editable)[\s=]*)?(?:file:)?([\w.][^\s\[:]*)", line):
            yield current / local[1]
            yield from _project_files(current / local[1])


def _project_files(folder: Path) -> list[Path]:
    return [path for pattern in _PROJECT_FILES for path in folder.glob(pattern)]


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
