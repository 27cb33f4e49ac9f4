"""Finds out which of a shared checkpoint's files its ranks may upload straight to their final keys.

A name belongs to the lowest rank that has it. That is known once every rank has passed the report, and each that has a
part has given its names. The answer is a fact about what the ranks reported, so no change of leader can contradict
it. It only saves copies: a rank that goes without it uploads beside the checkpoint's folder.
"""

from fleet.model.attempts import Attempt
from fleet.model.checkpoints import Clashes, PendingCheckpoint
from fleet.model.commands import CompareNames, Decision
from fleet.model.events import NamesCompared, PartNamed
from fleet.model.jobs import Job


def record_names(attempt: Attempt, event: PartNamed) -> None:
    pending = attempt.find_pending(event.checkpoint_id)
    if pending and not pending.clashes and event.rank in pending.parts:
        pending.names[event.rank] = event.names


def compare(out: Decision, job: Job, attempt: Attempt, pending: PendingCheckpoint) -> None:
    """For a checkpoint that will get no more parts: have its names compared, once they are all there."""
    if pending.clashes or pending.comparing or not _has_uploads_to_place(pending):
        return
    unnamed = [part for rank, part in pending.parts.items() if rank not in pending.names]
    if any(part.is_uploaded for part in unnamed):  # Its names will never come.
        pending.clashes, pending.names = Clashes(pending.index), {}
    elif not unnamed:
        pending.comparing = True
        absent = tuple(rank for rank in range(len(attempt.trainers)) if rank not in pending.parts)
        blank = Clashes(pending.index, pending.parts[min(pending.parts)].folder, absent)
        out.sends.append(CompareNames(job.id, job.root, pending.id, dict(pending.names), blank))


def record_answer(job: Job, event: NamesCompared) -> None:
    pending = job.attempt.find_pending(event.checkpoint_id) if job.attempt else None
    if pending and not pending.clashes:
        pending.clashes, pending.names = event.clashes, {}


def awaited(attempt: Attempt) -> tuple[Clashes, ...]:
    """The answers that some rank may still need."""
    return tuple(each.clashes for each in attempt.pending if each.clashes and _has_uploads_to_place(each))


def _has_uploads_to_place(pending: PendingCheckpoint) -> bool:
    """Rank 0 owns all of its names, and so needs no answer."""
    return any(part.rank and not part.is_uploaded for part in pending.parts.values())
