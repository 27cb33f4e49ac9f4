"""Reporting chosen metrics from chosen hooks of a Lightning Trainer."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from fleet.train import session
from fleet.train.lightning import saving
from fleet.train.lightning.packages import Callback

__all__ = ["TuneReportCallback", "TuneReportCheckpointCallback"]

_HOOKS = [name for name in dir(Callback) if name.startswith("on_") and not name.endswith("_checkpoint")]


class TuneReportCheckpointCallback(Callback):
    """At each hook in `on`, reports `metrics` (all by default; a mapping renames them) with the checkpoint `filename`.

    It does not resume: pass `ckpt_path`, or use `FleetTrainReportCallback` instead.
    """

    def __init__(
        self,
        metrics: str | Sequence[str] | Mapping[str, str] | None = None,
        filename: str = "checkpoint",
        save_checkpoints: bool = True,
        on: str | Sequence[str] = "validation_end",
    ) -> None:
        names = [metrics] if isinstance(metrics, str) else metrics or []
        self._names = dict(names) if isinstance(names, Mapping) else {name: name for name in names}
        self._filename = filename if save_checkpoints else None
        for hook in [on] if isinstance(on, str) else on:
            if f"on_{hook}" not in _HOOKS:
                raise ValueError(f"there is no hook {hook!r}; choose from {', '.join(name[3:] for name in _HOOKS)}")
            setattr(self, f"on_{hook}", functools.partial(type(self)._report, self))

    def _report(self, trainer: Any, *_: Any, **__: Any) -> None:
        if trainer.sanity_checking or not (current := session.current()):
            return
        logged = trainer.callback_metrics
        if missing := [name for name in self._names.values() if name not in logged]:
            warnings.warn(f"the module has not logged {missing}, only {list(logged)}", stacklevel=2)
        names = self._names or {name: name for name in logged}
        metrics = {shown: logged[name] for shown, name in names.items() if name in logged}
        if metrics and self._filename:
            with saving.saved(current, trainer, self._filename) as folder:
                current.emit(metrics, saving.moving(folder), report=True)
        elif metrics:
            current.emit(metrics, report=True)


class TuneReportCallback(TuneReportCheckpointCallback):
    """Reports `metrics` at each hook in `on`, with no checkpoint."""

    def __init__(
        self, metrics: str | Sequence[str] | Mapping[str, str] | None = None, on: str | Sequence[str] = "validation_end"
    ) -> None:
        super().__init__(metrics, save_checkpoints=False, on=on)
