"""Choosing which of a folder's files travel with a job."""

import os
from collections import Counter
from pathlib import Path

from pathspec import GitIgnoreSpec

from fleet.model import limits
from fleet.model.errors import SpecError
from fleet.store import code
from fleet.system import files

_IGNORE_FILES = (".gitignore", ".detignore", ".fleetignore")
_NEVER = {".git", ".hg", ".svn", "__pycache__", ".ipynb_checkpoints"}
_NEVER_SOURCE = {"node_modules", "site-packages"}

Rules = list[tuple[str, GitIgnoreSpec]]


def archive(root: Path, *, source_only: bool = False, always: Path | None = None, skip: Path | None = None) -> bytes:
    """`always` travels even if it is ignored. `skip` is a folder of Fleet's own that must not."""
    if not root.is_dir():
        raise SpecError(f"the working folder {root} does not exist")
    walk = _Walk(root, source_only, skip)
    try:
        walk.enter(str(root), _inherited_rules(root), set())
        if always:
            walk.add(str(always), always.stat().st_size)
        return code.pack(root, walk.names)
    except OSError as error:
        raise SpecError(f"cannot read {error.filename}: {error.strerror}; list it in .fleetignore") from None


class _Walk:
    """In plain strings, since pathlib would take longer than all the reading and compressing."""

    def __init__(self, root: Path, source_only: bool, skip: Path | None) -> None:
        self._root, self._source_only, self._skip = root, source_only, skip
        self.names: set[str] = set()
        self._sizes: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self._size = 0

    def enter(self, folder: str, rules: Rules, above: set[str]) -> None:
        rules, above = rules + _rules(folder), above | {os.path.realpath(folder)}
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            if entry.name in _NEVER or _ignored(entry.path, is_folder, rules):
                continue
            if not is_folder:
                if (entry.name.endswith(".py") or not self._source_only) and os.path.isfile(entry):
                    self.add(entry.path, entry.stat().st_size)
            elif self._wanted(Path(entry)) and os.path.realpath(entry) not in above:
                if not self._source_only:
                    self.add(f"{entry.path}/", 0)
                self.enter(entry.path, rules, above)

    def add(self, path: str, size: int) -> None:
        name = _below(str(self._root), path)
        if name in self.names:
            return
        if not name.isprintable():
            raise SpecError(f"the name {name!r} is not text; rename the file, or list it in .fleetignore")
        top = name.partition("/")[0]
        self.names.add(name)
        self._sizes[top] += size
        self._counts[top] += 1
        self._size += size
        if self._size > limits.CODE_BYTES:
            largest = ", ".join(f"{top} ({limits.size(size)})" for top, size in self._sizes.most_common(3) if size)
            raise self._too_much(limits.size(limits.CODE_BYTES), largest)
        if len(self.names) > limits.CODE_FILES:
            most = ", ".join(f"{top} ({count})" for top, count in self._counts.most_common(3))
            raise self._too_much(f"{limits.CODE_FILES} files", most)

    def _wanted(self, folder: Path) -> bool:
        environment = os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")
        if environment or folder == self._skip:
            return False
        hidden = folder.name.startswith(".") or folder.name in _NEVER_SOURCE or not os.access(folder, os.R_OK | os.X_OK)
        return not (self._source_only and hidden)

    def _too_much(self, limit: str, largest: str) -> SpecError:
        return SpecError(
            f"the code in {self._root} is over the limit of {limit}; the most is in {largest}. List what the job "
            "does not need in .fleetignore, and read data from storage that the nodes share."
        )


def _rules(folder: str) -> Rules:
    paths = [Path(folder, name) for name in _IGNORE_FILES if os.path.isfile(f"{folder}/{name}")]
    return [(folder, _parse(path)) for path in paths]


def _parse(path: Path) -> GitIgnoreSpec:
    lines = files.decode(path.read_bytes(), "replace").splitlines()
    try:
        return GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise SpecError(f"{path}: {error}") from None


def _inherited_rules(root: Path) -> Rules:
    """Those of the folders above, as far up as the repository goes, unless they would ignore the root itself."""
    rules: Rules = []
    for folder in () if (root / ".git").exists() else root.parents:
        rules = _rules(str(folder)) + rules
        if os.path.exists(folder / ".git"):
            return [] if _ignored(str(root), True, rules) else rules
    return []


def _ignored(path: str, is_folder: bool, rules: Rules) -> bool:
    """The nearest file that has a say decides, and .fleetignore comes after .gitignore."""
    for folder, spec in reversed(rules):
        verdict = spec.check_file(_below(folder, path) + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False


def _below(folder: str, path: str) -> str:
    return path.removeprefix(folder).removeprefix("/")
