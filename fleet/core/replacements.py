"""Decides whether a gang's failed ranks are replaced while the others live, and what that costs the job.

A replacement is a new generation of the same attempt. The nodes get a new plan and order, the new ranks get new tasks,
and the ranks pass the state among themselves. If that cannot be done, the attempt fails and restarts as any other.

`max_failures` is spent as a restart would spend it. What fails during a recovery belongs to the failure that began it,
and their root cause decides the cost. Only a replacement's own failure counts anew, as the next attempt's would.
"""

from collections import Counter
from dataclasses import dataclass, replace

from fleet.core import attempts, changes, generations, memory_snapshots, quarantine, relocation, wording
from fleet.core.scheduler import graceful_stop, replacement_nodes
from fleet.model import events
from fleet.model.attempts import Attempt, Rank, RankStatus
from fleet.model.commands import Decision
from fleet.model.failures import HANG, NODE_UNFIT, OLDER_PEERS, STORAGE_AWAY, Failure
from fleet.model.jobs import Job
from fleet.model.recovery import Recovery
from fleet.model.state import State

_TRIES = 3
"""What keeps failing, at one step or before any, is better off with a restart's backoff than with endless tries."""
_QUICK_S = 60.0


@dataclass(frozen=True)
class _Trouble:
    """What has gone wrong since the latest generation began."""

    lost: set[int]
    """The ranks whose processes have gone, or are going."""
    hung: set[int]
    """Those of `lost` that go only when their workers are told to kill them."""
    is_new: bool
    """Otherwise it belongs to the failure that began the latest recovery."""
    cause: Failure
    cost: int
    """What it adds to the job's failures. That is -1 if a node's fault turns out to explain one that was charged."""


def record(out: Decision, job: Job, attempt: Attempt, event: events.RankEvent) -> None:
    if isinstance(event, events.RecoveryOffered):
        if not attempt.order.stop:
            attempt.recovery = attempt.recovery or Recovery(obstacle=_lasting_obstacle(job, attempt))
            attempt.recovery.obstacle = attempt.recovery.obstacle or event.obstacle
    elif (recovery := attempt.recovery) is None or recovery.is_given_up:
        return
    elif isinstance(event, events.RecoveryFailed) and recovery.cause and not attempt.order.stop:
        _give_up(out, job, attempt, recovery, event.reason)
    elif isinstance(event, events.RankRecovered) and event.rank in recovery.joining:
        _record_recovered(out, job, recovery, event)


def record_failure(out: Decision, job: Job, attempt: Attempt, number: int, failure: Failure) -> None:
    """A replacement that cannot be set up never ends the job. If the job is at fault, its restart shows that."""
    recovery, rank = attempt.recovery, attempt.ranks[number]
    if recovery and attempt.generation_of(number) and rank.pid is None and failure.kind in ("setup", "checkpoint"):
        if recovery.is_given_up or attempt.order.stop:
            return
        if not failure.local:
            _give_up(out, job, attempt, recovery, f"a replacement could not start: {failure.headline()}")
            return
        message = f"node {rank.node} cannot start a replacement: {failure.message}"
        failure = Failure("node", NODE_UNFIT, message, node=rank.node)
    attempts.record_failure(attempt, failure)
    if recovery and not recovery.is_given_up:
        recovery.failed.add(number)


def keeps_running(state: State, out: Decision, job: Job, attempt: Attempt) -> bool:
    """Replace the ranks that have failed, if any have. Returns whether the attempt's failures are being handled so."""
    recovery = attempt.recovery
    if recovery is None or recovery.is_given_up or (attempt.order.stop and not attempt.failures):
        return False
    # A worker that fails one rank stops its others too, and their exits can come after that rank has been replaced.
    has_failed = attempt.failures or (recovery.cause and any(rank.status.is_cut_short for rank in attempt.ranks))
    if not has_failed:
        if recovery.joining and (obstacle := recovery.obstacle or _why_nobody_waits(attempt)):
            _give_up(out, job, attempt, recovery, obstacle)
        return False
    if recovery.paused_at is None:
        recovery.paused_at = out.now
    trouble = _assess(attempt, recovery)
    if obstacle := recovery.obstacle or _why_nobody_waits(attempt) or _obstacle(state, job, attempt, recovery, trouble):
        _give_up(out, job, attempt, recovery, obstacle)
        return False
    # Only a rank's exit shows whether its GPU was at fault, and how many reports it had made.
    if not all(attempt.ranks[number].status.has_ended for number in trouble.lost):
        hung = tuple((number, attempt.generation_of(number)) for number in sorted(trouble.hung))
        attempts.set_order(state, out, attempt, replace(attempt.order, hung=hung))
        if job.claim is None:
            job.claim, state.replan = graceful_stop.claim_own_nodes(attempt), True
        return True
    if obstacle := _why_not_again(job, attempt, recovery, trouble):
        _give_up(out, job, attempt, recovery, obstacle)
        return False
    if (placed := _place(state, job, attempt, recovery, trouble)) is None:
        _give_up(out, job, attempt, recovery, "there is no room for a replacement")
        return False
    if any(map(relocation.blames_node, attempt.failures)):
        relocation.record(state, out, job, attempt)
    job.failures += trouble.cost
    recovery.failed_tries += not trouble.lost.isdisjoint(recovery.joining)
    # These still hold their resources. Their workers kill them, and start their successors in the same place.
    in_place = {number: attempt.ranks[number] for number in set(recovery.joining) - trouble.lost}
    generations.begin(state, out, job, attempt, placed | in_place, trouble.cause)
    return True


def _assess(attempt: Attempt, recovery: Recovery) -> _Trouble:
    hung = {failure.rank for failure in attempt.failures if failure.type == HANG and failure.rank is not None}
    lost = {number for number, rank in enumerate(attempt.ranks) if rank.status.is_cut_short} | recovery.failed | hung
    is_new = _has_replacement_failed(attempt, recovery, hung) if recovery.joining else bool(attempt.failures)
    earlier = [] if is_new or recovery.cause is None else [recovery.cause]
    cause = attempts.root_first([*earlier, *attempt.failures])[0]
    cost = (cause.kind == "process") - sum(each.kind == "process" for each in earlier)
    return _Trouble(lost, hung, is_new, cause, cost)


def _has_replacement_failed(attempt: Attempt, recovery: Recovery, hung: set[int]) -> bool:
    """Whether one has failed by itself, or has lost its node, with nothing else to explain the earlier failure."""
    joining = {number: attempt.ranks[number] for number in recovery.joining}
    # One that is lost before it has started may have been sent to a node that was dead already.
    lost = {number for number, rank in joining.items() if rank.status.is_lost and rank.pid}
    hosts = {joining[number].node for number in joining.keys() & (lost | hung | recovery.failed)}
    has_lost_other_node = any(each.kind == "node" and each.node not in hosts for each in attempt.failures)
    return bool(hosts) and not has_lost_other_node and not all(map(attempts.blames_peer, attempt.failures))


def _lasting_obstacle(job: Job, attempt: Attempt) -> str:
    spec = job.wanted
    if not attempt.replaces_ranks:
        return "some of its nodes have yet to be upgraded"
    if spec.checkpoint_dir:
        return "the job has a checkpoint_dir, whose files a replacement would not have"
    if spec.resume_drill:
        return "check-resume tests a restart from a checkpoint"
    if spec.helpers:
        return "the job has helpers"
    if spec.function and spec.function.gated:
        return "a callback runs code on the ranks when they start"
    return ""


def _why_nobody_waits(attempt: Attempt) -> str:
    has_finished = any(rank.status in (RankStatus.EXITED, RankStatus.EXITED_THEN_LOST) for rank in attempt.ranks)
    return "other ranks have finished" if has_finished else ""


def _obstacle(state: State, job: Job, attempt: Attempt, recovery: Recovery, trouble: _Trouble) -> str:
    gone = trouble.lost
    if job.outcome or job.halted or attempt.yielded:
        return "the job is stopping"
    if stranded := [failure.rank for failure in attempt.failures if _is_stranded(state, attempt, failure)]:
        return f"rank {stranded[0]} lost touch with a peer outside Recoverable's run, call and save"
    nodes = {attempt.ranks[number].node for number in gone}
    if attempt.order.stop or not all(_can_be_mended(failure, gone, nodes) for failure in attempt.failures):
        return "the failure is not one that a new process would mend"
    if len({*gone, *recovery.joining}) == len(attempt.ranks):
        return "no rank is left that has the state"
    return ""


def _is_stranded(state: State, attempt: Attempt, failure: Failure) -> bool:
    """NCCL reports a rank's own faulty GPU as it does a lost peer. The rank's exit shows which it was."""
    if failure.rank is None or not attempts.blames_peer(failure):
        return False
    rank = attempt.ranks[failure.rank]
    if not (rank.gpus and rank.status.has_ended):
        return not rank.gpus
    is_node_blamed = any(relocation.blames_node(each) and each.node == rank.node for each in attempt.failures)
    return not (is_node_blamed and replacement_nodes.has_withheld_gpu(state, rank))


def _why_not_again(job: Job, attempt: Attempt, recovery: Recovery, trouble: _Trouble) -> str:
    """The limits on failures. They depend on whose fault this one was, so the lost ranks must have exited."""
    if trouble.cost > 0 and 0 <= job.wanted.max_failures <= job.failures:
        return "max_failures is spent"
    if recovery.failed_tries + 1 >= _TRIES and not trouble.lost.isdisjoint(recovery.joining):
        return f"{_TRIES} replacements in a row have failed"
    if recovery.repeats >= _TRIES and trouble.cause.kind == "process" and not _has_gone_on(attempt, recovery):
        return f"the step after step {recovery.last_step} has failed {recovery.repeats + 1} times"
    return ""


def _can_be_mended(failure: Failure, ranks: set[int], nodes: set[str]) -> bool:
    if failure.kind not in ("process", "node") or failure.type in (OLDER_PEERS, STORAGE_AWAY):
        return False
    return failure.node in nodes if failure.rank is None else failure.rank in ranks


def _has_gone_on(attempt: Attempt, recovery: Recovery) -> bool:
    """The coordinator hears of no steps, so it judges progress as it does before a restart's backoff."""
    resumed_at = recovery.resumed_at or 0.0
    return (attempt.saved_at or 0.0) > resumed_at or (recovery.paused_at or 0.0) - resumed_at > _QUICK_S


def _place(state: State, job: Job, attempt: Attempt, recovery: Recovery, trouble: _Trouble) -> dict[int, Rank] | None:
    numbers, joining = sorted(trouble.lost), set(recovery.joining)
    unfit = _unfit_nodes(state, attempt, trouble)
    # A node on which only replacements have run, and failed, may be a bad one.
    proven = {rank.node for number, rank in enumerate(attempt.ranks) if number not in joining}
    moved = {each.node for each in recovery.replacements if each.recovered_at is None and each.former_node != each.node}
    doubtful = {attempt.ranks[number].node for number in joining & recovery.failed} & moved - proven
    for name in sorted(doubtful):
        quarantine.suspect(job, name)
    elsewhere = replacement_nodes.choose(state, job, attempt, numbers, unfit | doubtful) if doubtful else None
    return elsewhere or replacement_nodes.choose(state, job, attempt, numbers, unfit)


def _unfit_nodes(state: State, attempt: Attempt, trouble: _Trouble) -> set[str | None]:
    """A node is still fit if each failure that blames it is explained by a card that it now withholds."""
    blamed = Counter(failure.node for failure in attempt.failures if relocation.blames_node(failure))
    lost = (attempt.ranks[number] for number in trouble.lost)
    blamed.subtract(rank.node for rank in lost if replacement_nodes.has_withheld_gpu(state, rank))
    return {name for name, count in blamed.items() if count > 0}


def _give_up(out: Decision, job: Job, attempt: Attempt, recovery: Recovery, why: str) -> None:
    """Leave the attempt with the failure that began the trouble, so that it restarts at a restart's usual cost."""
    if (cause := recovery.cause) and not _assess(attempt, recovery).is_new:
        others = [each for each in attempt.failures if each != cause and (each.rank is None or each.rank != cause.rank)]
        attempt.failures = attempts.root_first([cause, *others])
        job.failures -= cause.kind == "process"
        recovery.blamed_rank = cause.rank
    changes.log(out, job, f"attempt {attempt.number} cannot go on by replacing ranks: {why}")
    recovery.is_given_up, recovery.joining, recovery.failed, recovery.cause = True, [], set(), None


def _record_recovered(out: Decision, job: Job, recovery: Recovery, event: events.RankRecovered) -> None:
    recovery.joining.remove(event.rank)
    if recovery.joining:
        return
    present = (each for each in recovery.replacements if each.generation == recovery.generations[each.rank])
    latest = [each for each in present if each.recovered_at is None]
    for each in latest:
        each.recovered_at, each.step = out.now, event.step
    recovery.repeats = recovery.repeats + 1 if event.step == recovery.last_step else 1
    recovery.last_step, recovery.failed_tries = event.step, 0
    recovery.pause_s, recovery.resumed_at, recovery.paused_at = out.now - (recovery.paused_at or out.now), out.now, None
    memory_snapshots.record_read(out, job)
    ranks = wording.listed(sorted(each.rank for each in latest))
    who = f"rank {ranks} has its state from its" if len(latest) == 1 else f"ranks {ranks} have their state from their"
    changes.log(out, job, f"{who} peers, and training goes on after step {event.step}")
