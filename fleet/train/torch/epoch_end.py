"""The end of an epoch, where some ranks have a batch and others have none.

Training needs every rank in every step, so there a rank repeats data. Evaluation must see each sample once, so there a
rank sits the batch out, and takes part only in the collectives that the model itself makes.
"""

import contextlib
import gc
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist

from fleet.system.activity import Counters, call_site, generator_drains
from fleet.train import session
from fleet.train.torch import gathers, group_store, parallel_models
from fleet.train.torch.lockstep import Tallies, Tally
from fleet.train.torch.loop_monitor import LoopMonitor
from fleet.train.torch.read_detection import watch_reads
from fleet.train.torch.sampling import EpochSampler, Position

END = object()
"""Stands for the batch after a rank's last."""

_JOIN_TIMEOUT_S = 30.0
"""How long to wait for ranks that have just been in a collective with this one to ask for their next batch."""


class EpochEnd(contextlib.ExitStack):
    """Decides how one epoch ends. This base class hands the loop whatever the loader gives."""

    def resolve(self, batch: Any) -> Any:
        return batch

    def close_in(self, process: int) -> None:
        """A forked worker may collect its copy of a pass, and must not write to the rank's connections."""
        if os.getpid() == process:
            self.close()


class ShardedEpochEnd(EpochEnd):
    """For a dataset that Fleet has divided. Where a rank has no samples for the last batch, it is offered a filler."""

    def __init__(self, order: EpochSampler, position: Position, loop: LoopMonitor) -> None:
        super().__init__()
        self._order, self._position, self._loop = order, position, loop
        self._bypassing = self._needs_no_other_rank = False
        self.callback(loop.stop_recording)
        self._gathers = cast(gathers.Expectation, order.gathers)  # A pass that may be uneven has one.
        self._first_site = ""
        self._is_single_round = False
        gathers.forget_ended_passes()
        self._may_be_uneven = not position.padded and order.may_be_uneven()
        if self._may_be_uneven:
            self.enter_context(gathers.watched(self._gathers))
            if order.may_need_filler():
                loop.is_short = order.is_short()
                loop.record()

    def resolve(self, batch: Any) -> Any:
        order, position, loop = self._order, self._position, self._loop
        if batch is END:
            if self._bypassing and loop.has_stepped():
                raise RuntimeError(
                    "this loop trains in evaluation mode on fewer samples than there are ranks, so the loader took it "
                    "for an evaluation; pass uneven='pad' to prepare_data_loader"
                )
            if loop.batches == 1:
                self._needs_no_other_rank = not (loop.may_be_training() or loop.collects_batches())
            self._check_single_round()
            return END
        if not loop.batches:
            self._first_site = call_site()
        if self._may_be_uneven and position.padded is False:
            gathers.even_out(was_recut=order.was_recut(position))
        uneven_batch = order.uneven_batch
        if uneven_batch is not None and uneven_batch.position is position and uneven_batch.offset == position.taken:
            if loop.batches:
                batch = self._judge_filler(batch) if uneven_batch.filler else batch
            elif self._sits_out_whole_pass(has_batch=not uneven_batch.filler):
                batch = END
            order.sat_out(batch is END)
        if batch is not END:
            loop.begin_batch(batch)
        return batch

    def _judge_filler(self, filler: Any) -> Any:
        """The filler if the loop needs this rank to have a batch, and otherwise END."""
        loop = self._loop
        if loop.needs_filler or loop.trains_parallel_model():
            return filler
        if self._gathers_each_batch():
            self._note_gathered_filler()
            return filler
        if self._gathers.is_threaded and not parallel_models.any_in_training_mode():
            # This thread has its own gradient mode, and cannot repeat a collective in step with the loop.
            if loop.communicates_often():
                raise _cannot_evaluate()
            self._gathers.note_missing_batch()
            return END
        if loop.may_be_training():
            return filler
        if loop.collects_batches():
            return _for_training_only(filler)
        if self._gathers() or self._is_fetching_ahead():
            self._gathers.note_missing_batch()
        _sit_out(loop)
        return END

    def _gathers_each_batch(self) -> bool:
        if self._gathers():  # A thread's requests do not show where one batch's collectives end.
            return self._gathers.is_threaded or not self._loop.is_repeatable()
        return self._gathers.is_named and self._is_fetching_ahead() and not parallel_models.set_up_to_train()

    def _is_fetching_ahead(self) -> bool:
        return self._gathers.is_threaded or generator_drains() or call_site() != self._first_site

    def _check_single_round(self) -> None:
        """Behind a prefetcher, a pass of one batch is over before its loop can show that it needs the idle ranks."""
        if self._is_single_round and self._is_fetching_ahead() and not parallel_models.set_up_to_train():
            self._gathers.note_missing_batch(only_round=True)

    def _note_gathered_filler(self) -> None:
        self._gathers.note_filler()
        warnings.warn(
            "this evaluation gathers each batch, so a rank that has run out repeats a sample; it is left out of what "
            "is gathered, but not of any sum that the rank keeps by itself",
            stacklevel=1,
        )

    def _sits_out_whole_pass(self, *, has_batch: bool) -> bool:
        """There are fewer samples than ranks, so the idle ranks learn from rank 0 what the loop does."""
        if not dist.is_initialized():
            return parallel_models.set_up_to_evaluate() and not has_batch
        gc.collect()  # Ranks must decide alike, so a model that one has freed must not linger on another.
        self._bypassing = parallel_models.set_up_to_evaluate()
        if self._bypassing:
            self.enter_context(parallel_models.ddp_bypassed())
        self._is_single_round = has_batch
        self._check_single_round()
        need = self.enter_context(_asking_rank_zero(self._need_of_idle_ranks, has_batch=has_batch))
        if need == "none":
            return not has_batch
        if self._bypassing:
            if need != "gather" and not self._gathers.is_named:
                raise _cannot_evaluate()
            self._note_gathered_filler()
        return False

    def _need_of_idle_ranks(self, communicated: bool) -> str:
        if communicated:
            return "gather" if self._gathers.has_gathered() else "collective"
        return "none" if self._bypassing or self._needs_no_other_rank else "collective"


@contextlib.contextmanager
def evaluating_with_idle_ranks(*, has_batch: bool) -> Iterator[bool]:
    """Surrounds a pass in which only some ranks have a batch. Gives False on an idle rank that the others wait for."""
    asking = _asking_rank_zero(lambda communicated: "collective" if communicated else "none", has_batch=has_batch)
    with parallel_models.ddp_bypassed(), asking as need:
        yield need == "none"


@contextlib.contextmanager
def _asking_rank_zero(need: Callable[[bool], str], *, has_batch: bool) -> Iterator[str]:
    """Tells a rank that has no batch what it is needed for. Rank 0 calls `need` at its first collective, or its end."""
    store, key = group_store.get(), group_store.common_key("apart")
    if dist.get_rank() > 0:
        yield "none" if has_batch else store.get(key).decode()
        return
    current, finished = session.current(), threading.Event()

    def count() -> int:
        return Counters.now(collectives=current.collectives if current else 0).collectives

    def watch(before: int) -> None:
        while not finished.wait(0.02) and count() == before:
            pass
        store.set(key, need(count() != before))

    # In a thread, since a collective would block this one for ever.
    thread = threading.Thread(target=watch, args=[count()], name="fleet-loader", daemon=True)
    thread.start()
    try:
        yield "none"
    finally:
        finished.set()
        thread.join()


def _for_training_only(filler: Any) -> Any:
    """A repeated batch for a loop that collects its batches. Evaluating it, unless training came first, is an error."""
    trained = False

    def check() -> None:
        nonlocal trained
        models = parallel_models.outermost()
        trained |= any(model.training for model in models)
        if not trained and (models or not torch.is_grad_enabled()):
            raise RuntimeError(
                "these batches were collected with gradients on, so the loader padded them for training, and this "
                "evaluation would count a sample twice; pass uneven='keep' to prepare_data_loader"
            )

    return watch_reads(filler, check)


class RankLocalEpochEnd(EpochEnd):
    """For ranks that bring their own data, and so do not know how many batches the others have.

    Once the loop has communicated, each rank counts its batches in the process group's store. Only a rank that has run
    out ever waits, so a loader that one rank uses alone holds nobody up.
    """

    def __init__(
        self,
        order: EpochSampler,
        position: Position,
        loop: LoopMonitor,
        repeats: Callable[[Any], Iterator[Any]],
        tallies: Tallies,
    ) -> None:
        super().__init__()
        self._position, self._loop, self._make_repeats = position, loop, repeats
        self._repeats: Iterator[Any] | None = None
        self._tallies, tallies.open = tallies, None
        self._tally: Tally | None = None
        self._asked = 0
        self._last: Any = END
        if not position.padded:
            loop.record()
        self.callback(loop.stop_recording)
        self.callback(self._end)
        # Fleet may have divided the data of a class with its own `__iter__`, which may also fetch in a thread.
        self._order = order
        self._may_be_uneven = order.shares > 1 and not position.padded and order.may_be_uneven()
        gathers.forget_ended_passes()
        if self._may_be_uneven:
            expectation = gathers.Expectation(loop, order.batch_size)
            expectation.is_threaded = True
            self.enter_context(gathers.watched(expectation))

    def resolve(self, batch: Any) -> Any:
        position = self._position
        if self._may_be_uneven and position.padded is False:
            gathers.even_out(was_recut=self._order.was_recut(position))
        has_begun = position.in_lockstep or self._tallies.inherited
        if self._tally is None and (has_begun or (self._asked and self._loop.communicated)):
            self._tally, position.in_lockstep = self._tallies.join(self._asked), True
        self._asked += 1
        if batch is END:
            batch = self._after_last()
        elif self._tally:
            self._tally.count_own_batch()
        self._last = batch
        self._loop.begin_batch()
        return batch

    def _after_last(self) -> Any:
        if (tally := self._tally) is None:
            if self._asked == 1 and not self._position.taken:
                _without_a_batch()
            return END
        self._end()
        while self._is_needed() and _another_has_more(tally):
            tally.counted += 1
            if self._position.padded or self._loop.may_be_training():
                self._position.repeats += 1
                if self._repeats is None:
                    tally.note_padding()
                    self._repeats = self._make_repeats(self._last)
                return next(self._repeats)
            _sit_out(self._loop)
        if tally.was_padded():
            _check_learning_rates(tally.store)
        return END

    def _is_needed(self) -> bool:
        trains = self._position.padded or self._loop.may_be_training()
        return not parallel_models.uses_join() if trains else self._loop.needs_every_rank()

    def _end(self) -> None:
        if self._tally:
            self._tally.end()


def _another_has_more(tally: Tally) -> bool:
    ranks, since, pause, store = dist.get_world_size(), time.monotonic(), 0.001, tally.store
    while True:
        ended, joined, most = tally.counts()
        if joined == ranks and (most > tally.counted or ended == ranks):
            return most > tally.counted
        if tally.store is not store:  # Ranks have been replaced meanwhile.
            since, store = time.monotonic(), tally.store
        if joined < ranks and time.monotonic() - since > _JOIN_TIMEOUT_S:
            warnings.warn(
                f"only {joined} of {ranks} ranks iterate this loader, which waited for the others; "
                "pass uneven='keep' to prepare_data_loader",
                stacklevel=2,
            )
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.05)


def _sit_out(loop: LoopMonitor) -> None:
    if not loop.is_repeatable():
        raise _cannot_evaluate()
    loop.repeat()


def _without_a_batch() -> None:
    if parallel_models.set_up_to_evaluate():
        parallel_models.share_buffers_without_a_batch()
    elif parallel_models.set_up_to_train() and not parallel_models.uses_join():
        raise ValueError(
            f"the loader has no batch for rank {dist.get_rank()}, so the other ranks would wait for it for ever; "
            "give every rank some data, or pass uneven='keep' to prepare_data_loader if this loop does not train"
        )


def _cannot_evaluate() -> RuntimeError:
    return RuntimeError(
        f"rank {dist.get_rank()} has run out of samples, and the evaluation loop needs every rank for a collective in "
        "each batch; reduce after the loop, or pass uneven='pad' to prepare_data_loader to count some samples twice"
    )


def _check_learning_rates(store: Any) -> None:
    """`len(loader)` differs between these ranks. A schedule that was built on it would pull their models apart."""
    gc.collect()
    schedulers = [each for each in gc.get_objects() if issubclass(type(each), torch.optim.lr_scheduler.LRScheduler)]
    rates = str(sorted({float(group["lr"]) for each in schedulers for group in each.optimizer.param_groups}))
    if schedulers and (others := store.compare_set("rates", "", rates).decode()) != rates:
        raise RuntimeError(
            f"the ranks' learning rates have drifted apart ({rates} and {others}), as they do when a schedule is built "
            "on a len(loader) that differs between ranks; pass uneven='stop' to prepare_data_loader"
        )
