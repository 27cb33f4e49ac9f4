"""Opens, stops and closes attempts, and reserves and frees their resources. A gang and a driver are treated alike."""

import hashlib
from dataclasses import replace
from typing import Literal

from fleet.core import changes
from fleet.core.scheduler import placement
from fleet.model import features, limits
from fleet.model.attempts import Attempt, Order, Rank, RankStatus, StopCause, TraceRequest
from fleet.model.checkpoints import CommittedCheckpoint
from fleet.model.commands import CloseAttempt, Decision, OpenAttempt, SetOrder, StartRank
from fleet.model.failures import LATE, PEER_ERROR, Failure
from fleet.model.jobs import Job, Plan
from fleet.model.memory_snapshots import SnapshotLocation
from fleet.model.state import State

_RESEND_AFTER_S = 2.0
_FAILURES_KEPT = 32
_TRACES_KEPT = 8
_OLD_TEXT = 2000
_ROOT_FIRST = ("checkpoint", "node", "setup", "process")


def begin(
    state: State,
    out: Decision,
    job: Job,
    role: Literal["gang", "driver"],
    ranks: list[Rank],
    resume_from: CommittedCheckpoint | None = None,
    snapshot: SnapshotLocation | None = None,
) -> Attempt:
    """Reserve every rank's bundle, and only then send the tasks."""
    number = job.attempts[-1].number if job.attempts else 0
    if role == "gang":
        number = max(number, job.attempts_seen) + 1
    token = hashlib.sha256(f"{out.seed} {job.id} {role} {number}".encode()).hexdigest()[:16]
    attempt = Attempt(number, token, role, ranks, started_at=out.now, resume_from=resume_from)
    attempt.no_earlier_outputs = role == "gang" and _has_no_outputs(job, number)
    for rank in ranks:
        placement.book(state.nodes[rank.node], rank, +1)
        changes.mark_node_dirty(state, out, state.nodes[rank.node])
    nodes = [state.nodes[name].info for name in dict.fromkeys(rank.node for rank in ranks)]
    if all(features.TAGGED_CHECKPOINTS in node.features for node in nodes):
        attempt.tag = token[:8]
    attempt.lists_in_storage = all(features.STORED_LISTS in node.features for node in nodes)
    attempt.keeps_snapshots = all(features.MEMORY_SNAPSHOTS in node.features for node in nodes)
    attempt.replaces_ranks = all(features.LIVE_RECOVERY in node.features for node in nodes)
    job.image_digest = job.image_digest or image_owner(state, job).image_digest
    out.writes.append(OpenAttempt(plan_of(state, job, attempt, snapshot)))
    _write_orders(state, out, attempt, attempt.order)
    send_unclaimed(out, job, attempt)
    return attempt


def plan_of(state: State, job: Job, attempt: Attempt, snapshot: SnapshotLocation | None = None) -> Plan:
    addresses = {rank.node: state.nodes[rank.node].info.address for rank in attempt.ranks}
    return Plan(
        job.id, job.wanted, job.storage, job.home, job.root, attempt, addresses, job.anchor, snapshot, job.image_digest
    )


def image_owner(state: State, job: Job) -> Job:
    """The job that holds the pin of this one's image, which for a trial is its sweep."""
    return state.jobs.get(job.wanted.trial.sweep, job) if job.wanted.trial else job


def _has_no_outputs(job: Job, next_number: int) -> bool:
    """A driver, a lost or replaced node, or an attempt that Redis has lost, may have stored some without saying so."""
    if not job.attempts or job.drivers or (last := job.attempts[-1]).number + 1 != next_number or last.generation:
        return False
    all_said_so = last.nodes_without_outputs == len({rank.node for rank in last.ranks})
    return all_said_so and (last.number == 1 or last.no_earlier_outputs)


def send_unclaimed(out: Decision, job: Job, attempt: Attempt) -> None:
    """Celery can lose a task that it has taken, so tasks are sent until they are claimed."""
    attempt.sends += 1
    attempt.resend_at = out.now + _RESEND_AFTER_S * min(attempt.sends, 5)
    out.sends += [
        StartRank(job.id, attempt.number, attempt.token, number, rank.node, attempt.generation_of(number))
        for number, rank in enumerate(attempt.ranks)
        if rank.status is RankStatus.SENT
    ]


def stop(state: State, out: Decision, attempt: Attempt, cause: StopCause) -> None:
    """Order the ranks to stop. A pause gives them the longest to exit, so any other cause may replace it."""
    if attempt.order.stop in (None, "pause") and not attempt.exited:
        set_order(state, out, attempt, replace(attempt.order, stop=cause))


def ask_for_trace(state: State, out: Decision, attempt: Attempt, request: TraceRequest) -> None:
    traces = (*attempt.order.traces, request)[-_TRACES_KEPT:]
    set_order(state, out, attempt, replace(attempt.order, traces=traces))


def set_order(state: State, out: Decision, attempt: Attempt, order: Order) -> None:
    if order != attempt.order:
        attempt.order = order
        _write_orders(state, out, attempt, order)


def record_failure(attempt: Attempt, failure: Failure) -> None:
    if failure.type == LATE:  # This says more than that the rank has since lost a peer.
        attempt.failures = [known for known in attempt.failures if known.rank != failure.rank or not blames_peer(known)]
    if any(known == failure or (known.rank is not None and known.rank == failure.rank) for known in attempt.failures):
        return
    attempt.failures = root_first([*attempt.failures, failure])


def root_first(failures: list[Failure]) -> list[Failure]:
    return sorted(failures, key=_distance_from_root)[:_FAILURES_KEPT]


def shorten_history(earlier: list[Attempt]) -> None:
    """Drop detail from earlier attempts. The record is written at every change, so it must stay small."""
    for attempt in earlier[-1:]:
        attempt.failures = attempt.failures[:1]
        for failure in attempt.failures:
            failure.pickled = None
    for attempt in earlier[:-1]:
        if recovery := attempt.recovery:
            recovery.replacements = recovery.replacements[-limits.OLD_ATTEMPT_RANKS :]
            recovery.generations = {n: each for n, each in recovery.generations.items() if n < limits.OLD_ATTEMPT_RANKS}
        if len(attempt.ranks) > limits.OLD_ATTEMPT_RANKS:
            attempt.size, cut_short = len(attempt.ranks), any(rank.status.is_cut_short for rank in attempt.ranks)
            attempt.ranks = attempt.ranks[: limits.OLD_ATTEMPT_RANKS]
            if cut_short and not attempt.ranks[0].status.is_cut_short:
                attempt.ranks[0].move_to(RankStatus.INTERRUPTED)  # Or else the attempt could read as succeeded.
        for failure in attempt.failures:
            failure.message, failure.traceback = failure.message[:_OLD_TEXT], failure.traceback[-_OLD_TEXT:]


def blames_peer(failure: Failure) -> bool:
    return failure.kind == "process" and bool(PEER_ERROR.search(f"{failure.type} {failure.message}"))


def release(state: State, out: Decision, rank: Rank, ending: RankStatus) -> None:
    """End a rank, and free its resources if it still holds them."""
    holds_resources = not rank.status.has_ended
    rank.move_to(ending)
    if holds_resources:
        placement.book(state.nodes[rank.node], rank, -1)
        changes.mark_node_dirty(state, out, state.nodes[rank.node])
        state.replan = True


def close(state: State, out: Decision, job: Job, attempt: Attempt) -> None:
    """From here on, nothing that carries this attempt's token is accepted."""
    attempt.ended_at = out.now
    if recovery := attempt.recovery:
        recovery.moves, recovery.failed, recovery.joining, recovery.cause = {}, set(), [], None
    out.writes.append(CloseAttempt(attempt.token))
    _write_orders(state, out, attempt, None)
    if job.snapshots:
        job.snapshots.changed = True
    changes.mark_dirty(state, out, job)


def _write_orders(state: State, out: Decision, attempt: Attempt, order: Order | None) -> None:
    for name in dict.fromkeys(rank.node for rank in attempt.ranks if not rank.status.is_lost):
        out.writes.append(SetOrder(state.nodes[name].info.incarnation, attempt.token, order))


def _distance_from_root(failure: Failure) -> int:
    """Sorts the likeliest root cause first.

    A lost node is noticed long after the ranks on other nodes have failed, so it comes before their errors, whatever
    those say. If one of those errors was the job's own after all, the next attempt shows it.
    """
    if blames_peer(failure):
        return len(_ROOT_FIRST) + 1
    return len(_ROOT_FIRST) if failure.type == LATE else _ROOT_FIRST.index(failure.kind)
