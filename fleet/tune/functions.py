"""What a trial's function or script calls."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fleet import train
from fleet.client.checkpoint import Checkpoint
from fleet.train import session
from fleet.train.context import TrainContext
from fleet.tune.resources import PlacementGroupFactory


@dataclass(frozen=True)
class TuneContext(TrainContext):
    """Outside a trial, names are empty and the folder is the current one."""

    _trial: Mapping[str, Any] = field(default_factory=dict)

    def get_trial_id(self) -> str:
        return str(self._trial.get("id", ""))

    def get_trial_name(self) -> str:
        return str(self._trial.get("name", ""))

    def get_trial_dir(self) -> str:
        """The trial's own working folder. Files written there are kept as its outputs."""
        return str(self._trial.get("folder") or os.getcwd())

    def get_trial_resources(self) -> PlacementGroupFactory | None:
        bundles = self._trial.get("bundles", ())
        return PlacementGroupFactory(bundles) if any(bundles) else None


def report(metrics: Mapping[str, Any] | None = None, *, checkpoint: Checkpoint | None = None, **named: Any) -> None:
    """Report a result, as `report({"loss": 0.3})` or `report(loss=0.3)`.

    Where the scheduler must decide, this waits for it. If the trial is stopped or paused, it raises `SystemExit`.
    """
    if not isinstance(metrics, Mapping | None):
        raise TypeError(
            f"report takes a dict, as in report({{'loss': 0.3}}), or keywords; not {type(metrics).__name__}"
        )
    values, current = {**(metrics or {}), **named}, session.current()
    with current.reporting_for_trial(values) if current else contextlib.nullcontext():
        train.report(values, checkpoint)


def get_context() -> TuneContext:
    current = session.current()
    return TuneContext(
        **vars(train.get_context()), _trial=current.progress.trial if current and current.progress else {}
    )
