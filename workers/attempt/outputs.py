"""Stores the changes that ranks make in their copy of the job's folder, and restores them for the next attempt."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

from fleet.client.submission.ignore_rules import Rules
from fleet.model import layout
from fleet.model.errors import SpecError
from fleet.store.checkpoints.folder_details import Details
from fleet.store.jobs import outputs
from fleet.store.jobs.outputs import Source
from fleet.store.objects.storage import open_storage
from fleet.store.objects.transfers import in_parallel, record_progress
from fleet.system import files, key_files, terminal
from workers.attempt.context import AttemptContext
from workers.checkpoints import file_kinds, folders
from workers.checkpoints.folders import Entry, Listing
from workers.environments import mounts

_DRIVER_NODE_RANK = 999_999
_abridge = functools.partial(terminal.abbreviate, most=5)
_SCRATCH = re.compile(r"(?<![a-z])(caches?|te?mp|scratch)(?![a-z])", re.IGNORECASE)


class Outputs:
    """The methods block, so they run in a thread."""

    def __init__(self, ctx: AttemptContext, folder: Path) -> None:
        self._ctx, self._folder = ctx, folder
        self._saved_elsewhere = None if ctx.is_driver else ctx.spec.checkpoint_dir
        self._before = Listing()
        self._began_ns = time.time_ns()
        self.left: Listing | None = None
        """The folder's contents, set once they are all in storage and equal what the next attempt would fetch."""
        self.has_stored = False

    @property
    def source(self) -> Source:
        return Source(self._ctx.number, _DRIVER_NODE_RANK if self._ctx.is_driver else self._ctx.node_rank)

    def restore(self, held: Source | None, whole: Listing | None) -> None:
        """Restore the files that earlier attempts wrote, as a restart under torchrun would find them.

        For an inherited folder, `held` is its last owner, and `whole` is its listing if no other node has files to add.
        A first attempt may pass a listing too, if it has one.
        """
        ctx = self._ctx
        self._folder.mkdir(exist_ok=True)
        if whole is None and ctx.number > 1 and not (ctx.is_driver or ctx.plan.attempt.no_earlier_outputs):
            outputs.Outputs(open_storage(ctx.plan.home), ctx.job_id).restore(self._folder, ctx.node_rank, held)
        self._before = whole or self.scan()

    def disregard_changes(self) -> None:
        """Take the folder as it now is for what the ranks start with, so that mount points are no outputs."""
        if self._folder.is_relative_to(self._ctx.folder):
            self._before = self.scan()

    def keep(self, reported: Mapping[str, int]) -> None:
        """Store the changes. `reported` maps the real path of each reported checkpoint folder to its report's time."""
        ctx, before, now, root = self._ctx, self._before, self.scan(), self._folder.resolve()

        def is_reported(name: str, modified_ns: int) -> bool:
            paths = (root / name, *(root / name).parents) if reported else ()
            return any(modified_ns <= reported.get(str(path), -1) for path in paths)

        changed = {
            name: self._followed(name, entry)
            for name, entry in now.entries.items()
            if not (entry.has_contents_of(before.entries.get(name)) or is_reported(name, entry.modified_ns))
        }
        skipped = tuple(f"{name}/" for name in now.skipped)
        gone = (before.entries.keys() - now.entries.keys()) | (before.folders.keys() - now.folders.keys())
        details = Details(deleted=sorted(name for name in gone if not f"{name}/".startswith(skipped)))
        details.folders = [n for n, at in now.folders.items() if not (n in before.folders or is_reported(n, at))]
        details.times = {name: now.folders[name] for name in details.folders}
        changed = self._without_key_files(changed)
        stored = folders.describe(changed, details)
        details.executables = [name for name in stored if os.access(self._folder / name, os.X_OK)]
        self.has_stored = bool(changed or details.deleted or details.folders)
        home, prefix = open_storage(ctx.plan.home), layout.outputs(ctx.job_id, *self.source)
        keys = {name: f"{prefix}/{details.name_in_storage(name)}" for name in stored}
        in_parallel(lambda name: home.put_file(keys[name], self._folder / name), stored)
        if len(ctx.nodes) > 1:
            digests = in_parallel(lambda name: files.sha256(self._folder / name, record_progress), stored)
            details.digests = dict(zip(stored, digests, strict=True))
            details.digests |= {name: details.digests[first] for name, first in details.hard_links.items()}
        if self.has_stored:
            home.put(outputs.details_key(ctx.job_id, self.source), details.encode())
        self._log_omissions(changed, details, [name for name in now.skipped if name not in before.skipped])
        self.left = now if now.plain else None  # A restore from storage would correct links that name this folder.

    def scan(self) -> Listing:
        return folders.scan(self._folder, self._is_skipped)

    def _is_skipped(self, name: str) -> bool:
        """Results are usually ignored too, so an ignore file alone is no reason to leave a folder out."""
        path = self._folder / name
        if name == self._saved_elsewhere or folders.is_rebuilt(path):
            return True
        if not _SCRATCH.search(path.name):
            return False
        with contextlib.suppress(SpecError, OSError):
            rules = Rules(asks_git=False).inside(str(self._folder))
            for above in reversed(Path(name).parents[:-1]):
                parent = str(self._folder / above)
                rules = rules.inside(parent, rules.ignored_by(parent, True))
            return rules.ignored_by(str(path), True) is not None
        return False

    def _without_key_files(self, changed: dict[str, Entry]) -> dict[str, Entry]:
        """Leave out credentials. A job often writes its token to a file, and every user can read outputs."""
        keys = {name for name in changed if key_files.holds_credentials(self._folder, name)}
        if keys:
            self._ctx.note(f"files that hold credentials are not kept as outputs: {_abridge(sorted(keys))}")
        return {name: entry for name, entry in changed.items() if name not in keys}

    def _followed(self, name: str, entry: Entry) -> Entry:
        """Follow a link to a file that the job wrote elsewhere, since that file would be lost with the node."""
        is_outside = entry.link and folders.leads_outside(name, entry.link)
        if is_outside and not mounts.is_mounted(self._ctx, self._folder / name):
            target = folders.follow(self._folder / name)
            if target and target.modified_ns >= self._began_ns:
                return target
        return entry

    def _log_omissions(self, changed: folders.Entries, details: Details, skipped: list[str]) -> None:
        ctx = self._ctx
        if skipped := [name for name in skipped if name != self._saved_elsewhere]:
            ctx.note(f"environments and caches are not kept as outputs: {_abridge(skipped)}")
        if outside := [name for name, entry in changed.items() if file_kinds.is_outside_link(name, entry)]:
            ctx.note(f"outputs that lead outside the working folder are kept only as links: {_abridge(outside)}")
        if not details.digests:
            return
        # Each node stores its details before it reads the others', so the later of any two nodes sees both.
        others = outputs.read_details(open_storage(ctx.plan.home), ctx.job_id, ctx.number).values()
        clashes = [n for n in details.digests if any(n in o.digests and outputs.differs(n, details, o) for o in others)]
        if clashes:
            ctx.warn(
                f"another node wrote different contents to {_abridge(clashes)}. Each node's copy is kept, and "
                "`fleet download` puts the lowest node's in outputs, and node N's in outputs.nodeN"
            )
