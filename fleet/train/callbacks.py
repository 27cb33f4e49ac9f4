"""A trainer's callbacks. They run in the job's driver: a process on a node, without torch, that outlives attempts."""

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
    """An attempt's ranks, after they have started and before they load the training function."""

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
        """Called for each result, with each reporting rank's metrics, after its checkpoint is committed."""

    def after_exception(self, run_context: TrainRunContext, worker_exceptions: dict[int, BaseException]) -> None:
        """Called for each attempt in which ranks failed."""


class ControllerCallback(Callback):
    def after_controller_start(self, train_run_context: TrainRunContext) -> None:
        """Called before any rank loads the training function."""

    def before_controller_shutdown(self) -> None:
        """Called when the run has ended, whatever its outcome."""

    def after_controller_finish(self, result: Result) -> None:
        """Called last, with the run's result."""


class WorkerGroupCallback(Callback):
    def after_worker_group_start(self, worker_group: WorkerGroup) -> None:
        """Called in each attempt, before the ranks load the training function. The ranks are not forked."""


class CallersCallback(Callback):
    """Unlike the others, it runs in the process that calls `fit()`."""

    def wants_earlier_results(self) -> bool:
        """Whether a named run that resumes first gives `after_result` the reports that led to its checkpoint."""
        return False

    def after_result(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        """Called with each of rank 0's reports. If it raises, the job is cancelled."""


def check(callback: object) -> None:
    """Refuse a callback that defines a hook which Fleet would never call, such as a misspelt one."""
    if isinstance(callback, CallersCallback):
        return
    kinds = [kind for kind in (UserCallback, ControllerCallback, WorkerGroupCallback) if isinstance(callback, kind)]
    if not kinds:
        raise TypeError(
            f"a callback must be an instance of UserCallback, ControllerCallback or WorkerGroupCallback: {callback!r}"
        )
    called = {name for kind in kinds for name in vars(kind) if not name.startswith("_")}
    for name in dir(type(callback)):
        if name.startswith(("before_", "after_")) and name not in called:
            raise TypeError(f"{type(callback).__name__}.{name} would never be called; its hooks are {sorted(called)}")
