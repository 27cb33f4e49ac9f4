"""Turns Ray's `runtime_env` into a spec's fields, and requirements files into lines for pip."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fleet.model import requirement_files
from fleet.model.errors import SpecError
from fleet.system import files

_FIELDS = {"env_vars": "env", "py_executable": "python", "pip": "pip", "preload": "preload", "secrets": "secrets"}
_INCLUDE = re.compile(r"(?:-r|--requirement)[\s=]*(.+)")
_DEEPEST = 16


def runtime_fields(runtime_env: Mapping[str, Any], argument: str) -> dict[str, Any]:
    """The keys of `runtime_env`, renamed as the spec names them."""
    if unknown := runtime_env.keys() - _FIELDS.keys():
        raise SpecError(f"{argument}[{unknown.pop()!r}] is not supported; only {', '.join(map(repr, _FIELDS))} are")
    fields = {_FIELDS[key]: value for key, value in runtime_env.items()}
    if isinstance(pip := fields.get("pip"), Mapping):
        if unknown := pip.keys() - {"packages"}:
            raise SpecError(f"{argument}['pip'][{unknown.pop()!r}] is not supported; only 'packages' is")
        fields["pip"] = pip.get("packages", [])
    return fields | ({"pip": requirements(fields["pip"], Path.cwd())} if "pip" in fields else {})


def interpreter(given: Any, folder: Path) -> Any:
    """A relative path starts at the folder. A bare name is for the nodes' PATH, and `~` is their home."""
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    return os.path.abspath(folder / text) if isinstance(text, str) and "/" in text and text[0] != "~" else text


def requirements(given: Any, folder: Path, depth: int = 0) -> Any:
    """Lines for pip, with those of each file that is named put in its place. The spec refuses anything else."""
    entries = [os.fspath(given)] if isinstance(given, str | os.PathLike) else given
    if not isinstance(entries, list | tuple):
        return given
    lines = []
    for entry in entries:
        text = os.fspath(entry).strip() if isinstance(entry, str | os.PathLike) else ""
        if (included := _INCLUDE.fullmatch(text)) or re.fullmatch(r"[^-][^:]*\.(txt|in)", text, re.I):
            path = folder / os.path.expanduser(included[1] if included else text)
            if depth == _DEEPEST:
                raise SpecError(f"the requirements in {path} include themselves")
            lines += requirements(_read(path), path.parent, depth + 1)
        elif depth == 0 and (listed := _from_named_file(text, folder)) is not None:
            lines += listed
        else:
            lines.append(text or entry)
    return lines


def _from_named_file(text: str, folder: Path) -> list[str] | None:
    """The requirements in another kind of file. pip would take its name for a package's, and look in the index."""
    named = re.fullmatch(r"([^-:@<>=\[][^:@<>=\[]*)(?:\[([\w\s,.-]*)\])?", text)
    if named is None:
        return None
    path = folder / os.path.expanduser(named[1])
    if path.name == "pyproject.toml":
        from fleet.client.submission import pyproject

        return pyproject.dependencies(path, re.findall(r"[\w.-]+", named[2] or ""), _read)
    requirement_files.check(text)
    if os.path.isfile(path) and not path.name.endswith((".whl", ".tar.gz", ".zip")):
        if path.suffix in (".lock", ".pip") or re.search(r"requirements|reqs|deps", named[1]):
            return list(requirements(f"-r {path}", folder, 1))
        if path.suffix:
            raise SpecError(f"pip: {text} is a file here; if it lists requirements, write '-r {text}'")
    if "/" not in text and any(os.path.isfile(path / name) for name in ("pyproject.toml", "setup.py")):
        raise SpecError(
            f"pip: {named[1]} is a project in {folder}, and pip would fetch the index's package of that name instead. "
            f"For the project's dependencies write {named[1]}/pyproject.toml, and for the package add a version."
        )
    return None


def _read(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SpecError(f"cannot read the requirements in {path}: {error.strerror}") from None
    text = files.decode(data, "replace")
    lines = re.sub(r"\\\r?\n", " ", text).splitlines()
    return list(filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)))
