"""What Lightning's checkpoint lacks for a rank to go on exactly: its random streams, and its place in the epoch."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from fleet.model.errors import FormatError
from fleet.train.torch import rng

_VERSION = 1


@dataclasses.dataclass
class Place:
    fit: int
    """Which of the program's calls to `fit` this was."""
    stopped_job: str | None
    """The job's id, if a callback had stopped training early."""
    streams: dict[str, Any]
    epoch_streams: dict[str, Any] | None
    """The streams as the epoch began, which may have shuffled it. None between epochs."""
    world_size: int

    def write(self, folder: Path, rank: int) -> None:
        torch.save({"version": _VERSION, **vars(self)}, _file(folder, rank))

    @classmethod
    def read(cls, folder: Path, rank: int) -> "Place | None":
        """A new rank gets rank 0's."""
        path = next((path for path in (_file(folder, rank), _file(folder, 0)) if path.is_file()), None)
        if path is None:
            return None
        fields = torch.load(path, weights_only=True)
        if (version := fields.pop("version")) > _VERSION:
            raise FormatError(f"{path} has format version {version}, and this Fleet reads {_VERSION}; upgrade Fleet")
        return cls(**fields)

    def enter_training(self, trainer: Any) -> None:
        self._restore(trainer, self.streams)
        if self.epoch_streams is None:
            _stop_restarting(trainer)
            if _has_length(trainer):
                # Lightning then opens the loader after `set_epoch`. It has opened it before, for epoch 0's order.
                trainer.fit_loop._resuming_from_checkpoint = False

    def enter_epoch(self, trainer: Any, fetcher: Any, begin: Any) -> None:
        """Lightning counts the batches that were done, but would give the epoch's first ones again."""
        loaders = trainer.fit_loop._combined_loader.flattened
        if self.epoch_streams and _has_length(trainer) and not any(hasattr(each, "state_dict") for each in loaders):
            self._restore(trainer, self.epoch_streams)
            if trainer.current_epoch > 0:
                iter(fetcher)
            for _ in range(trainer.fit_loop.epoch_loop.batch_progress.current.ready):
                next(fetcher.iterator, None)
            self._restore(trainer, self.streams)
        begin(fetcher)
        _stop_restarting(trainer)

    def _restore(self, trainer: Any, streams: dict[str, Any]) -> None:
        if trainer.global_rank < self.world_size:
            rng.restore(streams, trainer.strategy.root_device)
        else:
            rng.join(streams, trainer.global_rank, trainer.strategy.root_device)


def _stop_restarting(trainer: Any) -> None:
    """Restarting loops allow for a half-finished batch or epoch, and skip validations and schedulers' steps for it."""
    trainer.fit_loop._restarting = False
    trainer.fit_loop.epoch_loop.restarting = False


def _has_length(trainer: Any) -> bool:
    return trainer.fit_loop._data_fetcher.length is not None


def _file(folder: Path, rank: int) -> Path:
    return folder / f"fleet_rank{rank}.pt"
