"""What Lightning's checkpoint lacks for a rank to resume exactly: its random states, and its position in the epoch."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from fleet.store import documents
from fleet.train.lightning import internals
from fleet.train.torch import rng

_VERSION = 1


@dataclasses.dataclass
class RankState:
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
    def read(cls, folder: Path, rank: int) -> "RankState | None":
        """Read the rank's saved state. A new rank gets rank 0's."""
        path = next((path for path in (_file(folder, rank), _file(folder, 0)) if path.is_file()), None)
        if path is None:
            return None
        fields = torch.load(path, weights_only=True)
        documents.check_version(fields.pop("version"), _VERSION, path)
        return cls(**fields)

    def enter_training(self, trainer: Any) -> None:
        self._restore(trainer, self.streams)
        if self.epoch_streams is None:
            internals.stop_restarting(trainer)
            if internals.training_data_has_length(trainer):
                internals.reopen_training_data(trainer)

    def enter_epoch(self, trainer: Any, fetcher: Any, begin: Any) -> None:
        """Lightning counts the batches that were done, but would give the epoch's first ones again."""
        loaders = internals.loaders_of(trainer.fit_loop)
        is_stateful = any(hasattr(each, "state_dict") for each in loaders)
        if self.epoch_streams and internals.training_data_has_length(trainer) and not is_stateful:
            self._restore(trainer, self.epoch_streams)
            if trainer.current_epoch > 0:
                iter(fetcher)
            for _ in range(trainer.fit_loop.epoch_loop.batch_progress.current.ready):
                next(fetcher.iterator, None)
            self._restore(trainer, self.streams)
        begin(fetcher)
        internals.stop_restarting(trainer)

    def _restore(self, trainer: Any, streams: dict[str, Any]) -> None:
        if trainer.global_rank < self.world_size:
            rng.restore(streams, trainer.strategy.root_device)
        else:
            rng.join(streams, trainer.global_rank, trainer.strategy.root_device)


def _file(folder: Path, rank: int) -> Path:
    return folder / f"fleet_rank{rank}.pt"
