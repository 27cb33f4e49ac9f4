"""Making a data loader distributed and resumable."""

import contextlib
import functools
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from fleet.system import devices, torch_internals
from fleet.train import functions, session, upgrades
from fleet.train.torch.accelerator import get_device
from fleet.train.torch.auto_resume import AutoResume
from fleet.train.torch.epochs import EpochRunner
from fleet.train.torch.iterable_sharding import IterableSharder
from fleet.train.torch.prepare import is_distributed
from fleet.train.torch.samplers import has_batch_sampler, is_sharded, length_of, unwrap_distributed_sampler
from fleet.train.torch.sampling import EpochSampler, RankSampler
from fleet.train.torch.shard_detection import Preview, ShardDetector

Uneven = Literal["auto", "pad", "stop", "keep"]


class PreparedLoader(torch_internals.ExtensibleLoader):
    """A DataLoader that can save its position. This class is mixed into the class of the loader that was prepared."""

    _fleet_kind: type
    _fleet_runner: EpochRunner
    _fleet_auto_resume: AutoResume | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Libraries rebuild a loader with type(loader)(...). What they build has not been prepared.
        return cls._fleet_kind(*args, **kwargs)

    def __iter__(self) -> Any:
        return (self._fleet_auto_resume or self._fleet_runner).begin()

    def __len__(self) -> int:
        known = self._fleet_runner.length
        known = self._fleet_runner.batches_of_stream() if known is None else known
        return super().__len__() if known is None else known

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_prepared, (self._fleet_kind,), {**vars(self), "_fleet_auto_resume": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        runner = state.pop("_fleet_passes", None) or state["_fleet_runner"]  # The first is its name in 0.1.0.
        vars(self).update(state, _fleet_runner=runner.copy_for(self))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the loop was handed."""
        self._fleet_auto_resume = None  # The script resumes the loader itself.
        return self._fleet_runner.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass give the rest of that epoch."""
        self._fleet_auto_resume = None
        self._fleet_runner.load_state_dict(state_dict)

    def _fleet_open(self, make_iterator: Callable[[], Any]) -> Any:
        return self._fleet_runner.open_dataset(make_iterator)

    def _fleet_indices(self) -> Any:
        return self._fleet_runner.order if self._fleet_runner.ordered else None


def prepare_data_loader(
    data_loader: DataLoader[Any],
    add_dist_sampler: bool = True,
    move_to_device: bool = True,
    auto_transfer: bool = True,
    *,
    uneven: Uneven = "auto",
) -> PreparedLoader:
    """A loader that gives this rank its share of the data, on its device, and has a `state_dict`.

    A loader that shuffled still does, differently in each epoch; `loader.sampler.set_epoch(n)` chooses which.
    With `auto_transfer`, batches are copied to a GPU without waiting for the copy to end.

    Where the data does not divide evenly, a loop that trains repeats a few samples, so that no rank waits for another,
    and any other loop sees each sample once. `uneven="pad"` always pads the shares, and `"keep"` never does. With
    `"stop"`, ranks that bring their own data all end the epoch when the first runs out.
    """
    if uneven not in ("auto", "pad", "stop", "keep"):
        raise ValueError(f"uneven must be 'auto', 'pad', 'stop' or 'keep', not {uneven!r}")
    if not isinstance(data_loader, DataLoader):
        raise TypeError(f"prepare_data_loader takes a torch DataLoader, not a {type(data_loader).__name__}")
    if isinstance(data_loader, PreparedLoader):
        return data_loader
    context = functions.get_context()
    loader = prepare(data_loader, context.get_world_rank(), context.get_world_size(), add_dist_sampler, uneven)
    if move_to_device and (device := get_device()).type != "cpu":
        loader._fleet_runner.to_device = functools.partial(devices.move, device=device, non_blocking=auto_transfer)
    if current := session.current():
        loader._fleet_auto_resume = AutoResume(loader._fleet_runner, current)
    return loader


def prepare(
    given: DataLoader[Any], rank: int, world_size: int, divide: bool, uneven: Uneven, *, by_batch: bool = False
) -> PreparedLoader:
    """With `by_batch`, a loader that has its own batch sampler is divided too, a whole batch at a time."""
    upgrades.require_upgraded_peers("dividing a DataLoader")
    # The loader is copied and not constructed again, since a subclass's arguments are unknown.
    kind, loader = type(given), _new_prepared(type(given))
    torch_internals.copy_loader(given, loader)
    divide &= world_size > 1
    if divide:
        unwrap_distributed_sampler(loader)
    stream = isinstance(loader.dataset, IterableDataset)
    sampler = loader.batch_sampler if has_batch_sampler(loader) else loader.sampler
    by_index = divide and not stream and not is_sharded(sampler)
    if by_index and has_batch_sampler(loader) and not by_batch:
        raise ValueError(
            "a loader with its own batch_sampler cannot be divided here; give each rank its share in that sampler, "
            "and pass add_dist_sampler=False"
        )
    order = EpochSampler(loader, *((rank, world_size) if by_index else (0, 1)), "auto" if uneven == "stop" else uneven)
    runner = loader._fleet_runner = EpochRunner(loader, kind, order, rank, world_size)
    if by_index:
        order.pending_detection = detect_sharding(order, loader.dataset, rank, world_size)
        share = vars(loader)["sampler"] = RankSampler(order, loader.dataset)
        if loader.batch_size is not None:
            vars(loader)["batch_sampler"] = BatchSampler(share, loader.batch_size, loader.drop_last)
    else:
        if runner.ordered and not divide:  # Samplers that divide the data must shuffle alike, so they share one seed.
            order.draw_seeds()
        if not hasattr(type(loader.sampler), "set_epoch"):  # So that code written for several ranks also runs on one.
            with contextlib.suppress(AttributeError):  # A list or a range may serve as a sampler.
                loader.sampler.set_epoch = order.set_epoch  # type: ignore[attr-defined]
    if divide and stream and IterableSharder.applies_to(loader.dataset):
        if ShardDetector.is_possible():
            runner.sharder = IterableSharder(given, rank, world_size, order.seeds[0])
        else:
            warnings.warn(
                "with no other rank to compare an IterableDataset with, every rank gets all of it", stacklevel=3
            )
    if uneven == "stop" and is_distributed():
        runner.enable_stop_together()
    runner.repeats_own_data = world_size > 1 and uneven in ("auto", "pad")
    return loader


def detect_sharding(order: EpochSampler, dataset: Any, rank: int, world_size: int) -> Callable[[], bool] | None:
    """If the sampler may be one rank's share, a function that compares it with the other ranks' to find out."""
    own, whole = length_of(order.source), length_of(dataset)
    if order.plain or isinstance(order.source, Iterator) or not ShardDetector.is_possible():
        return None
    if own is not None and whole is not None and own >= whole > 1:
        return None
    detector = ShardDetector(type(order.source), rank, world_size, lambda: Preview.of(order.preview(), own))
    return lambda: detector.verdict(detector.relation) in ("different", "alone")


def _new_prepared(kind: type) -> PreparedLoader:
    return object.__new__(_prepared_class(kind))


@functools.cache
def _prepared_class(kind: type) -> type[PreparedLoader]:
    body = {"_fleet_kind": kind, "__module__": __name__}
    return types.new_class(f"Prepared{kind.__name__}", (PreparedLoader, kind), exec_body=lambda own: own.update(body))
