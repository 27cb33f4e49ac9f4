"""Restores and lists the folder that a plain script saves into: FLEET_CHECKPOINT_DIR, or `checkpoint_dir`."""

import asyncio
import contextlib
import math
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from fleet.model import layout, rank_files
from fleet.model.failures import Failure
from fleet.store.checkpoints import folder_details
from fleet.system import files, key_files
from workers.attempt.context import AttemptContext
from workers.checkpoints import file_kinds, folders
from workers.checkpoints.folder_claims import FolderClaim
from workers.checkpoints.folders import Entry, Listing
from workers.checkpoints.resume_args import ResumeArgs
from workers.environments import mounts

MARKER = ".fleet-ready"
"""A script creates this file when its save is complete. The worker removes the file once it has copied the save."""

USES_MARKER = ".fleet-exact"

_SET_ASIDE = ".fleet-set-aside"
_NOT_FOUND = re.compile(r"""No such file or directory: ['"]?([^'"\n]+)""")
_SOURCE_SUFFIXES = (".py", ".ipynb", ".sh", ".md", ".rst", ".tex", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".swp")


class CheckpointDir:
    def __init__(self, ctx: AttemptContext, working_folder: Path, *, private: bool) -> None:
        self._ctx, self._working_folder = ctx, working_folder
        self._chosen = None if ctx.is_driver else ctx.spec.checkpoint_dir
        self.download_to = ctx.folder / "checkpoint"
        self.path = working_folder / self._chosen if self._chosen else self.download_to
        self.label = f"the checkpoint folder {self._chosen}" if self._chosen else "FLEET_CHECKPOINT_DIR"
        self.is_user_folder = bool(self._chosen) and not private
        """The folder is the user's own: it outlives the job, and may hold unrelated files."""
        self.shared_with: set[int] = set()
        """The nodes that share node 0's folder through a file system. Node 0 saves it for them."""
        self.own: set[str] = set()
        """Restored files of which each node has its own copy."""
        self.writers: dict[str, int] = {}
        """The node that wrote each restored file, for files that node 0 did not write."""
        self.lacks_save = False
        """The restored snapshot has nothing but settings and logs."""
        self._first_save: list[str] = []
        """The restored files, if they are the job's first save and so may be only a part of it."""
        self._is_incomplete = False
        self._restored_times: dict[str, int] = {}
        self._are_times_saves = False
        self._found = Listing()
        """Files that came with the job's code, or were in the user's folder. Each is saved only once it changes."""
        self._claim = FolderClaim(ctx.node.settings.home, ctx.job_id, self.path)
        self._last_seen: folders.Entries = {}
        plan = ctx.plan
        self._fleet_folders = {os.path.realpath(each) for each in (ctx.node.settings.home, plan.storage, plan.root)}
        self._mounted: set[str] | None = None
        """The names that mounts' sources have in this folder, which can hold some if it is the user's own."""

    def unpack(self) -> None:
        """Rearrange the downloaded checkpoint to match this node's folder as it was saved. This blocks."""
        details = folder_details.unpack(self.download_to)
        if self._ctx.spec.resume_args:
            names = [name for name in folders.scan(self.download_to).entries if rank_files.owner(name) is None]
            self._restored_times = {name: details.times.get(name, 0) if details else 0 for name in names}
        if not details or details.is_plain:
            return
        self._are_times_saves = True
        self.writers = details.writers
        if details.first_save and self._ctx.plan.attempt.resume_from:
            self._first_save = file_kinds.state_files(details.times.keys() - details.folders)
        is_marked = (self.download_to / USES_MARKER).exists()
        self.lacks_save = not (is_marked or file_kinds.state_files(details.times.keys() - details.folders))
        for path in sorted(filter(rank_files.owner, details.times), key=lambda path: rank_files.owner(path) or 0):
            name = path.split("/", 2)[2]
            if self._ctx.node_rank == 0:
                self.own.add(name)
            elif name not in self.own and (self.download_to / path).exists():
                (self.download_to / path).replace(self.download_to / name)
                self.own.add(name)
        shutil.rmtree(self.download_to / rank_files.FOLDER, ignore_errors=True)

    async def put_in_place(self) -> None:
        """Restore the folder. Nodes may share it, so node 0 goes first, and no rank starts until all are done."""
        ctx = self._ctx
        if not self._chosen:
            return
        if not (self.is_user_folder and len(ctx.nodes) > 1):
            await ctx.node.in_thread(self._restore)
            return
        probe, shared = self.path / f"{files.PARTIAL}{ctx.token}", False
        try:
            if ctx.node_rank == 0:
                await ctx.node.in_thread(self._restore)
                await ctx.node.in_thread(probe.touch)
                ctx.peer_messages.post("restored", 0)
            else:
                await ctx.peer_messages.gather("restored", 1)
                if not (shared := await ctx.node.in_thread(probe.exists)):
                    await ctx.node.in_thread(self._restore)
            ctx.peer_messages.post("sharing", ctx.node_rank, "yes" if shared else "")
            answers = await ctx.peer_messages.gather("sharing", len(ctx.nodes))
            self.shared_with = {node_rank for node_rank, answer in enumerate(answers) if answer}
        finally:
            if ctx.node_rank == 0:
                await asyncio.shield(ctx.node.in_thread(lambda: probe.unlink(missing_ok=True)))

    def scan(self) -> Listing:
        """List the files that a snapshot would hold. This blocks."""
        listing, found = self._scan_all(), self._found
        if self.is_user_folder and listing.entries != self._last_seen:
            self._last_seen = listing.entries
            self._claim.renew()
        for mount in self._ctx.spec.mounts:
            listing.entries.pop(os.path.relpath(self._working_folder / mount.target, self.path), None)
        listing.entries = folders.changed(listing.entries, found.entries)
        listing.folders = {name: time_ns for name, time_ns in listing.folders.items() if name not in found.folders}
        return listing

    def key_files(self, names: Iterable[str]) -> list[str]:
        """Return the files that hold credentials, which are neither stored nor moved. This reads small files."""
        return sorted(name for name in names if key_files.holds_credentials(self.path, name))

    def resume_args(self, words: list[str]) -> tuple[list[str], str | None]:
        """Return the arguments with wildcards expanded, and any missing file that they name. This blocks."""
        arguments = ResumeArgs(self._working_folder, self.path, self._restored_times, self._are_times_saves)
        expanded = [arguments.expand(word) for word in words]
        return expanded, arguments.absent(expanded)

    def blame_snapshot(self, failure: Failure) -> Failure:
        """Turn a rank's failure into the snapshot's, if it is for want of a file that a first save had yet to write.

        Any other error may come from the script or its data, and is no reason to discard a save.
        """
        if not (self._first_save and (match := _NOT_FOUND.search(failure.message))):
            return failure
        path = Path(os.path.normpath(self._working_folder / match[1]))
        name = os.path.relpath(path, self.path)
        # In a folder that exists, only a read can fail in this way.
        if not (path.is_relative_to(self.path) and path.parent.is_dir()) or file_kinds.is_occasional(name):
            return failure
        if not (file_kinds.is_state(name) or file_kinds.is_progress(name)):
            return failure
        self._is_incomplete = True
        message = f"the job's first snapshot lacks {name}, so it was taken before the script had finished saving"
        return Failure("checkpoint", "IncompleteSnapshot", message, failure.traceback)

    def set_aside_incomplete(self) -> None:
        """Move an incomplete save out of the user's own folder, where the next attempt would find it. This blocks."""
        with contextlib.suppress(FileNotFoundError):  # Another node shares the folder, and is moving the files.
            if not self._claim.other_jobs():
                self._set_aside([name for name in self._first_save if (self.path / name).exists()])

    @property
    def holds_incomplete_save(self) -> bool:
        return self._is_incomplete and self.is_user_folder

    def _scan_all(self) -> Listing:
        if self._mounted is None:
            sources = (os.path.realpath(mount.source) for mount in self._ctx.spec.mounts if self.is_user_folder)
            self._mounted = {os.path.relpath(each, os.path.realpath(self.path)) for each in sources}
        listing = folders.scan(self.path, self._is_skipped)
        # A user may edit the code and notes beside a script while it runs.
        source = self.is_user_folder and self.path == self._working_folder
        for name, entry in list(listing.entries.items()):
            is_left_out = name == MARKER or files.PARTIAL in name or name in self._mounted
            if is_left_out or (source and name.endswith(_SOURCE_SUFFIXES)):
                del listing.entries[name]
            elif entry.link and self._ctx.spec.mount and mounts.is_mounted(self._ctx, self.path / name):
                continue  # Only the link is saved.
            elif file_kinds.is_outside_link(name, entry):  # The file would be lost with this node, so it is saved.
                listing.entries[name] = folders.follow(self.path / name) or entry
        return listing

    def _is_skipped(self, name: str) -> bool:
        if not self._chosen:
            return False
        path = self.path / name
        is_fleets = path.name == _SET_ASIDE or os.path.realpath(path) in self._fleet_folders
        return is_fleets or name in (self._mounted or ()) or path.name == ".git" or folders.is_rebuilt(path)

    def _restore(self) -> None:
        """Move the checkpoint into the folder. The user's conflicting files are moved aside, never deleted."""
        self.path.mkdir(parents=True, exist_ok=True)
        restored, present = folders.scan(self.download_to), self._scan_all()
        kept = set()
        if self.is_user_folder:
            self._claim.make()
        if self.is_user_folder and restored.entries:
            kept = {name for name, entry in restored.entries.items() if _is_up_to_date(name, present.entries, entry)}
            differing = [name for name in self._conflicting(present, restored) if name not in kept]
            kept |= self._not_to_roll_back(differing, restored)
            self._set_aside([name for name in differing if name not in kept])
        for name in restored.folders:
            (self.path / name).mkdir(parents=True, exist_ok=True)
        for name in restored.entries.keys() - kept:
            (self.path / name).unlink(missing_ok=True)
            shutil.move(self.download_to / name, self.path / name)
        for name, time_ns in restored.folders.items():
            os.utime(self.path / name, ns=(time_ns, time_ns))
        shutil.rmtree(self.download_to, ignore_errors=True)
        found = self._scan_all() if restored.entries else present
        self._found.entries = {name: entry for name, entry in found.entries.items() if name not in restored.entries}
        self._found.folders = {name: time_ns for name, time_ns in found.folders.items() if name not in restored.folders}

    def _not_to_roll_back(self, differing: list[str], restored: Listing) -> set[str]:
        """Return the files that someone else may have written. The writer is unknown, so a doubtful file stays."""
        ctx = self._ctx
        if differing and ctx.number > 1 and (other_jobs := self._claim.other_jobs()):
            ctx.warn(
                f"job {other_jobs[0]} uses {self.label} too, so files that have changed since the checkpoint are "
                "left as they are, although they may be half-written; give each job a checkpoint folder of its own"
            )
            return set(differing)
        if self.path == self._working_folder and ctx.plan.attempt.resume_from:
            # The user's files are mixed with the script's. Roll back only if there has been a later save.
            state = set(map(file_kinds.name_pattern, file_kinds.state_files(restored.entries)))
            is_saved_again = any(file_kinds.name_pattern(name) in state for name in differing)
            if not (is_saved_again or any(map(file_kinds.is_progress, differing))):
                return {name for name in differing if not file_kinds.is_log_or_metrics(name)}
        return set(self.key_files(differing))

    def _conflicting(self, present: Listing, restored: Listing) -> list[str]:
        """Return the files that the checkpoint replaces, and those of later saves, which may be half-written."""
        saved = [entry for name, entry in restored.entries.items() if not file_kinds.is_log_or_metrics(name)]
        saved_ns = max((entry.modified_ns for entry in saved), default=math.inf)
        patterns = set(map(file_kinds.name_pattern, (*restored.entries, *restored.folders)))

        def is_later_save(name: str, time_ns: int) -> bool:
            similar = self.path != self._working_folder or file_kinds.name_pattern(name) in patterns
            return similar and time_ns > saved_ns and not (file_kinds.is_log_or_metrics(name) or name.endswith(".py"))

        names = [
            name
            for name, entry in present.entries.items()
            if name in restored.entries or is_later_save(name, entry.modified_ns)
        ]
        # A script that looks for its newest save's folder must not find an empty one.
        staying = {str(above) for name in present.entries.keys() - names for above in Path(name).parents}
        emptied = [name for name in present.folders if name not in staying and name not in restored.folders]
        return names + [name for name in reversed(emptied) if is_later_save(name, present.folders[name])]

    def _set_aside(self, names: list[str]) -> None:
        ctx = self._ctx
        aside = self._working_folder / _SET_ASIDE / f"{layout.segment(ctx.job_id)}.{ctx.number}"
        for name in names:
            if (path := self.path / name).is_dir() and not path.is_symlink():
                with contextlib.suppress(OSError):
                    path.rmdir()
            else:
                (aside / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, aside / name)
        if aside.exists():
            ctx.note(f"files in {self.label} that differ from the checkpoint have been moved to {aside}")


def _is_up_to_date(name: str, present: folders.Entries, restored: Entry) -> bool:
    """Whether the present file is the one that was saved, or a log that has only grown since."""
    if (entry := present.get(name)) is None:
        return False
    same = (entry.size, entry.modified_ns, entry.link) == (restored.size, restored.modified_ns, restored.link)
    return same or (file_kinds.is_log(name) and entry.size >= restored.size)
