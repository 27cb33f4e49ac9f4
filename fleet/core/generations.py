"""Begins a new generation of a running attempt: reserves its replacements, and tells the nodes and the user.

`fleet.core.replacements` decides when.
"""

from dataclasses import replace

from fleet.core import attempts, changes, checkpoints, index, wording
from fleet.core.scheduler import placement
from fleet.model.attempts import Attempt, Rank
from fleet.model.commands import Decision, SetOrder, UpdatePlan
from fleet.model.failures import Failure
from fleet.model.jobs import Job
from fleet.model.recovery import Recovery, Replacement
from fleet.model.state import State

_KEPT = 50
_CAUSE_CHARS = 500
_LOGGED = 8


def begin(state: State, out: Decision, job: Job, attempt: Attempt, places: dict[int, Rank], cause: Failure) -> None:
    """Give each of these ranks a new process in that place. One whose process still runs keeps its reservation."""
    recovery = attempt.recovery
    assert recovery
    recovery.generation += 1
    before = {rank.node for rank in attempt.ranks if not rank.status.is_lost}
    made = _describe(out, attempt, recovery, places, cause)
    for number, place in sorted(places.items()):
        _succeed(state, out, attempt, recovery, number, place)
    recovery.replacements = [*recovery.replacements, *made][-max(_KEPT, len(made)) :]
    recovery.count += len(made)
    recovery.joining, recovery.failed, recovery.cause = sorted(places), set(), cause
    _announce(out, job, attempt.failures, made)
    attempt.failures, attempt.stall, attempt.sends, attempt.transfers = [], None, 0, {}
    for name in sorted(before - {rank.node for rank in attempt.ranks}):
        out.writes.append(SetOrder(state.nodes[name].info.incarnation, attempt.token, None))
    # Every node reads the plan, so it leaves out the attempt's pending checkpoints and its history.
    brief = Recovery(generation=recovery.generation, generations=dict(recovery.generations), moves=dict(recovery.moves))
    out.writes.append(UpdatePlan(attempts.plan_of(state, job, replace(attempt, pending=[], recovery=brief))))
    attempts.set_order(state, out, attempt, replace(attempt.order, generation=recovery.generation, hung=()))
    attempts.send_unclaimed(out, job, attempt)
    if job.snapshots:
        job.snapshots.changed = True
    job.claim, state.replan = None, True
    index.of(state).sync(job, out.now)
    index.of(state).refresh()


def _succeed(state: State, out: Decision, attempt: Attempt, recovery: Recovery, number: int, place: Rank) -> None:
    former = attempt.ranks[number]
    if place.node != former.node or former.status.is_lost:
        checkpoints.abandon_parts(attempt, number)
        recovery.moves[number] = recovery.generation
    successor = Rank(place.node, place.resources, place.gpus, reports=former.reports, parts=former.parts)
    successor.contributes_from, attempt.ranks[number] = former.contributes_from, successor
    recovery.generations[number] = recovery.generation
    if former.status.has_ended:
        placement.book(state.nodes[successor.node], successor, +1)
        changes.mark_node_dirty(state, out, state.nodes[successor.node])


def _describe(
    out: Decision, attempt: Attempt, recovery: Recovery, places: dict[int, Rank], cause: Failure
) -> list[Replacement]:
    of_rank = {each.rank: each for each in attempt.failures if each.rank is not None}
    of_node = {each.node: each for each in reversed(attempt.failures) if each.rank is None}
    made = []
    for number, place in sorted(places.items()):
        former, generation = attempt.ranks[number], attempt.generation_of(number)
        why = of_rank.get(number) or of_node.get(former.node)
        if why is None and former.status.is_lost:  # An attempt keeps only so many failures.
            why = Failure("node", "NodeLost", f"node {former.node} is gone", node=former.node)
        short = replace(why or cause, message=(why or cause).message[:_CAUSE_CHARS], traceback="", pickled=None)
        made.append(
            Replacement(number, recovery.generation, place.node, generation, former.node, former.pid, short, out.now)
        )
    return made


def _announce(out: Decision, job: Job, failures: list[Failure], made: list[Replacement]) -> None:
    for failure in failures[:_LOGGED]:
        changes.log(out, job, wording.describe_failure(failure))
    for each in made[:_LOGGED]:
        changes.log(out, job, f"replacing rank {each.rank} on {each.node}, while the others keep running")
    if rest := made[_LOGGED:]:
        nodes = wording.listed(list(dict.fromkeys(each.node for each in rest)))
        changes.log(out, job, f"replacing {wording.count(len(rest), 'more rank')} on {nodes}")
