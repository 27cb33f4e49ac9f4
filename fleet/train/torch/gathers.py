"""Keeping `all_gather` working in an evaluation whose data does not divide evenly among the ranks.

A loop that gathers tensors of one size was written for a DistributedSampler, which pads the shares. So such a loop gets
padding in the same positions, marked so that it does not count, and no other loop gets any.
"""

import collections
import contextlib
import dis
import inspect
import itertools
import json
import traceback
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from fleet.system import torch_internals
from fleet.system.activity import ForLoop, asking_loop, calling_frames, variables
from fleet.system.step_timer import STEP_TIMER
from fleet.train.torch import group_store, padded_tensors
from fleet.train.torch.loop_monitor import LoopMonitor

_GATHERS = {"all_gather", "all_gather_into_tensor", "all_gather_single"}

_gathers_by_rows: collections.Counter[int] = collections.Counter()


@dataclass
class _UnpaddedPass:
    steps: int
    """The optimizer steps so far. With the next one, the evaluation is over."""
    only_rows: int | None
    """If only a tensor with a row for each of this rank's samples may be padded, their number."""
    has_filler: bool = False
    """The loop is at a batch that this rank was given only so that it has something to gather."""


_unpadded: _UnpaddedPass | None = None
_outputs: list[weakref.ref[torch.Tensor]] = []
"""Those that are marked as padded. The script may gather into them again."""
_open_passes = 0
_hook: contextlib.ExitStack | None = None


class Expectation:
    """Called, it says whether the loop gathers a tensor with a row for each sample of a batch."""

    def __init__(self, loop: LoopMonitor, batch_size: int) -> None:
        self._loop, self._batch_size, self._before = loop, batch_size, _gathers_by_rows[batch_size]
        # A short pass has to choose its batches before the loop has had one, so there the loop's code is the only sign.
        self._is_named = any(_names_a_gather(frame, asking_loop()) for frame in calling_frames()[:2])

    def __call__(self) -> bool:
        return _gathers_by_rows[self._batch_size] > self._before if self._loop.batches else self._is_named


def even_out(only_rows: int | None) -> None:
    """Until the next optimizer step, pad a gathered tensor that has one row less than rank 0's."""
    global _unpadded
    _unpadded = _UnpaddedPass(STEP_TIMER.steps, only_rows)


def note_filler(has_filler: bool) -> None:
    if _unpadded:
        _unpadded.has_filler = has_filler


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Surrounds a pass that may be uneven. torch's gathers are wrapped during it, and while `even_out` holds."""
    global _hook, _open_passes
    if _hook is None and dist.is_initialized():
        _hook = contextlib.ExitStack()
        _hook.enter_context(torch_internals.around_gathers(_gather))
    _open_passes += 1
    try:
        yield
    finally:
        _open_passes -= 1
        _undo_what_is_over()


def _undo_what_is_over() -> None:
    global _hook, _unpadded
    if _unpadded and _unpadded.steps != STEP_TIMER.steps:
        _unpadded = None
        while _outputs:
            padded_tensors.unmark(_outputs.pop()())
    if _hook and not (_open_passes or _unpadded):
        _hook.close()
        _hook = None


def _gather(group: Any, outputs: list[torch.Tensor], tensor: torch.Tensor, start: Callable[[torch.Tensor], Any]) -> Any:
    _undo_what_is_over()
    for output in outputs:
        padded_tensors.unmark(output)
    if not tensor.ndim or group.size() != dist.get_world_size() or _is_torchs_own():
        return start(tensor)
    _gathers_by_rows[len(tensor)] += 1
    has_one_size = len({output.shape for output in outputs}) <= 1
    if _unpadded is None or not has_one_size or group.name() == "mpi":
        return start(tensor)
    store = group_store.get(f"gather/{group.group_name}/{torch_internals.collectives_in(group)}")
    own = _padded(store, group, outputs, tensor, _unpadded.only_rows)
    if own is not tensor or (_unpadded.has_filler and len(tensor) == 1):
        store.add(f"padded/{group.rank()}", 1)
        store.add("padded", 1)
    work = start(own)
    if outputs:
        # Once the gather is over, every rank that padded has said so. No rank waits for a word that may never come.
        if work is not None:
            work.wait()
        if own.is_cuda:
            torch.cuda.synchronize(own.device)
        if store.add("padded", 0):
            _mark_padding(outputs, own.shape, [store.check([f"padded/{rank}"]) for rank in range(group.size())])
    return work


def _mark_padding(outputs: list[torch.Tensor], shape: torch.Size, padded: list[bool]) -> None:
    is_real = torch.ones(len(padded), *shape, dtype=torch.bool, device="cpu")
    is_real[padded, -1] = False
    masks = is_real if len(outputs) > 1 else [is_real.view(outputs[0].shape)]
    for output, mask in zip(outputs, masks, strict=True):
        _outputs.append(weakref.ref(padded_tensors.mark(output, mask, joined=len(outputs) == 1)))


def _padded(
    store: Any, group: Any, outputs: list[torch.Tensor], tensor: torch.Tensor, only_rows: int | None
) -> torch.Tensor:
    """The tensor at the size of rank 0's, which always has the longest share. The outputs are enlarged to match."""
    if dist.get_rank() == 0:
        store.set("shape", json.dumps(tensor.shape))
        return tensor
    wanted = json.loads(store.get("shape"))
    if wanted == [*tensor.shape]:
        return tensor
    if wanted != [len(tensor) + 1, *tensor.shape[1:]] or only_rows not in (None, len(tensor)):
        raise RuntimeError(
            f"rank {dist.get_rank()} gathers a tensor of shape {[*tensor.shape]}, and rank 0 one of {wanted}, after an "
            "evaluation that was not padded; pass uneven='pad' to prepare_data_loader, and trim the repeated samples"
        )
    for output in outputs:
        if len(outputs) > 1:
            output.resize_(wanted)
        elif output.ndim > tensor.ndim:
            output.resize_(group.size(), *wanted)
        else:
            output.resize_(group.size() * wanted[0], *wanted[1:])
    return torch.cat([tensor, tensor[:1] if len(tensor) else tensor.new_zeros(wanted)])


def _is_torchs_own() -> bool:
    """FSDP and `all_gather_object` gather tensors too."""
    frames = (frame for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), 8))
    return any(
        frame.f_code.co_name.endswith("gather_object") or ".fsdp." in frame.f_globals.get("__name__", "")
        for frame in frames
    )


def _names_a_gather(frame: types.FrameType, loop: ForLoop | None) -> bool:
    """Whether the loop's body, or a function that it calls by name, mentions a gather of tensors.

    Without a `for` statement, all of the frame's code counts as the body.
    """
    if loop and loop.code is not frame.f_code:
        return False
    body = [each.argval for each in dis.get_instructions(frame.f_code) if not loop or each.offset in loop.body]
    # Newer Pythons load two variables with one instruction.
    names = {name for each in body for name in (each if type(each) is tuple else [each]) if type(name) is str}
    own = dict(variables([frame]))
    named = [own.get(name, frame.f_globals.get(name)) for name in names]
    codes = [each.__code__ for each in named if type(each) is types.FunctionType]
    codes += [each for each in body if type(each) is types.CodeType]
    names.update(*(code.co_names for code in codes if not code.co_name.endswith("_object")))
    return not _GATHERS.isdisjoint(names)
