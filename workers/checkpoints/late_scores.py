"""Stores a validation with the checkpoint of its step that came before it, so that `JOB:best` can rank that."""

import asyncio

from fleet.model import events, layout
from fleet.model.checkpoints import Part
from fleet.model.errors import StorageError
from fleet.store.checkpoints import late_scores
from fleet.store.objects.storage import open_storage
from workers.attempt.context import AttemptContext

_WAIT_S = 10.0
"""Training goes on through an outage of storage. The write is then retried for as long as the attempt lasts."""
_STEPS_KEPT = 1000


class LateScores:
    def __init__(self, ctx: AttemptContext, rank: int) -> None:
        self._ctx, self._rank = ctx, rank
        self._unscored: dict[float, dict[str, asyncio.Task[str | None] | None]] = {}
        """By step, the ids of the checkpoints that have no score, each with its upload if that is this attempt's."""
        point = ctx.plan.attempt.resume_from
        if point and point.score is None and "step" in point.position:
            self._unscored[point.position["step"]] = {point.id: None}

    def add_part(self, checkpoint_id: str, part: Part, upload: "asyncio.Task[str | None]") -> None:
        if part.score is None and "step" in part.position:
            self._unscored.setdefault(part.position["step"], {})[checkpoint_id] = upload
            if len(self._unscored) > _STEPS_KEPT:
                del self._unscored[next(iter(self._unscored))]

    async def record(self, step: int, score: float | None, metrics: str) -> None:
        """The coordinator hears last, since it may then delete the checkpoint, or the others in its favour."""
        ctx = self._ctx
        try:
            if score is not None and (checkpoints := self._unscored.pop(step, None)):
                writes = [ctx.start(self._store(name, upload, metrics)) for name, upload in checkpoints.items()]
                await asyncio.wait(writes, timeout=_WAIT_S)
        finally:
            ctx.send(events.Validated(*ctx.ids, self._rank, step, score))

    async def _store(self, checkpoint_id: str, upload: "asyncio.Task[str | None] | None", metrics: str) -> None:
        ctx = self._ctx

        def write() -> None:
            root = open_storage(ctx.plan.root)
            # An empty slot is that of a checkpoint that has been deleted, or dropped.
            if (upload and not upload.done()) or root.children(layout.slot(checkpoint_id)):
                late_scores.put(root, checkpoint_id, metrics)

        try:
            await ctx.store(write)
        except StorageError as error:
            if not ctx.closed:
                ctx.warn(f"the score of checkpoint {checkpoint_id} was not stored, so :best will pass it over: {error}")
