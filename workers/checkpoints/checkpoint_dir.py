"""Restores and lists the folder that a plain script saves into: FLEET_CHECKPOINT_DIR, or `checkpoint_dir`."""

import asyncio
import contextlib
import math
import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path

from fleet.model import layout, rank_files
from fleet.store.checkpoints import folder_details
from fleet.system import files, key_files
from workers.attempt.context import Scope
from workers.attempt.peer_messages import Exchange
from workers.checkpoints import folders, saves
from workers.checkpoints.folder_claims import Claim
from workers.checkpoints.folders import Entry, Survey
from workers.checkpoints.resume_args import ResumeArgs

MARKER = ".fleet-ready"
"""A script creates this file when its save is complete. The worker removes the file once it has copied the save."""

USES_MARKER = ".fleet-exact"

_SET_ASIDE = ".fleet-set-aside"
_SOURCE_SUFFIXES = (".py", ".ipynb", ".sh", ".md", ".rst", ".tex", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".swp")


class CheckpointDir:
    def __init__(self, scope: Scope, working_folder: Path, *, private: bool) -> None:
        self._scope, self._working_folder = scope, working_folder
        self._chosen = None if scope.is_driver else scope.spec.checkpoint_dir
        self.path = working_folder / self._chosen if self._chosen else scope.folder / "checkpoint"
        self.label = f"the checkpoint folder {self._chosen}" if self._chosen else "FLEET_CHECKPOINT_DIR"
        self.is_users = bool(self._chosen) and not private
        """The folder is the user's own: it outlives the job, and may hold unrelated files."""
        self.download_to = scope.folder / "checkpoint"
        self.sharers: set[int] = set()
        """The nodes that share node 0's folder through a file system. Node 0 saves it for them."""
        self.own: set[str] = set()
        """Restored files of which each node has its own copy."""
        self.writers: dict[str, int] = {}
        """The node that wrote each restored file, for files that node 0 did not write."""
        self.lacks_save = False
        """The restored snapshot has nothing but settings and logs."""
        self._restored_times: dict[str, int] = {}
        self._found = Survey()
        """Files that came with the job's code, or were in the user's folder. Each is saved only once it changes."""
        self._claim = Claim(scope.node.settings.home, scope.job_id, self.path)
        self._last_seen: folders.Entries = {}
        plan = scope.plan
        self._fleets = {os.path.realpath(each) for each in (scope.node.settings.home, plan.storage, plan.root)}

    def unpack(self) -> None:
        """Rearrange the downloaded checkpoint to match this node's folder as it was saved. This blocks."""
        details = folder_details.unpack(self.download_to)
        if self._scope.spec.resume_args:
            names = [name for name in folders.survey(self.download_to).entries if rank_files.owner(name) is None]
            self._restored_times = {name: details.times.get(name, 0) if details else 0 for name in names}
        if not details:
            return
        self.writers = details.writers
        is_marked = (self.download_to / USES_MARKER).exists()
        self.lacks_save = not (is_marked or saves.state_files(details.times.keys() - details.folders))
        for path in sorted(filter(rank_files.owner, details.times), key=lambda path: rank_files.owner(path) or 0):
            name = path.split("/", 2)[2]
            if self._scope.node_rank == 0:
                self.own.add(name)
            elif name not in self.own and (self.download_to / path).exists():
                (self.download_to / path).replace(self.download_to / name)
                self.own.add(name)
        shutil.rmtree(self.download_to / rank_files.FOLDER, ignore_errors=True)

    async def put_in_place(self, exchange: Exchange) -> None:
        """Restore the folder. Nodes may share it, so node 0 goes first, and no rank starts until all are done."""
        scope = self._scope
        if not self._chosen:
            return
        if not (self.is_users and len(scope.nodes) > 1):
            await scope.node.in_thread(self._restore)
            return
        probe, shared = self.path / f"{files.PARTIAL}{scope.token}", False
        try:
            if scope.node_rank == 0:
                await scope.node.in_thread(self._restore)
                await scope.node.in_thread(probe.touch)
                exchange.post("restored", 0)
            else:
                await exchange.gather("restored", 1)
                if not (shared := await scope.node.in_thread(probe.exists)):
                    await scope.node.in_thread(self._restore)
            exchange.post("sharing", scope.node_rank, "yes" if shared else "")
            answers = await exchange.gather("sharing", len(scope.nodes))
            self.sharers = {node_rank for node_rank, answer in enumerate(answers) if answer}
        finally:
            if scope.node_rank == 0:
                await asyncio.shield(scope.node.in_thread(lambda: probe.unlink(missing_ok=True)))

    def survey(self) -> Survey:
        """List the files that a snapshot would hold. This blocks."""
        survey, found = self._survey_all(), self._found
        if self.is_users and survey.entries != self._last_seen:
            self._last_seen = survey.entries
            self._claim.renew()
        survey.entries = {name: entry for name, entry in survey.entries.items() if entry != found.entries.get(name)}
        survey.folders = {name: time_ns for name, time_ns in survey.folders.items() if name not in found.folders}
        return survey

    def key_files(self, names: Iterable[str]) -> list[str]:
        """Return the files that hold credentials, which are neither stored nor moved. This reads small files."""
        return sorted(name for name in names if key_files.holds_credentials(self.path, name))

    def resume_args(self, words: list[str]) -> tuple[list[str], str | None]:
        """Return the arguments with wildcards expanded, and any missing file that they name. This blocks."""
        arguments = ResumeArgs(self._working_folder, self.path, self._restored_times)
        expanded = [arguments.expand(word) for word in words]
        return expanded, arguments.absent(expanded)

    def _survey_all(self) -> Survey:
        survey = folders.survey(self.path, self._is_skipped)
        # A user may edit the code and notes beside a script while it runs.
        source = self.is_users and self.path == self._working_folder
        for name, entry in list(survey.entries.items()):
            if name == MARKER or files.PARTIAL in name or (source and name.endswith(_SOURCE_SUFFIXES)):
                del survey.entries[name]
            elif entry.link and folders.leads_outside(name, entry.link) and not saves.is_log(name):
                with contextlib.suppress(OSError):  # The file would be lost with this node, so its contents are saved.
                    if stat.S_ISREG((status := (self.path / name).stat()).st_mode):
                        survey.entries[name] = Entry.of(status)
        return survey

    def _is_skipped(self, name: str) -> bool:
        if not self._chosen:
            return False
        path = self.path / name
        return path.name in (".git", _SET_ASIDE) or folders.is_rebuilt(path) or os.path.realpath(path) in self._fleets

    def _restore(self) -> None:
        """Move the checkpoint into the folder. The user's conflicting files are moved aside, never deleted."""
        self.path.mkdir(parents=True, exist_ok=True)
        restored, present = folders.survey(self.download_to), self._survey_all()
        kept = set()
        if self.is_users:
            self._claim.make()
        if self.is_users and restored.entries:
            kept = {name for name, entry in restored.entries.items() if _is_as_good(name, present.entries, entry)}
            differing = [name for name in self._in_the_way(present, restored) if name not in kept]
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
        found = self._survey_all() if restored.entries else present
        self._found.entries = {name: entry for name, entry in found.entries.items() if name not in restored.entries}
        self._found.folders = {name: time_ns for name, time_ns in found.folders.items() if name not in restored.folders}

    def _not_to_roll_back(self, differing: list[str], restored: Survey) -> set[str]:
        """Return the files that someone else may have written. The writer is unknown, so a doubtful file stays."""
        scope = self._scope
        if differing and scope.number > 1 and (neighbours := self._claim.neighbours()):
            text = (
                f"job {neighbours[0]} uses {self.label} too, so files that have changed since the checkpoint are "
                "left as they are, although they may be half-written; give each job a checkpoint folder of its own"
            )
            scope.node.loop.call_soon_threadsafe(scope.trouble, text)
            return set(differing)
        if self.path == self._working_folder and scope.plan.attempt.resume_from:
            # The user's files are mixed with the script's. Roll back only if there has been a later save.
            state = set(map(saves.family, saves.state_files(restored.entries)))
            if state.isdisjoint(map(saves.family, differing)) and not any(map(saves.is_progress, differing)):
                return {name for name in differing if not saves.is_record(name)}
        return set(self.key_files(differing))

    def _in_the_way(self, present: Survey, restored: Survey) -> list[str]:
        """Return the files that the checkpoint replaces, and those of later saves, which may be half-written."""
        times = [entry.modified_ns for name, entry in restored.entries.items() if not saves.is_record(name)]
        saved_ns = max(times, default=math.inf)
        families = set(map(saves.family, (*restored.entries, *restored.folders)))

        def is_later_save(name: str, time_ns: int) -> bool:
            similar = self.path != self._working_folder or saves.family(name) in families
            return similar and time_ns > saved_ns and not (saves.is_record(name) or name.endswith(".py"))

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
        scope = self._scope
        aside = self._working_folder / _SET_ASIDE / f"{layout.segment(scope.job_id)}.{scope.number}"
        for name in names:
            if (path := self.path / name).is_dir() and not path.is_symlink():
                with contextlib.suppress(OSError):
                    path.rmdir()
            else:
                (aside / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, aside / name)
        if aside.exists():
            text = f"files in {self.label} that differ from the checkpoint have been moved to {aside}"
            scope.node.loop.call_soon_threadsafe(scope.note, text)


def _is_as_good(name: str, present: folders.Entries, restored: Entry) -> bool:
    """Whether the present file is the one that was saved, or a log that has only grown since."""
    if (entry := present.get(name)) is None:
        return False
    same = (entry.size, entry.modified_ns, entry.link) == (restored.size, restored.modified_ns, restored.link)
    return same or (saves.is_log(name) and entry.size >= restored.size)
