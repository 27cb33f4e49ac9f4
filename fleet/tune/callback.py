"""Hooks into a sweep. They run in its driver, on a node."""

from collections.abc import Callable
from typing import Any, TypeVar

from fleet.client.checkpoint import Checkpoint
from fleet.tune.experiment import Trial

Hook = TypeVar("Hook", bound=Callable[..., None])


class Callback:
    """Hooks are called by keyword, and `iteration` counts the sweep's steps. One that raises fails the sweep.

    If the driver is lost, its successor calls `setup` again and may repeat the last step's hooks. It gets the callback
    as it was submitted, with the last `get_state()` that a snapshot holds.
    """

    def setup(
        self, stop: Any = None, num_samples: int | None = None, total_num_samples: int | None = None, **info: Any
    ) -> None:
        pass

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        pass

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        pass

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Called for each attempt of the trial."""

    def on_trial_restore(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Called after `on_trial_start`, if the attempt starts from a checkpoint."""

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        pass

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        pass

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Checkpoint, **info: Any
    ) -> None:
        """Called once the checkpoint is committed."""

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        pass

    def on_trial_recover(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Called when an attempt has failed and another will follow."""

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        pass

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        """Called when the sweep ends, whatever its outcome."""

    def get_state(self) -> Any:
        return None

    def set_state(self, state: Any) -> None:
        pass


def only_observes(hook: Hook) -> Hook:
    """Marks a hook that asks nothing of a trial, so that trials need not wait for it."""
    vars(hook)["only_observes"] = True
    return hook


def defines(callback: Callback, hook: str) -> bool:
    method = getattr(callback, hook)
    return getattr(method, "__func__", None) is not getattr(Callback, hook) and not hasattr(method, "only_observes")


def check(callback: object) -> None:
    if not isinstance(callback, Callback):
        raise TypeError(f"a sweep's callback must be an instance of fleet.tune.Callback, not {callback!r}")
    for name in dir(type(callback)):
        if name.startswith("on_") and not hasattr(Callback, name):
            hooks = sorted(hook for hook in vars(Callback) if hook.startswith("on_"))
            raise TypeError(f"{type(callback).__name__}.{name} would never be called; the hooks are {hooks}")
