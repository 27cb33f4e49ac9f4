"""The classes that users derive from."""

from typing import Any

from fleet.compat.determined.pytorch import trainer
from fleet.compat.determined.pytorch.context import PyTorchTrialContext
from fleet.launch import pytorch


class PyTorchCallback(pytorch.PyTorchCallback):
    _other_hooks = ("on_checkpoint_end",)

    def __init_subclass__(cls, **options: Any) -> None:
        """`on_checkpoint_end` is an older name for `on_checkpoint_write_end`."""
        super().__init_subclass__(**options)
        if "on_checkpoint_end" in vars(cls) and "on_checkpoint_write_end" not in vars(cls):
            cls.on_checkpoint_write_end = vars(cls)["on_checkpoint_end"]  # type: ignore[method-assign]


class PyTorchTrial(pytorch.PyTorchTrial):
    _context_class = PyTorchTrialContext

    @classmethod
    def _entry_points(cls) -> tuple[Any, Any]:
        return trainer.init, trainer.Trainer
