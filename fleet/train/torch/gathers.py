"""Keeping `all_gather` working in an evaluation whose data does not divide evenly among the ranks.

A loop that gathers tensors of one size was written for a DistributedSampler, which pads the shares. So at a gather, a
rank with too few rows pads its tensor, and every rank marks that padding in the outputs so that it does not count. A
rank with no sample for the last batch is given a filler, whose rows are marked in the same way.
"""

import collections
import contextlib
import dis
import inspect
import itertools
import json
import math
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from fleet.system import torch_internals
from fleet.system.activity import ForLoop, asking_loop, call_site, calling_frames, variables
from fleet.system.step_timer import STEP_TIMER
from fleet.train.torch import gather_outputs, group_store, padded_tensors
from fleet.train.torch.loop_monitor import LoopMonitor

_GATHERS = {"all_gather", "all_gather_into_tensor", "all_gather_single"}

_unpadded_at: int | None = None
"""The optimizer steps when a pass went unpadded. With the next step, that evaluation is over."""
_passes: list["Expectation"] = []
"""Those whose batches the script may still gather. Behind a prefetcher, it does so after the pass has ended."""
_hook: contextlib.ExitStack | None = None
_lock = threading.RLock()
"""A prefetching thread starts and ends passes while the loop gathers."""


class Expectation:
    """What one pass's loop gathers. Called, it says whether that is a tensor with a row for each sample of a batch.

    A prefetcher takes the filler before the loop gets to it. There the gathers of each line of the script are counted,
    since a line's n-th gather is that of the n-th batch.
    """

    def __init__(self, loop: LoopMonitor, batch_size: int) -> None:
        self.loop, self._batch_size = loop, batch_size
        # A short pass has to choose its batches before the loop has had one, so there the loop's code is the only sign.
        self.is_named = any(_names_a_gather(frame, asking_loop()) for frame in calling_frames()[:2])
        self.is_threaded = threading.current_thread() is not threading.main_thread()
        self.is_open = True
        self._counts: collections.Counter[object] = collections.Counter()
        self._lines_with_batches: set[object] = set()
        self._lines_of_first_batch: set[object] = set()
        """Those that gathered before a second batch was fetched."""
        self._agreed = False
        self._filler: int | None = None
        """How many batches came before the filler."""
        self._gathers_per_batch: dict[object, int] = {}
        self._has_gathered_filler = False
        self._last_safe_gather: tuple[int, int] | None = None
        """A number of rows, and how often a line may gather that many."""

    def __call__(self) -> bool:
        return self._agreed or bool(self._lines_with_batches) if self.loop.batches else self._agreed or self.is_named

    def agree(self, name: str) -> bool:
        """The same answer on all ranks, although each rank's prefetching thread asks at another point of its loop."""
        if not (self.is_threaded and dist.is_initialized()):
            return self()
        self._agreed = group_store.first_answer(f"gathers/{name}", self())
        return self._agreed

    def note_filler(self) -> None:
        self._filler = self.loop.batches
        if self._filler and not self.is_threaded:
            self._gathers_per_batch = {line: math.ceil(count / self._filler) for line, count in self._counts.items()}

    def note_missing_batch(self, *, only_round: bool = False) -> None:
        """A rank has one batch less than rank 0, and a prefetcher may still hold batches that the loop will gather."""
        self._last_safe_gather = (1, 0) if only_round else (self._batch_size, self.loop.batches - 1)

    def has_gathered(self) -> bool:
        return bool(self._counts)

    def awaits_filler(self) -> bool:
        may_gather = self.is_threaded or self.has_gathered()
        return self._filler is not None and may_gather and self._lags_behind() and not self._has_gathered_filler

    def note_gather(self, tensor: torch.Tensor) -> bool:
        """Says whether the tensor comes from the filler."""
        if self.is_open and self._filler is None and self.loop.has_stepped() and not self.loop.is_short:
            return False
        line = call_site(), tensor.dtype, tensor.ndim
        if self.loop.batches == 1:
            self._lines_of_first_batch.add(line)
        self._counts[line] += 1
        if len(tensor) == self._batch_size:
            self._lines_with_batches.add(line)
        if (safe := self._last_safe_gather) and len(tensor) == safe[0] and self._counts[line] > safe[1]:
            raise _cannot_follow()
        if self._filler is None or len(tensor) != 1:
            return False
        is_filler = self._is_at_filler(line, self._filler) if self._lags_behind() else self.is_open
        self._has_gathered_filler |= is_filler
        return is_filler

    def _lags_behind(self) -> bool:
        in_step = any(self._counts[line] >= min(self.loop.batches, 2) for line in self._lines_of_first_batch)
        return self.is_threaded or not in_step

    def _is_at_filler(self, line: object, batches_before: int) -> bool:
        if self._batch_size > 1 and line in self._lines_with_batches:
            return True
        batch = math.ceil(self._counts[line] / self._gathers_per_batch.get(line, 1))
        if batch > batches_before + 1:
            raise _cannot_follow()
        return batch > batches_before


def _cannot_follow() -> RuntimeError:
    return RuntimeError(
        "this evaluation gathers each batch, some ranks have no sample for the last one, and a prefetcher hides which "
        "batch the loop is at; pass uneven='pad' to prepare_data_loader, and trim the repeated samples"
    )


def even_out(*, was_recut: bool) -> None:
    """Until the next optimizer step, pad a gathered tensor that has fewer rows than rank 0's."""
    global _unpadded_at
    _unpadded_at = STEP_TIMER.steps
    padded_tensors.recut_ranks = dist.get_world_size() if was_recut and dist.is_initialized() else 0


def forget_ended_passes() -> None:
    with _lock:
        _passes[:] = [each for each in _passes if each.is_open or each.awaits_filler()]


@contextlib.contextmanager
def watched(expectation: Expectation) -> Iterator[None]:
    """Surrounds a pass that may be uneven. torch's gathers are wrapped during it, and while `even_out` holds."""
    global _hook
    with _lock:
        _passes.append(expectation)
        if _hook is None and dist.is_initialized():
            _hook = contextlib.ExitStack()
            _hook.enter_context(torch_internals.around_gathers(_gather))
    try:
        yield
    finally:
        expectation.is_open = False
        _undo_what_is_over()


def _undo_what_is_over() -> None:
    global _hook, _unpadded_at
    with _lock:
        if _unpadded_at not in (None, STEP_TIMER.steps):
            _unpadded_at = None
            gather_outputs.unmark_all()
        if _unpadded_at is None:
            _passes[:] = [each for each in _passes if each.is_open]
            if _hook and not _passes:
                _hook.close()
                _hook = None


def _gather(group: Any, outputs: list[torch.Tensor], tensor: torch.Tensor, start: Callable[[torch.Tensor], Any]) -> Any:
    _undo_what_is_over()
    gather_outputs.unmark(outputs)
    if not tensor.ndim or group.size() != dist.get_world_size() or _is_torchs_own():
        return start(tensor)
    from_filler = [each.note_gather(tensor) for each in list(_passes)]
    if len({output.shape for output in outputs}) > 1 or group.name() == "mpi":
        return start(tensor)
    store = group_store.get(f"gather/{group.group_name}/{torch_internals.collectives_in(group)}")
    is_uneven = _unpadded_at is not None
    # Another rank's prefetching thread may reach the end of the pass before this rank's does.
    if dist.get_rank() == 0 and (
        is_uneven or any(each.is_threaded and not each.loop.has_stepped() for each in _passes)
    ):
        store.set("shape", json.dumps(tensor.shape))
    if not is_uneven:
        return start(tensor)
    own = _padded(tensor, json.loads(store.get("shape")), outputs) if dist.get_rank() else tensor
    real_rows = 0 if any(from_filler) else len(tensor)
    if real_rows < len(own):
        store.add(f"padding/{group.rank()}", len(own) - real_rows)
        store.add("padded", 1)
    work = start(own)
    if outputs:
        # Once the gather is over, every rank that padded has said so. No rank waits for a word that may never come.
        if work is not None:
            work.wait()
        if own.is_cuda:
            torch.cuda.synchronize(own.device)
        if store.add("padded", 0):
            rows = [len(own) - store.add(f"padding/{rank}", 0) for rank in range(group.size())]
            gather_outputs.mark(outputs, own.shape, rows)
    return work


def _padded(tensor: torch.Tensor, wanted: list[int], outputs: list[torch.Tensor]) -> torch.Tensor:
    """The tensor at the size of rank 0's, which always has the longest share. The outputs are enlarged to match."""
    if wanted == [*tensor.shape]:
        return tensor
    problem = f"rank {dist.get_rank()} gathers a tensor of shape {[*tensor.shape]}, and rank 0 one of {wanted}, after "
    problem += "an evaluation that was not padded"
    remedy = "pass uneven='pad' to prepare_data_loader, and trim the repeated samples"
    if wanted[0] < len(tensor) or wanted[1:] != [*tensor.shape[1:]]:
        raise RuntimeError(f"{problem}; {remedy}")
    padding = tensor[:1].expand(wanted) if len(tensor) else tensor.new_zeros(wanted)
    padded = torch.cat([tensor, padding[len(tensor) :]])
    if not gather_outputs.enlarge(outputs, tensor, dist.get_world_size(), wanted):
        raise RuntimeError(f"{problem}, into part of another tensor, which has no room for more rows; {remedy}")
    return padded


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
