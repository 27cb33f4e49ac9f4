"""Works out from the ranks' stacks which rank a stalled gang is waiting for."""

from dataclasses import replace

from fleet.core import attempts, changes, wording
from fleet.model import events
from fleet.model.attempts import Attempt, Stall
from fleet.model.commands import Decision
from fleet.model.failures import HANG, Failure
from fleet.model.jobs import Job
from fleet.model.state import State

_STACKS_WAIT_S = 5.0


def record(state: State, out: Decision, job: Job, attempt: Attempt, event: events.RankEvent) -> None:
    stall = attempt.stall
    if isinstance(event, events.RankStalled):
        replacements = attempt.recovery.replacements if attempt.recovery else []
        if replacements and out.now - event.silent_s < replacements[-1].started_at:
            return  # It was waiting for a rank that has been replaced since, and its worker is timing it afresh.
        if attempt.failures and _may_replace(attempt):
            return  # It is waiting for a rank that has failed, and has yet to exit.
        if stall is None or (event.fatal and not stall.fatal):
            ranks = stall.ranks if stall else set()
            stall = attempt.stall = Stall(event.silent_s, ranks, out.now + _STACKS_WAIT_S, event.fatal)
            attempts.set_order(state, out, attempt, replace(attempt.order, dump=attempt.order.dump + 1))
        stall.ranks.add(event.rank)
    elif stall and isinstance(event, events.RankInspected) and stall.verdict is None:
        stall.stacks[event.rank] = event.stack
    elif stall and isinstance(event, events.RankRevived) and not stall.fatal:
        stall.ranks.discard(event.rank)


def diagnose(out: Decision, job: Job, attempt: Attempt) -> None:
    stall = attempt.stall
    if stall is None:
        return
    running = [number for number, rank in enumerate(attempt.ranks) if not rank.status.has_ended]
    stall.ranks.intersection_update(running)
    if not stall.ranks:
        if stall.verdict and not stall.fatal and attempt.order.stop is None:
            changes.log(out, job, "the stall is over")
        attempt.stall = None
    elif stall.verdict is None and (stall.stacks.keys() >= set(running) or out.now >= stall.name_at):
        _name_culprits(out, job, attempt, stall)


def _may_replace(attempt: Attempt) -> bool:
    recovery = attempt.recovery
    return recovery is not None and not (recovery.obstacle or recovery.is_given_up or attempt.order.stop)


def _name_culprits(out: Decision, job: Job, attempt: Attempt, stall: Stall) -> None:
    quiet = {rank: stack for rank, stack in stall.stacks.items() if stack.silent_s >= stall.silent_s / 2}
    culprits = sorted(rank for rank, stack in quiet.items() if not stack.waiting) or sorted(stall.ranks)
    node = attempt.ranks[culprits[0]].node
    silence = f"no progress for {stall.silent_s:.0f} s"
    stall.verdict = f"stalled: rank {wording.listed(culprits)} (on {node}) has made {silence}"
    ending = f"ending rank {culprits[0]}" if _may_replace(attempt) else "ending the attempt"
    fate = ending if stall.fatal else "it keeps running; set hang_timeout_s to restart on a stall"
    changes.warn(out, job, f"{stall.verdict}; {fate}")
    alike: dict[str, list[int]] = {}
    for rank in sorted(stall.stacks, key=lambda rank: (rank not in culprits, rank)):
        alike.setdefault(stall.stacks[rank].text, []).append(rank)
    for text, ranks in alike.items():
        changes.log(out, job, f"stack of rank {', '.join(map(str, ranks))}:\n{text}")
    stall.stacks = {rank: stall.stacks[rank] for rank in culprits[:8] if rank in stall.stacks}
    if stall.fatal and attempt.order.stop is None:
        stack = stall.stacks.get(culprits[0])
        message = f"{silence}, which is past hang_timeout_s"
        failure = Failure("process", HANG, message, stack.text if stack else "", culprits[0], node)
        attempts.record_failure(attempt, failure)
