"""Turns requirements files into lines for pip. The files are on this machine, or in a job's archive."""

import os
import re
from pathlib import Path
from typing import Any

from fleet.model import requirement_files
from fleet.model.errors import SpecError
from fleet.system import files

_INCLUDE = re.compile(r"(?:-r|--requirement)[\s=]*(.+)")
_DEEPEST = 16


class Source:
    """Where the files are. This class reads this machine's."""

    def locate(self, folder: Path, name: str) -> Path:
        return folder / os.path.expanduser(name)

    def is_file(self, path: Path) -> bool:
        return os.path.isfile(path)

    def read(self, path: Path) -> bytes:
        try:
            return path.read_bytes()
        except OSError as error:
            raise SpecError(f"cannot read the requirements in {path}: {error.strerror}") from None

    def lines(self, path: Path) -> list[str]:
        lines = re.sub(r"\\\r?\n", " ", files.decode(self.read(path), "replace")).splitlines()
        return list(filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)))


_DISK = Source()


def requirements(given: Any, folder: Path, source: Source = _DISK, depth: int = 0) -> Any:
    """Lines for pip, with those of each file that is named put in its place. The spec refuses anything else."""
    entries = [os.fspath(given)] if isinstance(given, str | os.PathLike) else given
    if not isinstance(entries, list | tuple):
        return given
    lines = []
    for entry in entries:
        text = os.fspath(entry).strip() if isinstance(entry, str | os.PathLike) else ""
        if (included := _INCLUDE.fullmatch(text)) or re.fullmatch(r"[^-][^:]*\.(txt|in)", text, re.I):
            path = source.locate(folder, included[1] if included else text)
            if depth == _DEEPEST:
                raise SpecError(f"the requirements in {path} include themselves")
            lines += requirements(source.lines(path), path.parent, source, depth + 1)
        elif depth == 0 and (listed := _from_named_file(text, folder, source)) is not None:
            lines += listed
        else:
            lines.append(text or entry)
    return lines


def _from_named_file(text: str, folder: Path, source: Source) -> list[str] | None:
    """The requirements in another kind of file. pip would take its name for a package's, and look in the index."""
    named = re.fullmatch(r"([^-:@<>=\[][^:@<>=\[]*)(?:\[([\w\s,.-]*)\])?", text)
    if named is None:
        return None
    path = source.locate(folder, named[1])
    if path.name == "pyproject.toml":
        from fleet.system import pyproject

        return pyproject.dependencies(path, source.read(path), re.findall(r"[\w.-]+", named[2] or ""), source.lines)
    requirement_files.check(text)
    if source.is_file(path) and not path.name.endswith((".whl", ".tar.gz", ".zip")):
        if path.suffix in (".lock", ".pip") or re.search(r"requirements|reqs|deps", named[1]):
            return list(requirements(f"-r {path}", folder, source, 1))
        if path.suffix:
            raise SpecError(f"pip: {text} is a file here; if it lists requirements, write '-r {text}'")
    if "/" not in text and any(source.is_file(path / name) for name in ("pyproject.toml", "setup.py")):
        raise SpecError(
            f"pip: {named[1]} is a project in {folder}, and pip would fetch the index's package of that name instead. "
            f"For the project's dependencies write {named[1]}/pyproject.toml, and for the package add a version."
        )
    return None
