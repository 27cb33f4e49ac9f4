"""Learning-rate schedulers that the loop steps."""

import enum
from typing import Any


class LRScheduler:
    """A torch scheduler, and when to step it. `frequency` is how many of those units pass between steps."""

    class StepMode(enum.Enum):
        STEP_EVERY_EPOCH = 1
        STEP_EVERY_BATCH = 2
        MANUAL_STEP = 3
        STEP_EVERY_OPTIMIZER_STEP = 4

    def __init__(self, scheduler: Any, step_mode: StepMode, frequency: int = 1) -> None:
        if not isinstance(step_mode, self.StepMode):
            raise TypeError(f"step_mode must be one of LRScheduler.StepMode, not {step_mode!r}")
        if not (isinstance(frequency, int) and frequency >= 1):
            raise ValueError(f"frequency must be a whole number, 1 or more (got {frequency!r})")
        self.scheduler, self._mode, self._frequency = scheduler, step_mode, frequency

    def __getattr__(self, name: str) -> Any:
        """It can stand for its scheduler, as Determined's can."""
        if name not in ("step", "get_last_lr", "state_dict", "load_state_dict"):
            raise AttributeError(f"LRScheduler has no attribute {name!r}")
        return getattr(self.scheduler, name)

    def _step_if_due(self, before: tuple[int, int, int], now: tuple[int, int, int]) -> None:
        """Call this after an optimizer's step. Each tuple counts epochs, batches and optimizer steps."""
        if self._mode is not self.StepMode.MANUAL_STEP:
            unit = min(self._mode.value - 1, 2)
            for _ in range(now[unit] // self._frequency - before[unit] // self._frequency):
                self.scheduler.step()
