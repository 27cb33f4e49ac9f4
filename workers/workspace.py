"""An attempt's files on this node: its code, its function, its resume point and, at the end, its outputs."""

import contextlib
import errno
import os
import shutil
from pathlib import Path
from typing import Any

from fleet.model import layout
from fleet.model.errors import DamagedCheckpointError, StorageError
from fleet.store import code, manifests, outputs, storage
from fleet.store.storage import Folder, open_storage
from fleet.store.transfers import in_parallel
from fleet.system import files
from workers import folders
from workers.errors import SetupError
from workers.scope import Scope

_DRIVER_NODE_RANK = 999_999


class Workspace:
    """Its methods block, and run in a thread."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        spec, resume_from = scope.spec, scope.plan.attempt.resume_from
        self._private = bool(spec.code or spec.trial)
        self.folder = scope.folder / "work" if self._private else Path(spec.working_dir or scope.node.start_folder)
        # A trial's function starts in an empty folder, so its code need not be copied, nor compiled, for each trial.
        self._shared = spec.code if spec.trial and spec.function else None
        self.source = scope.node.trees.path(self._shared) if self._shared else self.folder
        self._acquired = False
        node_rank = _DRIVER_NODE_RANK if scope.is_driver else scope.node_rank
        self._outputs = layout.outputs(scope.job_id, scope.number, node_rank)
        self._source_name = self._outputs.rpartition("/")[2]
        self.function = scope.folder / "function.pkl"
        self.checkpoint_folder = scope.folder / "checkpoint"
        self.origin = None if scope.is_driver else resume_from.path if resume_from else spec.start_from
        for_script = layout.is_snapshot(resume_from.id) if resume_from else spec.command is not None
        self.restored = self.checkpoint_folder if for_script else scope.folder / "restored"
        self.origin_metrics: dict[str, Any] = {}
        self._before: folders.Survey | None = None
        self._left: folders.Survey | None = None
        """What is in the folder, once that is all in storage and is what the next attempt would fetch."""
        self._inherited: tuple[str, folders.Survey | None] | None = None
        """Whose the folder was and, unless other nodes have files to add, what it holds."""

    def inherit(self, last: "Workspace") -> None:
        """Take the last attempt's folder, which spares a restart the unpacking and downloading. It does not block."""
        old, new = last._scope, self._scope
        if last._left and (old.number + 1, old.spec.code) == (new.number, new.spec.code):
            with contextlib.suppress(OSError):
                new.folder.mkdir(parents=True, exist_ok=True)
                last.folder.rename(self.folder)
                self._inherited = last._source_name, last._left if len(old.nodes) == 1 else None

    def prepare(self) -> None:
        try:
            self._fetch()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._scope.node.cache.clear():
                raise
            self._fetch()

    def _fetch(self) -> None:
        scope, spec = self._scope, self._scope.spec
        self.checkpoint_folder.mkdir(parents=True, exist_ok=True)
        if spec.storage_path and spec.storage_path not in scope.node.checked_storage:
            storage.check(open_storage(scope.plan.root))
            scope.node.checked_storage.add(spec.storage_path)
        if self._shared and not self._acquired:
            scope.node.trees.acquire(self._shared, self._unpack)
            self._acquired = True
        elif spec.code and not (self._shared or self._inherited):
            self._unpack(self.folder)
        if self._private:
            self._before = self._gather_outputs()
        elif not self.folder.is_dir():
            raise SetupError(f"the working folder {self.folder} does not exist on {scope.node.name}", local=True)
        if spec.sweep:
            self._blob(spec.sweep.blob, self.function)
        elif spec.function:
            self._blob(spec.function.callbacks or "" if scope.is_driver else spec.function.blob, self.function)
        if self.origin:
            # A folder is as near as the cache is, and reading it also shows that it is still whole.
            cached = None if isinstance(open_storage(self.origin), Folder) else scope.node.cache.get
            committed = scope.plan.attempt.resume_from is not None
            self.origin_metrics = manifests.fetch(
                self.origin, self.restored, committed=committed, cached=cached, ranks=scope.ranks
            )
            # Such as a mount point. Submission has seen files there, unless it is a checkpoint that has none.
            if not (os.listdir(self.restored) or manifests.is_there(self.origin)):
                raise DamagedCheckpointError(f"the folder {self.origin} is empty on {scope.node.name}")
            if (details_file := self.restored / folders.DETAILS_FILE).exists():
                folders.apply(self.restored, details_file.read_bytes())
                details_file.unlink()

    @property
    def keeps_outputs(self) -> bool:
        return self._before is not None and os.path.isdir(self.folder) and bool(os.listdir(self.folder))

    def keep_outputs(self) -> None:
        assert self._before
        scope, before, now = self._scope, self._before.marks, folders.survey(self.folder)
        home = open_storage(scope.plan.home)
        changed = [name for name, mark in now.marks.items() if before.get(name) != mark]
        in_parallel(lambda name: home.put_file(f"{self._outputs}/{name}", self.folder / name), changed)
        if changed:
            key = f"{layout.output_details(scope.job_id)}/{self._source_name}.json"
            home.put(key, folders.describe(self.folder, changed))
        # Storage would bring a deleted file back, and mend a link that names this folder.
        self._left = now if now.plain and before.keys() <= now.marks.keys() else None

    def remove(self) -> None:
        shutil.rmtree(self._scope.folder, ignore_errors=True)
        if self._shared and self._acquired:
            self._scope.node.trees.release(self._shared)

    def _unpack(self, target: Path) -> None:
        assert self._scope.spec.code
        archive = self._scope.folder / "code.zip"
        try:
            code.unpack(self._blob(self._scope.spec.code, archive, link=True), target)
        except ValueError as error:
            raise SetupError(f"the job's code cannot be unpacked: {error}") from None
        finally:
            archive.unlink(missing_ok=True)

    def _gather_outputs(self) -> folders.Survey:
        """As under torchrun, a restart finds the files that earlier attempts wrote."""
        scope, (held, whole) = self._scope, self._inherited or (None, None)
        if whole:
            return whole
        self.folder.mkdir(exist_ok=True)
        if scope.number > 1 and not scope.is_driver:
            home, details = open_storage(scope.plan.home), layout.output_details(scope.job_id)
            outputs.fetch(home, scope.job_id, self.folder, held)
            for name in home.keys(details):
                folders.apply(self.folder, home.get(f"{details}/{name}"))
        return folders.survey(self.folder)

    def _blob(self, digest: str, target: Path, *, link: bool = False) -> Path:
        cache = self._scope.node.cache
        if not cache.get(digest, target, link=link):
            open_storage(self._scope.plan.storage).get_file(layout.blob(digest), target)
            if files.sha256(target) != digest:
                raise StorageError(f"{layout.blob(digest)} in {self._scope.plan.storage} does not match its hash")
            cache.put(digest, target, link=link)
        return target
