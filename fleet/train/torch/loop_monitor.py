"""Observing what a loop does with a loader's batches: whether it trains, and whether it communicates with other ranks.

A loader is not told what it is used for, yet training and evaluation need different ends to an epoch.
"""

import contextlib
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fleet.system import torch_internals
from fleet.system.activity import Counters, in_for_statement
from fleet.system.step_timer import STEP_TIMER
from fleet.system.torch_internals import collectives, tree_leaves
from fleet.train import session
from fleet.train.torch import parallel_models

_recording: "weakref.WeakSet[LoopMonitor]" = weakref.WeakSet()
_recording_lock = threading.RLock()
"""A prefetching thread starts and ends passes while the loop runs its model."""


@dataclass
class ForwardCall:
    """One forward pass of a parallel model."""

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    with_gradients: bool
    autocast: dict[str, torch.dtype]
    started_at: int
    collectives: int = 0

    def repeat(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.with_gradients))
            for device_type, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device_type, dtype))
            self.model(*self.args, **self.kwargs)


class LoopMonitor:
    """What the loop has done during one pass over a loader."""

    def __init__(self) -> None:
        self._at_start = self._at_batch = Counters.now()
        self.batches = 0
        """How many batches the loop has been handed."""
        self.is_short = False
        """The pass has so few batches that the first must show what the loop does."""
        self.needs_filler = False
        """A framework that runs the loop has said that every rank must have the next batch."""
        self.only_reads = False
        """Its previous pass, which may have been before a restart, went through all of the data without training."""
        self.calls: list[ForwardCall] = []
        """The forward passes since the loop was handed its last batch, while they are being recorded."""
        self._first_tensors: list[weakref.ref[torch.Tensor]] = []
        self._ran_model = False
        self._model_hook: Any = None

    def has_stepped(self) -> bool:
        return STEP_TIMER.steps != self._at_start.steps

    @property
    def communicated(self) -> bool:
        return collectives() != self._at_start.collectives

    def communicates_often(self) -> bool:
        """Whether there were collectives for most batches, beyond DDP's few for the first."""
        return collectives() - self._at_start.collectives > max(self.batches // 2, 3)

    @property
    def collectives_in_batch(self) -> int:
        return collectives() - self._at_batch.collectives

    @property
    def with_gradients(self) -> bool:
        return any(call.with_gradients for call in self.calls) if self.calls else torch.is_grad_enabled()

    def has_shown_evaluation(self) -> bool:
        """Whether the loop has had batches and built no graph, although it has no reason to skip any."""
        built_no_graph = Counters.now().gradient_work == self._at_start.gradient_work
        return self.batches > 0 and built_no_graph and (self._ran_model or not self.may_be_skipping())

    def may_be_skipping(self) -> bool:
        return _may_be_skipping() and not self.only_reads

    def record(self) -> None:
        for model in parallel_models.outermost():
            if not torch_internals.has_forward_pre_hook(model, _before_forward):
                model.register_forward_pre_hook(_before_forward, prepend=True, with_kwargs=True)
                model.register_forward_hook(_after_forward)
        with _recording_lock:
            _recording.add(self)

    def stop_recording(self) -> None:
        with _recording_lock:
            _recording.discard(self)
        self.calls = []
        self._watch_for_any_model(False)

    def begin_batch(self, batch: Any = None) -> None:
        self.batches += 1
        if self not in _recording:
            return
        if self.has_stepped():
            self.stop_recording()
            return
        if self.batches == 1:
            self._first_tensors = [weakref.ref(leaf) for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)]
        now = Counters.now()
        # A hook on every module makes torch.compile start over, so it is kept for loops that have shown nothing else.
        shown = self.calls or now.gradient_work != self._at_batch.gradient_work
        unclear = self.is_short or (self.batches > 1 and not shown)
        self._watch_for_any_model(unclear and torch.is_grad_enabled() and not self._ran_model)
        self.calls, self._at_batch = [], now

    def may_be_training(self) -> bool:
        if self.has_stepped():
            return True
        if not self.with_gradients:
            return False
        if self.calls:
            # A collective outside the forward passes is then most likely that of a backward pass.
            return any(call.model.training for call in self.calls) or not self.is_repeatable()
        if self._ran_model:  # It is not a parallel model: a moving average, or the module inside DDP.
            return self.collectives_in_batch > 0 and Counters.now().gradient_work != self._at_batch.gradient_work
        undecided = not self.batches or self.may_be_skipping()
        return self.collectives_in_batch > 0 or (undecided and parallel_models.any_in_training_mode())

    def trains_parallel_model(self) -> bool:
        return self.has_stepped() or any(call.with_gradients and call.model.training for call in self.calls)

    def collects_batches(self) -> bool:
        """Whether the loop runs no model and keeps its batches, as `list(loader)` does. It may train on them later."""
        if self.calls or self._ran_model or parallel_models.set_up_to_evaluate() or not dist.is_initialized():
            return False
        if not in_for_statement():
            return True
        if self.batches == 1:  # The loop's variable still holds the only batch, whether or not a list does.
            return parallel_models.any_in_training_mode()
        return any(tensor() is not None for tensor in self._first_tensors)

    def is_repeatable(self) -> bool:
        """Whether the last batch's collectives were all inside forward passes, so that `repeat` can make them again."""
        return self.collectives_in_batch == sum(call.collectives for call in self.calls)

    def needs_every_rank(self) -> bool:
        """Whether the next batch will hold a collective. Without gradients, DDP's is only in its first forward pass."""
        local = all(isinstance(call.model, DistributedDataParallel) and not call.with_gradients for call in self.calls)
        return self.collectives_in_batch > 0 and not (local and self.batches == 1 and self.is_repeatable())

    def repeat(self) -> None:
        """Take part in the other ranks' next forward passes, as FSDP needs, and throw the outputs away."""
        calls = self.calls if self.needs_every_rank() else []
        if calls:
            self.begin_batch()
        for call in calls:
            call.repeat()

    def _watch_for_any_model(self, wanted: bool) -> None:
        if wanted and not self._model_hook:
            self._model_hook = torch.nn.modules.module.register_module_forward_pre_hook(self._note_model)
        elif self._model_hook and not wanted:
            self._model_hook.remove()
            self._model_hook = None

    def _note_model(self, module: torch.nn.Module, _args: object) -> None:
        # A dataset's transform is a module too, but has no parameters.
        self._ran_model = self._ran_model or torch.compiler.is_compiling() or any(True for _ in module.parameters())


def _recording_monitors() -> list[LoopMonitor]:
    with _recording_lock:
        return list(_recording)


def _may_be_skipping() -> bool:
    """Whether the program has resumed, and may still be passing over the batches that it had trained on."""
    current = session.current()
    return bool(current and current.link.greeting["checkpoint"]) and not STEP_TIMER.steps


@torch_internals.never_compiled
def _before_forward(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for monitor in _recording_monitors():
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
        monitor.calls.append(ForwardCall(model, args, kwargs, torch.is_grad_enabled(), autocast, collectives()))


@torch_internals.never_compiled
def _after_forward(model: Any, *_: object) -> None:
    for monitor in _recording_monitors():
        if (calls := monitor.calls) and (call := calls[-1]).model is model:
            call.collectives = collectives() - call.started_at
