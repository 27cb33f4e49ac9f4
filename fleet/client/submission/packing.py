"""Chooses which of a folder's files are sent with a job, and packs them."""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from fleet.client.display import console
from fleet.client.submission import archive_cache, ignore_rules
from fleet.client.submission.ignore_rules import Rules
from fleet.model import limits
from fleet.model.errors import SpecError
from fleet.system import files, key_files, terminal
from fleet.system.settings import Settings

_NEVER = {".git", ".hg", ".svn", "__pycache__", ".ipynb_checkpoints", ".fleet-set-aside"}
_NEVER_SOURCE = {"node_modules", "site-packages"}
_TOOL_FILES = ("_cache", ".egg-info", ".pyc", ".log", ".DS_Store", ".idea", ".vscode", ".hypothesis")
_CREDENTIALS = "credentials"
_NAMES_SHOWN = 20


def archive(
    root: Path, *, source_only: bool = False, always: Iterable[Path] = (), never: Collection[str] = ()
) -> bytes:
    """Pack a folder. Files in `always` are sent even if ignored. FLEET_HOME and the folders in `never` are not sent.

    It prints what it leaves out, except what the user has listed in .fleetignore or .detignore.
    """
    if not root.is_dir():
        raise SpecError(f"the working folder {root} does not exist")
    walk = _Walk(root, source_only, never)
    try:
        walk.enter(str(root), os.path.realpath(root), Rules.at(root), set())
        for path in always:
            walk.add(str(path), path.stat().st_size)
        packed = archive_cache.pack(root, walk.names, walk.size, Settings.load().home)
    except OSError as error:
        raise SpecError(f"cannot read {error.filename}: {error.strerror}; list it in .fleetignore") from None
    for reason, names in walk.left_behind.items():
        if missing := [name for name in names if name not in walk.names]:
            console.say(_explain(reason, missing))
    return packed


def would_send(root: Path, paths: Iterable[str], *, source_only: bool = False) -> list[str]:
    """Those of the files that `archive` would send, found without a walk. They need not exist any more.

    It errs towards leaving a file out: a key file is never among them, even if .fleetignore asks for it.
    """
    home = os.path.realpath(Settings.load().home)

    @functools.cache
    def rules_in(folder: str) -> Rules | None:
        if folder == str(root):
            return Rules.at(root)
        above, name = os.path.split(folder)
        rules = rules_in(above)
        if rules is None or name in _NEVER or _is_environment(folder) or os.path.realpath(folder) == home:
            return None
        if source_only and (name.startswith(".") or name in _NEVER_SOURCE):
            return None
        return rules.inside(folder, rules.ignored_by(folder, True))

    def is_sent(path: str) -> bool:
        if path == str(root) or (source_only and not path.endswith(".py")):
            return False
        rules = rules_in(os.path.dirname(path))
        if rules is None or rules.ignored_by(path, False):
            return False
        return not key_files.holds_credentials(root, ignore_rules.below(str(root), path))

    return list(filter(is_sent, paths))


def _is_environment(folder: str) -> bool:
    return os.path.exists(f"{folder}/pyvenv.cfg") or os.path.exists(f"{folder}/conda-meta")


def _explain(reason: str, names: list[str]) -> str:
    shown = terminal.abbreviate(names, _NAMES_SHOWN)
    if reason == _CREDENTIALS:
        return (
            f"not sent, since such files hold credentials: {shown}. Give the job a token with --secret. To send a "
            f"file that everyone on the fleet may read, add !PATH to .fleetignore."
        )
    return f"not sent, since {reason} lists them: {shown}. To send one, add !PATH to .fleetignore."


class _Walk:
    """Collects the files to send. Paths are strings, since pathlib would take longer than all of the compression."""

    def __init__(self, root: Path, source_only: bool, never: Collection[str]) -> None:
        self._root, self._source_only, self._home = str(root), source_only, os.path.realpath(Settings.load().home)
        self._never = {os.path.realpath(root / folder) for folder in never}
        self.names: set[str] = set()
        self.left_behind: defaultdict[str, list[str]] = defaultdict(list)
        """The names that are not sent, by the reason."""
        self._sizes: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self.size = 0

    def enter(
        self, folder: str, real_folder: str, rules: Rules, above: set[str], *, keys_wanted: bool | None = None
    ) -> None:
        """Within a folder of credentials, `keys_wanted` says whether the user has asked for all of it."""
        above = above | {real_folder}
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            is_link = entry.is_symlink()
            is_folder = os.path.isdir(entry) if is_link else entry.is_dir()
            real = os.path.realpath(entry) if is_link else f"{real_folder.rstrip('/')}/{entry.name}"
            if entry.name in _NEVER or not self._wanted(entry, real, is_folder):
                continue
            name = ignore_rules.below(self._root, entry.path) + ("/" if is_folder else "")
            reason = rules.ignored_by(entry.path, is_folder)
            if reason and not (is_folder and rules.has_exception_below(entry.path)):
                self._leave(name, reason)
                continue
            wanted = keys_wanted
            if wanted is False or (
                wanted is None and key_files.holds_credentials(self._root, name, may_be_link=is_link)
            ):
                wanted = rules.asks_for(entry.path)
            if wanted is False and not (is_folder and rules.brings_back_below(entry.path)):
                self._leave(name, _CREDENTIALS)
            elif not is_folder:
                self.add(entry.path, entry.stat().st_size)
            elif real not in above:
                if not (self._source_only or reason):
                    self.add(f"{entry.path}/", 0)
                self.enter(entry.path, real, rules.inside(entry.path, reason), above, keys_wanted=wanted)

    def add(self, path: str, size: int) -> None:
        name = ignore_rules.below(self._root, path)
        if name in self.names:
            return
        if not name.isprintable():
            raise SpecError(f"the name {name!r} is not text; rename the file, or list it in .fleetignore")
        top = name.partition("/")[0]
        self.names.add(name)
        self._sizes[top] += size
        self._counts[top] += 1
        self.size += size
        if self.size > limits.CODE_BYTES:
            largest = ", ".join(f"{top} ({limits.size(size)})" for top, size in self._sizes.most_common(3) if size)
            raise self._too_much(limits.size(limits.CODE_BYTES), largest)
        if len(self.names) > limits.CODE_FILES:
            most = ", ".join(f"{top} ({count})" for top, count in self._counts.most_common(3))
            raise self._too_much(f"{limits.CODE_FILES} files", most)

    def _wanted(self, entry: os.DirEntry[str], real: str, is_folder: bool) -> bool:
        if files.PARTIAL in entry.name:  # A run that is stored here is writing it, and is about to rename it.
            return False
        if not is_folder:
            is_file = os.path.isfile(entry) if entry.is_symlink() else entry.is_file()
            return is_file and (entry.name.endswith(".py") or not self._source_only)
        if _is_environment(entry.path) or real == self._home or real in self._never:
            return False
        hidden = entry.name.startswith(".") or entry.name in _NEVER_SOURCE or not os.access(entry, os.R_OK | os.X_OK)
        return not (self._source_only and hidden)

    def _leave(self, name: str, reason: str) -> None:
        """Note a name that is not sent. Tools' caches go unmentioned, and so does data if only source is sent."""
        if reason in ignore_rules.OWN_FILES:
            return
        if self._source_only and name.endswith("/") and not os.path.exists(f"{self._root}/{name}__init__.py"):
            return
        last = name.rstrip("/").rpartition("/")[2]
        if reason == _CREDENTIALS or not last.endswith(_TOOL_FILES):
            self.left_behind[reason].append(name)

    def _too_much(self, limit: str, largest: str) -> SpecError:
        return SpecError(
            f"the code in {self._root} is over the limit of {limit}; the most is in {largest}. List what the job "
            "does not need in .fleetignore, and read data from storage that the nodes share."
        )
