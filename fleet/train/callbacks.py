"""Hooks into a run. They run in its driver: a process on a node, without torch, that outlives attempts."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from fleet.client.checkpoint import Checkpoint
from fleet.client.result import Result
from fleet.system import pickles
from fleet.train.config import RunConfig, ScalingConfig


@dataclass
class TrainRunContext:
    run_id: str
    run_config: RunConfig
    scaling_config: ScalingConfig
    _pickled_config: bytes

    @functools.cached_property
    def train_loop_config(self) -> Any:
        """Loaded on first use, since it may hold something that imports torch."""
        return pickles.loads(self._pickled_config)[0]

    def get_run_config(self) -> RunConfig:
        return self.run_config


class WorkerGroup(Protocol):
    """An attempt's ranks, started but yet to load the training function."""

    def execute(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
        """Call `fn` on every rank. Returns the values in order of rank."""

    def execute_single(self, rank: int, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `fn` on one rank."""

    def __len__(self) -> int: ...


class Callback:
    """A callback that raises fails its job with a `ControllerError`."""


class UserCallback(Callback):
    def after_report(
        self, run_context: TrainRunContext, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        """Once for each result, with the metrics of each rank that reported it, after its checkpoint is committed."""

    def after_exception(self, run_context: TrainRunContext, worker_exceptions: dict[int, BaseException]) -> None:
        """Once for each attempt in which ranks failed."""


class ControllerCallback(Callback):
    def after_controller_start(self, train_run_context: TrainRunContext) -> None:
        """Before any rank loads the training function."""

    def before_controller_shutdown(self) -> None:
        """When the run has ended, whatever its outcome."""

    def after_controller_finish(self, result: Result) -> None:
        """Last of all."""


class WorkerGroupCallback(Callback):
    def after_worker_group_start(self, worker_group: WorkerGroup) -> None:
        """In each attempt, before the ranks load the training function. They start in fresh interpreters."""


def check(callback: object) -> None:
    """A hook that would never be called is a mistake, and a quiet one."""
    kinds = [kind for kind in (UserCallback, ControllerCallback, WorkerGroupCallback) if isinstance(callback, kind)]
    if not kinds:
        raise TypeError(
            f"a callback must be an instance of UserCallback, ControllerCallback or WorkerGroupCallback: {callback!r}"
        )
    called = {name for kind in kinds for name in vars(kind) if not name.startswith("_")}
    for name in dir(type(callback)):
        if name.startswith(("before_", "after_")) and name not in called:
            raise TypeError(f"{type(callback).__name__}.{name} would never be called; its hooks are {sorted(called)}")
