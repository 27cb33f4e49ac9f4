"""Making a data loader distributed and resumable."""

import contextlib
import functools
import types
import warnings
from collections.abc import Mapping
from typing import Any, Literal

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from fleet.system import devices
from fleet.train import functions
from fleet.train.torch.accelerator import get_device
from fleet.train.torch.order import Order, Share, has_own_batches
from fleet.train.torch.passes import Passes
from fleet.train.torch.prepare import is_distributed


class PreparedLoader(DataLoader[Any]):
    """A DataLoader that keeps its place. It is mixed into the class of the loader that was prepared."""

    _fleet_kind: type
    _fleet_passes: Passes

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Libraries rebuild a loader with type(loader)(...). What they build has not been prepared.
        return cls._fleet_kind(*args, **kwargs)

    def __iter__(self) -> Any:
        return self._fleet_passes.begin()

    def __len__(self) -> int:
        agreed = self._fleet_passes.length
        return super().__len__() if agreed is None else agreed

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self._fleet_kind,), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _fleet_passes=state["_fleet_passes"].copy_for(self))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that the loop was handed."""
        return self._fleet_passes.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass give the rest of that epoch."""
        self._fleet_passes.load_state_dict(state_dict)

    @property
    def _index_sampler(self) -> Any:
        return self._fleet_passes.order if self._fleet_passes.ordered else super()._index_sampler


def prepare_data_loader(
    data_loader: DataLoader[Any],
    add_dist_sampler: bool = True,
    move_to_device: bool = True,
    auto_transfer: bool = True,
    *,
    uneven: Literal["pad", "stop", "keep"] = "pad",
) -> PreparedLoader:
    """A loader that gives this rank its share of the data, on its device, and has a `state_dict`.

    A loader that shuffled still does, differently in each epoch; `loader.sampler.set_epoch(n)` chooses which.
    With `auto_transfer`, batches are copied to a GPU without waiting for the copy to end.

    Shares are padded to one length. For ranks that bring their own data, `uneven="stop"` ends the epoch on all of them
    when the first runs out; every rank must then prepare and iterate the loader. `uneven="keep"` pads nothing.
    """
    if uneven not in ("pad", "stop", "keep"):
        raise ValueError(f"uneven must be 'pad', 'stop' or 'keep', not {uneven!r}")
    if not isinstance(data_loader, DataLoader):
        raise TypeError(f"prepare_data_loader takes a torch DataLoader, not a {type(data_loader).__name__}")
    if isinstance(data_loader, PreparedLoader):
        return data_loader
    context = functions.get_context()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    shard = add_dist_sampler and world_size > 1 and not isinstance(data_loader.sampler, DistributedSampler)
    if shard and isinstance(data_loader.dataset, IterableDataset):
        shard = False
        if uneven != "stop":
            warnings.warn(
                "an IterableDataset cannot be sharded by a sampler; every rank gets all of it. If it shards itself, "
                "pass uneven='stop', or ranks with more batches will wait for ever for those with fewer",
                stacklevel=2,
            )
    if shard and has_own_batches(data_loader):
        raise ValueError("a loader with its own batch_sampler cannot be sharded here; pass add_dist_sampler=False")

    # A copy that is not built again, since a subclass's arguments are unknown; vars(), since torch bars assignment.
    kind, loader = type(data_loader), _blank(type(data_loader))
    vars(loader).update(vars(data_loader), _iterator=None)
    order = Order(loader, *((rank, world_size) if shard else (0, 1)), padded=uneven != "keep")
    passes = loader._fleet_passes = Passes(loader, kind, order, rank, world_size)
    if shard:
        share = vars(loader)["sampler"] = Share(order, loader.dataset)
        if loader.batch_size is not None:
            vars(loader)["batch_sampler"] = BatchSampler(share, loader.batch_size, loader.drop_last)
    else:
        if passes.ordered:
            order.draw_seeds()
        if not hasattr(type(loader.sampler), "set_epoch"):  # So that code written for several ranks also runs on one.
            with contextlib.suppress(AttributeError):  # A list or a range may serve as a sampler.
                loader.sampler.set_epoch = order.set_epoch  # type: ignore[attr-defined]
    if move_to_device and (device := get_device()).type != "cpu":
        passes.finish = functools.partial(devices.move, device=device, non_blocking=auto_transfer)
    if uneven == "stop" and is_distributed():
        passes.stop_together()
    return loader


def _blank(kind: type) -> PreparedLoader:
    return object.__new__(_prepared_class(kind))


@functools.cache
def _prepared_class(kind: type) -> type[PreparedLoader]:
    body = {"_fleet_kind": kind, "__module__": __name__}
    return types.new_class(f"Prepared{kind.__name__}", (PreparedLoader, kind), exec_body=lambda own: own.update(body))
