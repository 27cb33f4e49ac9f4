"""Asks Git for a folder's commit and uncommitted changes. Whatever goes wrong, the submission goes on without them."""

import contextlib
import os
import re
import subprocess
import threading
import time
from pathlib import Path

from fleet.model import limits
from fleet.model.errors import FleetError
from fleet.model.provenance import GitState, Provenance
from fleet.system.git import run_git

TIMEOUT_S = 2.0
_EXIT_WAIT_S = 0.2
_COMMIT = re.compile(rb"# branch\.oid ([0-9a-f]+)")
_STATUS = (
    "status",
    "--porcelain=v2",
    "-z",
    "--branch",
    "--no-ahead-behind",
    "--no-renames",
    "--untracked-files=normal",
)
_DIFF = (
    *("diff-index", "--patch", "--no-color", "--no-ext-diff", "--no-textconv", "--no-renames", "--ignore-submodules"),
    *("--src-prefix=a/", "--dst-prefix=b/"),
)
_SETTINGS = ("-c", "protocol.allow=never", "--no-optional-locks", "--literal-pathspecs")
"""Git fetches nothing for a partial clone, and takes no lock from the user's own commands."""


class Inquiry:
    """Git works in the background from the moment that this is made, while the caller packs the job.

    With `source_only`, the patch has only Python files, like the code that is sent with a function. A job that runs
    `in_place` can import any file of the repository, so a change anywhere makes it dirty, and not only one in `folder`.
    """

    def __init__(self, folder: Path, *, source_only: bool = False, in_place: bool = False) -> None:
        self._folder, self._source_only = Path(os.path.realpath(folder)), source_only
        self._scope = () if in_place else ("--", str(self._folder))
        self._deadline = time.monotonic() + TIMEOUT_S
        self._known = Provenance()
        self._thread = None
        if top := next((each for each in (self._folder, *self._folder.parents) if _is_top(each)), None):
            self._thread = threading.Thread(target=self._ask, args=[top], name="git", daemon=True)
            self._thread.start()

    def result(self) -> Provenance:
        """Wait until the deadline at most, and return what is known by then."""
        if self._thread:
            self._thread.join(max(0.0, self._deadline - time.monotonic()) + _EXIT_WAIT_S)
        return self._known

    def _ask(self, top: Path) -> None:
        with contextlib.suppress(OSError, subprocess.SubprocessError, FleetError):
            try:
                status = self._git(top, *_STATUS, *self._scope, share=0.75).split(b"\0")
            except subprocess.TimeoutExpired:  # A very large or distant tree still tells its commit at once.
                self._known = Provenance(GitState(self._git(top, "rev-parse", "HEAD").decode().strip(), None))
                return
            commit = next((found[1].decode() for found in map(_COMMIT.fullmatch, status) if found), None)
            changes = [entry for entry in status if entry and not entry.startswith(b"#")]
            git = GitState(commit, bool(changes))
            self._known = Provenance(git)
            if commit and (names := _tracked(changes)):
                self._known = Provenance(git, self._patch(top, commit, names))

    def _patch(self, top: Path, commit: str, names: list[str]) -> bytes:
        from fleet.client.submission import patches

        wanted = patches.storable_files(top, self._folder, names, source_only=self._source_only)
        diff = self._git(top, *_DIFF, commit, "--", *wanted[: limits.PATCH_FILES]) if wanted else b""
        return patches.storable_text(diff, len(names))

    def _git(self, top: Path, *arguments: str, share: float = 1.0) -> bytes:
        """Git's output. It may take this `share` of the time that is left."""
        return run_git(top, *_SETTINGS, *arguments, timeout_s=share * (self._deadline - time.monotonic()))


def _is_top(folder: Path) -> bool:
    return os.path.exists(f"{folder}/.git")


def _tracked(changes: list[bytes]) -> list[str]:
    """The names in the status's entries for changed and for unmerged files."""
    fields_before_name = {b"1 ": 8, b"u ": 10}
    return [
        os.fsdecode(entry.split(b" ", count)[-1]) for entry in changes if (count := fields_before_name.get(entry[:2]))
    ]
