"""Reporting a trainer's results to the sweep whose trial has started that trainer."""

from typing import Any

from fleet.client.checkpoint import Checkpoint
from fleet.train import session
from fleet.train.callbacks import CallersCallback
from fleet.tune.functions import report

__all__ = ["CHECKPOINT_PATH_KEY", "TuneReportCallback"]

CHECKPOINT_PATH_KEY = "checkpoint_path"


class TuneReportCallback(CallersCallback):
    """Makes each of rank 0's reports a result of the trial. If the sweep stops the trial, the training is cancelled.

    A checkpoint is not copied: the result has its path as `checkpoint_path`.
    """

    def __init__(self) -> None:
        if not ((current := session.current()) and current.progress):
            raise RuntimeError(
                "TuneReportCallback reports to a sweep, so make it inside the function that a Tuner runs"
            )
        self._starts_over = current.progress.trial["reached"].get("training_iteration") is None

    def wants_earlier_results(self) -> bool:
        """A trial with no checkpoint of its own counts from 1 again, so the sweep would take it for a younger one."""
        return self._starts_over

    def after_result(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        report({**metrics, CHECKPOINT_PATH_KEY: checkpoint.path} if checkpoint else metrics)
