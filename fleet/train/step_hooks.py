"""The hooks in torch that count a rank's steps and time its waits. None of them touches CUDA.

This module and `tracer` patch private names of torch, so they run only on the versions that Fleet is tested with.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from fleet.system import versions
from fleet.system.shared_counters import SharedCounters
from fleet.system.step_timer import DATA, STEP_TIMER, SYNC
from fleet.train.tracer import Tracer


def install(
    counters: SharedCounters, tell: Callable[..., None], on_step: Callable[[], None] | None = None
) -> Tracer | None:
    import torch

    try:
        versions.require_module("torch")
    except versions.UnsupportedVersionError as error:  # A plain script may bring any torch, and must still run.
        print(f"fleet: this rank's steps are not counted or profiled: {error}", file=sys.stderr)
        return None
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from fleet.system.torch_internals import hide_from_compiler

    tracer, compiling = Tracer(counters, tell), torch.compiler.is_dynamo_compiling

    def after_step(optimizer: Any, *_: object) -> None:
        if compiling():
            # torch's own optimizers have ended their graph by now, so a graph break here costs nothing.
            if not type(optimizer).step.__module__.startswith("torch.optim."):
                return
            torch._dynamo.graph_break()
        counters.count_optimizer_step()
        if on_step:
            on_step()
        if STEP_TIMER.step(id(optimizer)) and tracer.wanted:
            tracer.after_step()

    hide_from_compiler(after_step, callees=True)
    register_optimizer_step_post_hook(after_step)
    for owner, name, kind in _waits(torch):
        setattr(owner, name, timed := _timed(getattr(owner, name), kind, compiling))
        for ours in (timed, STEP_TIMER.begin_wait, STEP_TIMER.end_wait):
            hide_from_compiler(ours, callees=False)
    return tracer


def _waits(torch: Any) -> list[tuple[object, str, int]]:
    loading = torch.utils.data.dataloader
    return [
        (loading.DataLoader, "_get_iterator", DATA),
        (loading._BaseDataLoaderIter, "__next__", DATA),
        # DDP waits for its gradients inside the engine, so the whole of backward counts as waiting for other ranks.
        (torch.autograd, "_engine_run_backward", SYNC),
        (torch.distributed, "_broadcast_coalesced", SYNC),
        (torch.distributed.Work, "wait", SYNC),
    ]


def _timed(function: Callable[..., Any], kind: int, compiling: Callable[[], bool]) -> Callable[..., Any]:
    begin_wait, end_wait = STEP_TIMER.begin_wait, STEP_TIMER.end_wait

    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        if compiling():
            return function(*args, **kwargs)
        began = begin_wait()
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            # A bare raise does not put this frame back.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            end_wait(began, kind)

    return timed
