"""Fetches an attempt's files to this node: its code, its function, its inputs, its resume point and earlier outputs."""

import contextlib
import errno
import os
import shutil
from pathlib import Path

from fleet.model import layout, params
from fleet.model.errors import DamagedCheckpointError, StorageError
from fleet.store.checkpoints import folder_details, manifests
from fleet.store.jobs import code
from fleet.store.jobs.outputs import Source
from fleet.store.objects import storage
from fleet.store.objects.storage import open_storage
from fleet.system import files
from workers.attempt import environment, inputs
from workers.attempt.context import AttemptContext
from workers.attempt.outputs import Outputs
from workers.checkpoints import folders
from workers.checkpoints.checkpoint_dir import CheckpointDir
from workers.checkpoints.resume_point import ResumePoint
from workers.errors import SetupError
from workers.node import spare_code


class Workspace:
    """The methods block, so they run in a thread."""

    def __init__(self, ctx: AttemptContext) -> None:
        self._ctx = ctx
        spec, resume_from = ctx.spec, ctx.plan.attempt.resume_from
        self.is_private = bool(spec.code or spec.trial or not spec.working_dir)
        self.folder = ctx.folder / "work" if self.is_private else Path(spec.working_dir or "")
        # A trial's function starts in an empty folder, so its code need not be copied, nor compiled, for each trial.
        self._shared = spec.code if spec.trial and spec.function else None
        self.source = ctx.node.code_cache.path(self._shared) if self._shared else self.folder
        self._acquired = False
        self.code_to_spare: str | None = None
        """The digest of code that took long enough to unpack for the node to keep a spare copy."""
        self.outputs = Outputs(ctx, self.folder)
        self._has_outputs = False
        self.function = ctx.folder / "function.pkl"
        self.previous = ctx.folder / "previous.json"
        self.checkpoint_dir = CheckpointDir(ctx, self.folder, private=self.is_private)
        self.origin = None if ctx.is_driver else resume_from.path if resume_from else spec.start_from
        if resume_from and ctx.joined_late:  # A replacement gets its state from its peers.
            self.origin = resume_from = None
        self._for_script = layout.is_snapshot(resume_from.id) if resume_from else spec.command is not None
        self.restored = self.checkpoint_dir.path if self._for_script else ctx.folder / "restored"
        self._restore_to = self.checkpoint_dir.download_to if self._for_script else self.restored
        self.resume_point = ResumePoint(ctx, self.origin, self._restore_to) if self.origin else None
        self._inherited: tuple[Source, folders.Listing | None] | None = None
        """The inherited folder's last owner and, unless other nodes have files to add, its listing."""

    def inherit(self, last: "Workspace") -> None:
        """Take over the last attempt's folder, so that a restart unpacks and downloads nothing. This does not block."""
        old, new = last._ctx, self._ctx
        is_next = (old.number + 1, old.spec.code) == (new.number, new.spec.code)
        if is_next and not new.joined_late and (left := last.outputs.left) and not new.spec.checkpoint_dir:
            with contextlib.suppress(OSError):
                new.folder.mkdir(parents=True, exist_ok=True)
                last.folder.rename(self.folder)
                self.code_to_spare, last.code_to_spare = last.code_to_spare, None
                self._inherited = last.outputs.source, left if len(old.nodes) == 1 else None

    def prepare(self) -> None:
        try:
            self._fetch()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._ctx.node.cache.clear():
                raise
            self._fetch()

    def _fetch(self) -> None:
        ctx, spec = self._ctx, self._ctx.spec
        unpacked = None
        self.checkpoint_dir.download_to.mkdir(parents=True, exist_ok=True)
        if spec.storage_path and spec.storage_path not in ctx.node.checked_storage:
            storage.check(open_storage(ctx.plan.root))
            ctx.node.checked_storage.add(spec.storage_path)
        if self._shared and spec.trial and not self._acquired:
            ctx.node.code_cache.acquire(self._shared, self.unpack, spec.trial.sweep)
            self._acquired = True
        elif spec.code and not (self._shared or self._inherited):
            unpacked = self._unpack_own(spec.code)
        if spec.previous:
            self._blob(spec.previous, self.previous)
        if text := params.as_json(spec):
            environment.params_file(ctx).write_text(text)
        if self.is_private:
            if spec.input and not (ctx.is_driver or self._inherited):
                inputs.fetch(ctx, self.folder)
            self.outputs.restore(*self._inherited or (None, unpacked if ctx.number == 1 and not spec.input else None))
            self._has_outputs = self.checkpoint_dir.path != self.folder
        elif not self.folder.is_dir():
            raise SetupError(f"the working folder {self.folder} does not exist on {ctx.node.name}", local=True)
        if spec.sweep and spec.sweep.blob:
            self._blob(spec.sweep.blob, self.function)
        elif spec.function:
            self._blob(spec.function.callbacks or "" if ctx.is_driver else spec.function.blob, self.function)
        if self.resume_point:
            assert self.origin
            self.resume_point.fetch(whole=self._for_script)
            # The folder may be an empty mount point. Submission saw files there, unless the checkpoint has none.
            if not (os.listdir(self._restore_to) or ctx.plan.snapshot or manifests.exists(self.origin)):
                raise DamagedCheckpointError(f"the folder {self.origin} is empty on {ctx.node.name}")
            if self._for_script:
                self.checkpoint_dir.unpack()
            else:
                folder_details.unpack(self.restored)

    def _unpack_own(self, digest: str) -> folders.Listing:
        if (unpacked := self._ctx.node.spare_code.take(digest, self.folder, self.outputs.scan)) is None:
            self.unpack(self.folder)
            unpacked = self.outputs.scan()
        self.code_to_spare = digest if spare_code.is_worthwhile(unpacked) else None
        return unpacked

    @property
    def keeps_outputs(self) -> bool:
        if not (self._has_outputs and os.path.isdir(self.folder)):
            return False
        return self._ctx.number > 1 or bool(os.listdir(self.folder))

    def remove(self) -> None:
        if self.resume_point and self.resume_point.snapshot:
            self.resume_point.snapshot.close()
        shutil.rmtree(self._ctx.folder, ignore_errors=True)
        if self._shared and self._acquired:
            self._ctx.node.code_cache.release(self._shared)

    def unpack(self, target: Path) -> None:
        assert self._ctx.spec.code
        archive = self._ctx.folder / "code.zip"
        try:
            code.unpack(self._blob(self._ctx.spec.code, archive, link=True), target)
        except ValueError as error:
            raise SetupError(f"the job's code cannot be unpacked: {error}") from None
        finally:
            archive.unlink(missing_ok=True)

    def _blob(self, digest: str, target: Path, *, link: bool = False) -> Path:
        cache = self._ctx.node.cache
        if not cache.get(digest, target, link=link):
            open_storage(self._ctx.plan.storage).get_file(layout.blob(digest), target)
            if files.sha256(target) != digest:
                raise StorageError(f"{layout.blob(digest)} in {self._ctx.plan.storage} does not match its hash")
            cache.put(digest, target, link=link)
        return target
