"""The class that users derive from."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fleet.compat.determined.pytorch.deepspeed.context import DeepSpeedTrialContext
from fleet.launch import pytorch
from fleet.model.errors import ExperimentError


class DeepSpeedTrial(pytorch.PyTorchTrial):
    """In `__init__`, pass each engine through `context.wrap_model_engine`."""

    _context_class = DeepSpeedTrialContext

    def train_batch(self, dataloader_iter: Iterator[Any] | None, epoch_idx: int, batch_idx: int) -> Any:
        """Take a micro-batch, and call the engine's `backward` and `step`. A rank that reads no data gets None."""
        raise NotImplementedError(
            f"{type(self).__name__} must define train_batch(dataloader_iter, epoch_idx, batch_idx)"
        )

    def save(self, context: DeepSpeedTrialContext, path: Path) -> None:
        for number, engine in enumerate(context.models):
            engine.save_checkpoint(path, tag=f"model{number}")  # type: ignore[operator]

    def load(self, context: DeepSpeedTrialContext, load_path: Path) -> None:
        for number, engine in enumerate(context.models):
            # DeepSpeed only logs that it has found nothing.
            if engine.load_checkpoint(load_path, tag=f"model{number}")[0] is None:  # type: ignore[operator]
                raise ExperimentError(f"the checkpoint has no engine's state under model{number}")

    @classmethod
    def _entry_points(cls) -> tuple[Any, Any]:
        from fleet.compat.determined.pytorch.deepspeed.trainer import Trainer, init

        return init, Trainer
