"""Looks after a rank's GPUs, and tells the coordinator when they, or the rank's lateness, caused a failure."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable

from fleet.model import events
from fleet.model.failures import LATE, Failure
from workers.attempt import failures
from workers.attempt.context import AttemptContext
from workers.attempt.rank_process import RankProcess
from workers.errors import NodeError
from workers.node.nvml import GpuLostError

_ANSWER_S = 15.0
_CUDA_HARDWARE_ERROR = re.compile(r"uncorrectable (ECC|NVLink) error")


@contextlib.asynccontextmanager
async def watching(ctx: AttemptContext, proc: RankProcess, has_failed: Callable[[], bool]) -> AsyncIterator[None]:
    """Run a rank in this block. Its exit must be reported afterwards, when the coordinator knows of any bad card."""
    gpus = ctx.node.gpus
    cards = [ctx.node.info.gpus[position] for position in ctx.plan.attempt.ranks[proc.rank].gpus]
    if taken := [card for card in cards if card in gpus.withheld]:  # The coordinator has yet to hear of it.
        raise NodeError(f"GPU {taken[0]} is {gpus.withheld[taken[0]]}")
    try:
        if cards and (problem := await _ask(ctx, lambda: gpus.acquire(cards))):
            raise NodeError(problem)
        yield
    finally:
        problem = await _ask(ctx, lambda: gpus.release(cards)) if cards else ""
        if cards and has_failed():
            problem = problem or await _ask(ctx, lambda: gpus.check(cards)) or _card_fault(ctx, proc, cards)
        ctx.node.announce_health()
        if has_failed() and (problem := problem or ctx.node.unkillable_problem(proc.child)):
            failure = failures.unfit(ctx.node.name, problem)
            failure.node = ctx.node.name
            proc.send(events.RankFailed(*ctx.ids, proc.rank, failure))
        elif has_failed() and await _was_late(ctx, proc):
            message = "it was in no collective when other ranks gave up waiting in one"
            failure = Failure("process", LATE, message, rank=proc.rank, node=ctx.node.name)
            proc.send(events.RankFailed(*ctx.ids, proc.rank, failure))


async def _was_late(ctx: AttemptContext, proc: RankProcess) -> bool:
    timed_out = proc.failure and "collective operation timeout" in proc.failure.message
    return bool(proc.recorder and not timed_out and await ctx.node.in_thread(proc.recorder.read_new) is False)


def _card_fault(ctx: AttemptContext, proc: RankProcess, cards: list[str]) -> str:
    """An error's text moves the job. Only NVML can quarantine a card, since a program can print anything."""
    faults = ctx.node.gpus.faults
    if bad := [card for card in cards if card in faults]:
        return f"GPU {bad[0]} has a fault: {faults[bad[0]]}"
    said = proc.failure and _CUDA_HARDWARE_ERROR.search(f"{proc.failure.message}\n{proc.failure.traceback}")
    return f"rank {proc.rank} got an {said[0]} from CUDA" if said else ""


async def _ask(ctx: AttemptContext, action: Callable[[], None]) -> str:
    """Return the node's problem, if NVML has one. The node then takes no work until its health check passes."""
    try:
        await asyncio.wait_for(ctx.node.in_thread(action), _ANSWER_S)
    except (GpuLostError, TimeoutError) as error:
        ctx.node.failed_check = str(error) or f"NVML has not answered in {_ANSWER_S:g} s"
        ctx.node.announce_health()
        return ctx.node.failed_check
    return ""
