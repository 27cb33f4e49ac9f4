"""Decides whether a gang's failed ranks are replaced while the others live, and where the new ones go.

A replacement is a new generation of the same attempt. The nodes get a new plan and order, the new ranks get new tasks,
and the ranks pass the state among themselves. If that cannot be done, the attempt fails and restarts as any other.
"""

from dataclasses import replace

from fleet.core import attempts, changes, checkpoints, index, relocation, wording
from fleet.core.scheduler import graceful_stop, placement, replacement_nodes
from fleet.model import events
from fleet.model.attempts import Attempt, Rank, RankStatus
from fleet.model.commands import Decision, SetOrder, UpdatePlan
from fleet.model.failures import HANG
from fleet.model.jobs import Job
from fleet.model.recovery import Recovery, Replacement
from fleet.model.state import State

_KEPT = 50
_CAUSE_CHARS = 500
_TRIES_AT_ONE_STEP = 3
"""A step that keeps failing is a bug, for which a restart's backoff is better than an endless quick retry."""


def record(out: Decision, job: Job, attempt: Attempt, event: events.RankEvent) -> None:
    if isinstance(event, events.RecoveryOffered):
        attempt.recovery = attempt.recovery or Recovery(obstacle=_obstacle_in_spec(job))
        attempt.recovery.obstacle = attempt.recovery.obstacle or event.obstacle
    elif (recovery := attempt.recovery) is None or recovery.is_given_up or attempt.order.stop:
        return
    elif isinstance(event, events.RecoveryFailed) and recovery.replacements:
        _give_up(out, job, attempt, recovery, event.reason)
    elif isinstance(event, events.RankRecovered) and event.rank in recovery.joining:
        _record_recovered(out, job, recovery, event)


def note_failure(attempt: Attempt, rank: int) -> None:
    if attempt.recovery and rank not in attempt.recovery.failed:
        attempt.recovery.failed.append(rank)


def keeps_running(state: State, out: Decision, job: Job, attempt: Attempt) -> bool:
    """Replace the ranks that have failed, if any have. Returns whether the attempt's failures are being handled so."""
    recovery = attempt.recovery
    if recovery is None or recovery.is_given_up or attempt.order.stop or not (attempt.failures or recovery.joining):
        return False
    hung = {failure.rank for failure in attempt.failures if failure.type == HANG and failure.rank is not None}
    lost = {number for number, rank in enumerate(attempt.ranks) if rank.status.is_cut_short} | {*recovery.failed}
    if obstacle := recovery.obstacle or _obstacle(job, attempt, recovery, lost | hung):
        _give_up(out, job, attempt, recovery, obstacle)
        return False
    if not attempt.failures:
        return False
    # Only a rank's exit shows whether its GPU was at fault, and how many reports it had made.
    if not all(attempt.ranks[number].status.has_ended for number in lost):
        job.claim, state.replan = job.claim or graceful_stop.claim_own_nodes(attempt), True
        return True
    unfit = {failure.node for failure in attempt.failures if relocation.blames_node(failure)}
    placed = replacement_nodes.choose(state, job, attempt, sorted(lost), unfit)
    if placed is None:
        _give_up(out, job, attempt, recovery, "there is no room for a replacement")
        return False
    # These still hold their resources. Their workers kill them, and start their successors in the same place.
    in_place = {number: attempt.ranks[number] for number in {*hung, *recovery.joining} - lost}
    if _is_charged(attempt, recovery, lost | hung):
        job.failures, recovery.is_charged = job.failures + 1, True
    if unfit:
        relocation.record(state, out, job, attempt)
    _begin_generation(state, out, job, attempt, recovery, placed | in_place)
    return True


def _obstacle_in_spec(job: Job) -> str:
    spec = job.wanted
    if spec.checkpoint_dir:
        return "the job has a checkpoint_dir, whose files a replacement would not have"
    if spec.resume_drill:
        return "check-resume tests a restart from a checkpoint"
    if spec.helpers:
        return "the job has helpers"
    if spec.function and spec.function.gated:
        return "a callback runs code on the ranks when they start"
    return ""


def _obstacle(job: Job, attempt: Attempt, recovery: Recovery, lost: set[int]) -> str:
    if any(rank.status in (RankStatus.EXITED, RankStatus.EXITED_THEN_LOST) for rank in attempt.ranks):
        return "other ranks have finished"
    if not attempt.failures:
        return ""
    if job.outcome or job.halted:
        return "the job is stopping"
    if stranded := [failure.rank for failure in attempt.failures if attempts.blames_peer(failure)]:
        return f"rank {stranded[0]} lost touch with a peer outside Recoverable's run, call and save"
    nodes = {attempt.ranks[number].node for number in lost}
    for failure in attempt.failures:
        if failure.kind not in ("process", "node") or (failure.rank not in lost and failure.node not in nodes):
            return "the failure is not one that a new process would mend"
    if len({*lost, *recovery.joining}) == len(attempt.ranks):
        return "no rank is left that has the state"
    if _is_charged(attempt, recovery, lost) and 0 <= job.wanted.max_failures <= job.failures:
        return "max_failures is spent"
    if recovery.repeats >= _TRIES_AT_ONE_STEP:
        return f"the step after step {recovery.last_step} has failed {recovery.repeats + 1} times"
    return ""


def _is_charged(attempt: Attempt, recovery: Recovery, lost: set[int]) -> bool:
    """As with a restart, ranks that fail together cost one failure. A replacement that fails costs another."""
    is_new = not recovery.is_charged or not lost.isdisjoint(recovery.joining)
    return attempt.failures[0].kind == "process" and is_new


def _give_up(out: Decision, job: Job, attempt: Attempt, recovery: Recovery, why: str) -> None:
    """Leave the attempt with the failure that began the trouble, so that it restarts at a restart's usual cost."""
    if recovery.joining or not attempt.failures:
        attempts.record_failure(attempt, recovery.cause or replace(recovery.replacements[-1].cause))
        job.failures -= recovery.is_charged
    changes.log(out, job, f"attempt {attempt.number} cannot go on by replacing ranks: {why}")
    recovery.is_given_up, recovery.joining, recovery.cause = True, [], None


def _begin_generation(
    state: State, out: Decision, job: Job, attempt: Attempt, recovery: Recovery, successors: dict[int, Rank]
) -> None:
    recovery.generation += 1
    before = {rank.node for rank in attempt.ranks if not rank.status.is_lost}
    for number, place in sorted(successors.items()):
        former = attempt.ranks[number]
        if place.node != former.node or former.status.is_lost:
            checkpoints.abandon_parts(attempt, number)
        successor = Rank(place.node, place.resources, place.gpus, reports=former.reports, parts=former.parts)
        successor.contributes_from, attempt.ranks[number] = former.contributes_from, successor
        if former.status.has_ended:
            placement.book(state.nodes[successor.node], successor, +1)
            changes.mark_node_dirty(state, out, state.nodes[successor.node])
        _record_replacement(out, job, attempt, recovery, number, former)
    recovery.joining, recovery.failed, recovery.cause = sorted(successors), [], attempt.failures[0]
    attempt.failures, attempt.stall, attempt.sends, attempt.transfers = [], None, 0, {}
    for name in sorted(before - {rank.node for rank in attempt.ranks}):
        out.writes.append(SetOrder(state.nodes[name].info.incarnation, attempt.token, None))
    # Nodes need no more of the attempt than its ranks, and it may have many checkpoints pending.
    out.writes.append(UpdatePlan(attempts.plan_of(state, job, replace(attempt, pending=[]))))
    attempts.set_order(state, out, attempt, replace(attempt.order, generation=recovery.generation))
    attempts.send_unclaimed(out, job, attempt)
    if job.snapshots:
        job.snapshots.changed = True
    job.claim, state.replan = None, True
    index.of(state).sync(job, out.now)
    index.of(state).refresh()


def _record_replacement(
    out: Decision, job: Job, attempt: Attempt, recovery: Recovery, number: int, former: Rank
) -> None:
    own = (each for each in attempt.failures if each.rank == number or (each.rank is None and each.node == former.node))
    cause, node = next(own, attempt.failures[0]), attempt.ranks[number].node
    changes.log(out, job, f"{cause.headline()}; replacing rank {number} on {node}, while the others keep running")
    short = replace(cause, message=cause.message[:_CAUSE_CHARS], traceback="", pickled=None)
    earlier = recovery.generations.get(number, 0)
    made = Replacement(number, recovery.generation, node, earlier, former.node, short, out.now)
    kept = max(_KEPT, sum(each.generation == recovery.generation for each in recovery.replacements) + 1)
    recovery.replacements = [*recovery.replacements, made][-kept:]
    recovery.generations[number], recovery.count = recovery.generation, recovery.count + 1


def _record_recovered(out: Decision, job: Job, recovery: Recovery, event: events.RankRecovered) -> None:
    recovery.joining.remove(event.rank)
    if recovery.joining:
        return
    latest = [each for each in recovery.replacements if each.generation == recovery.generation]
    for each in latest:
        each.recovered_at, each.step = out.now, event.step
    recovery.repeats = recovery.repeats + 1 if event.step == recovery.last_step else 1
    recovery.last_step, recovery.is_charged, recovery.cause = event.step, False, None
    ranks = wording.listed([each.rank for each in latest])
    changes.log(out, job, f"rank {ranks} has its state from its peers, and training goes on after step {event.step}")
