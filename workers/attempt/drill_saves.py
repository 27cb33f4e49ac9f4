"""Tells a resume drill when rank 0 has saved into its checkpoint folder, and when a save has been committed."""

import asyncio
import contextlib
import time

from fleet.model import layout, limits
from fleet.model.errors import MissingObjectError
from fleet.store.checkpoints import folder_details, manifests
from fleet.store.objects.storage import open_storage
from fleet.train.score_times import FILE_CLOCK_TICK_NS
from workers.attempt.context import AttemptContext
from workers.checkpoints import file_kinds, folders
from workers.checkpoints.checkpoint_dir import CheckpointDir
from workers.checkpoints.uploads import Uploads

_POLL_S = 0.05
_PATIENCE_S = limits.SOLO_WAIT_S + 15.0
"""A commit that takes longer than this, with nothing moving, probably needs rank 0 to go on."""
_SLOW_COPY_BYTES_PER_S = 20 * limits.MIB


class Saves:
    def __init__(self, ctx: AttemptContext, folder: CheckpointDir, uploads: Uploads) -> None:
        self._ctx, self._folder, self._uploads = ctx, folder, uploads
        self._entries: folders.Entries = {}
        self._latest: folders.Entries = {}
        """The files of the last save."""

    async def has_folder_changed(self) -> bool:
        """Whether a file of state has been written since the last call."""
        entries = (await self._ctx.node.in_thread(self._folder.scan)).entries
        before, self._entries = self._entries, entries
        if entries == before:
            return False
        state = {name: entries[name] for name in file_kinds.state_files(entries) if entries[name].link is None}
        if written := {name: entry for name, entry in state.items() if not entry.has_contents_of(before.get(name))}:
            self._latest = written
            await asyncio.sleep(FILE_CLOCK_TICK_NS / 1e9)  # However soon the next save comes, it has another time.
        return bool(written)

    async def wait_for_commit(self, *, is_reported: bool) -> bool:
        """Wait for the commit of rank 0's last save. Returns False if it does not come."""
        began = moved_at = time.monotonic()
        copying_s = folders.total_size(self._entries) / _SLOW_COPY_BYTES_PER_S
        while not await self._ctx.store(self._is_report_committed if is_reported else self._is_folder_committed):
            now = time.monotonic()
            moved_at = now if self._uploads.pending else moved_at
            # Other nodes' uploads cannot be seen from here. They get as long again as this node's has taken.
            if now - moved_at > _PATIENCE_S + copying_s + (moved_at - began):
                return False
            await asyncio.sleep(_POLL_S)
        return True

    async def count_snapshots(self) -> int:
        """How many snapshots of the folder this attempt has committed, including those that have been deleted."""
        ids = await self._ctx.store(self._snapshot_ids)
        return max((int(each.split(".")[-2].partition("-")[0]) for each in ids), default=0)

    def _is_report_committed(self) -> bool:
        checkpoint_id = self._uploads.last_reported.rpartition("/")[2]
        return open_storage(self._ctx.plan.root).exists(layout.manifest(checkpoint_id))

    def _is_folder_committed(self) -> bool:
        root = open_storage(self._ctx.plan.root)
        for manifest in manifests.read_all(root, self._snapshot_ids()):
            with contextlib.suppress(MissingObjectError):  # Retention has deleted it.
                times = folder_details.Details.parse(open_storage(manifest["path"]).get(folder_details.FILE)).times
                if all(times.get(name) == entry.modified_ns for name, entry in self._latest.items()):
                    return True
        return False

    def _snapshot_ids(self) -> list[str]:
        prefix = f"{layout.segment(self._ctx.job_id)}.{self._ctx.number}."
        ids = manifests.ids(open_storage(self._ctx.plan.root))
        return [each for each in ids if each.startswith(prefix) and layout.is_snapshot(each)]
