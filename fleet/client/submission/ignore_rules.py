"""What Git's ignore files, `.detignore` and `.fleetignore` say about each file of a folder."""

import functools
import os
import re
import subprocess
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from pathspec import GitIgnoreSpec

from fleet.model.errors import SpecError
from fleet.system import files
from fleet.system.git import run_git

GITIGNORE = ".gitignore"
GIT_EXCLUDE = ".git/info/exclude"
GLOBAL_EXCLUDE = "Git's global ignore file"
OWN_FILES = (".detignore", ".fleetignore")
GIT_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class _IgnoreFile:
    source: str
    folder: str
    """Where its patterns start from."""
    patterns: list[str]
    spec: GitIgnoreSpec

    def match(self, path: str, is_folder: bool) -> str | None:
        """The pattern that decides, as it was written."""
        name = below(self.folder, path) + ("/" if is_folder else "")
        index = self.spec.check_file(name).index if self._clue.search(name) else None
        return None if index is None else self.patterns[index]

    @functools.cached_property
    def _clue(self) -> re.Pattern[str]:
        """Finds some plain text of each pattern. Most names have none of it, and need not be tried against them all."""
        plain = (re.split(r"[*?/\s!]", re.split(r"[\[\\]", pattern)[0]) for pattern in self.patterns)
        return re.compile("|".join(re.escape(max(parts, key=len)) for parts in plain))

    @property
    def exceptions(self) -> list[str]:
        return [pattern[1:].rstrip("/") for pattern in self.patterns if pattern.startswith("!")]


@dataclass(frozen=True)
class _Repository:
    folder: str

    @functools.cached_property
    def tracked(self) -> set[str]:
        """The tracked files and their folders. Git is asked only when a rule would leave something out."""
        paths: set[str] = set()
        for name in _git(self.folder, "ls-files", "-z").split("\0"):
            while name and name not in paths:
                paths.add(name)
                name = name.rpartition("/")[0]
        return paths


@dataclass(frozen=True)
class Rules:
    """The rules that apply inside one folder. In each list, a later file overrides an earlier one."""

    git: tuple[_IgnoreFile, ...] = ()
    own: tuple[_IgnoreFile, ...] = ()
    repositories: tuple[_Repository, ...] = ()
    folder_ignored_by: str | None = None
    asks_git: bool = True
    """Off in a worker, which must run no program on settings that a job can write."""

    @classmethod
    def at(cls, root: Path) -> "Rules":
        """The rules for `root`, with those of its parents up to the repository's top, unless those ignore `root`."""
        lineage = [root, *root.parents]
        top = next((depth for depth, folder in enumerate(lineage) if os.path.exists(folder / ".git")), 0)
        rules = cls()
        for folder in reversed(lineage[1 : top + 1]):
            rules = rules.inside(str(folder))
        if replace(rules, repositories=()).ignored_by(str(root), True):
            rules = cls(repositories=rules.repositories)
        return rules.inside(str(root))

    def inside(self, folder: str, ignored_by: str | None = None) -> "Rules":
        git, repositories = self.git, self.repositories
        if self.asks_git and os.path.exists(f"{folder}/.git"):
            git, repositories = (*git, *_exclude_files(folder)), (*repositories, _Repository(folder))
        git += _read(GITIGNORE, folder, f"{folder}/{GITIGNORE}")
        own = self.own + tuple(file for name in OWN_FILES for file in _read(name, folder, f"{folder}/{name}"))
        return Rules(git, own, repositories, ignored_by, self.asks_git)

    def ignored_by(self, path: str, is_folder: bool) -> str | None:
        """The kind of ignore file that leaves this entry of the folder behind, if any does."""
        git = self.git
        if found := _nearest_match(self.own, path, is_folder):
            file, pattern = found
            if not pattern.startswith("!"):
                return file.source
            pattern = pattern[1:].rstrip("/")
            # As in Git, `!*.json` does not reach into an ignored folder. Unlike in Git, `!data/*.json` does.
            if "/" in pattern or not self.folder_ignored_by:
                if fnmatchcase(os.path.basename(path), pattern.rpartition("/")[2]):
                    return None
                # The pattern included a parent folder again, and ignore files inside that folder still apply.
                git = tuple(other for other in git if len(other.folder) > len(file.folder))
        if self.folder_ignored_by in OWN_FILES:
            return self.folder_ignored_by
        if self.folder_ignored_by:
            return None if not is_folder and self._is_tracked(path) else self.folder_ignored_by
        found = _nearest_match(git, path, is_folder)
        if found is None or found[1].startswith("!"):
            return None
        is_file_or_submodule = not is_folder or os.path.exists(f"{path}/.git")
        return None if is_file_or_submodule and self._is_tracked(path) else found[0].source

    def _is_tracked(self, path: str) -> bool:
        return any(below(each.folder, path) in each.tracked for each in self.repositories)

    def has_exception_below(self, folder: str) -> bool:
        """Whether anything in an ignored folder could still be sent. If not, the folder need not be listed."""
        return self._is_tracked(folder) or self.brings_back_below(folder)

    def brings_back_below(self, folder: str) -> bool:
        """Whether a `!` line gives a path that leads into the folder."""
        return any(
            _reaches_below(pattern, below(file.folder, folder))
            for file in self.own
            for pattern in file.exceptions
            if "/" in pattern
        )

    def asks_for(self, path: str) -> bool:
        """Whether a `!` line gives this entry's own name, with no wildcard in it."""
        return any(
            fnmatchcase(below(file.folder, path), pattern.lstrip("/")) or "/" not in pattern
            for file in self.own
            for pattern in file.exceptions
            if pattern.rpartition("/")[2] == os.path.basename(path)
        )


def below(folder: str, path: str) -> str:
    return path.removeprefix(folder).removeprefix("/")


def _nearest_match(ignore_files: tuple[_IgnoreFile, ...], path: str, is_folder: bool) -> tuple[_IgnoreFile, str] | None:
    for file in reversed(ignore_files):
        if pattern := file.match(path, is_folder):
            return file, pattern
    return None


def _reaches_below(pattern: str, folder: str) -> bool:
    wanted, actual = pattern.lstrip("/").split("/"), folder.split("/")
    for part, name in zip(wanted, actual, strict=False):
        if part == "**":
            return True
        if not fnmatchcase(name, part):
            return False
    return len(wanted) > len(actual)


def _read(source: str, folder: str, path: str) -> tuple[_IgnoreFile, ...]:
    if not os.path.isfile(path):
        return ()
    lines = files.decode(Path(path).read_bytes(), "replace").splitlines()
    lines = [line for line in lines if line.strip() and not line.startswith("#")]
    try:
        spec = GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise SpecError(f"{path}: {error}") from None
    return (_IgnoreFile(source, folder, [line.rstrip() for line in lines], spec),) if lines else ()


def _exclude_files(repository: str) -> tuple[_IgnoreFile, ...]:
    default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git/ignore")
    personal = _git(repository, "config", "--path", "core.excludesFile").strip() or default
    local = GIT_EXCLUDE
    if not os.path.isdir(f"{repository}/.git"):  # A worktree or a submodule keeps it elsewhere.
        local = _git(repository, "rev-parse", "--git-path", "info/exclude").strip()
    return (
        *_read(GLOBAL_EXCLUDE, repository, os.path.join(repository, personal)),
        *_read(GIT_EXCLUDE, repository, os.path.join(repository, local)),
    )


def _git(repository: str, *arguments: str) -> str:
    """Git's output, which is empty if Git is not installed or does not trust the repository."""
    try:
        return os.fsdecode(run_git(repository, *arguments, timeout_s=GIT_TIMEOUT_S))
    except (OSError, subprocess.CalledProcessError):
        return ""
    except subprocess.TimeoutExpired:  # To go on would send ignored files, or leave tracked ones behind.
        command = f"`git {' '.join(arguments)}` gave no answer in {GIT_TIMEOUT_S:g} s"
        raise SpecError(f"cannot tell which files to send from {repository}: {command}") from None
