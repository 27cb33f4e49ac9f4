"""The running totals behind a rank's epoch metrics, which Lightning's own checkpoint leaves out."""

import functools
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import torchmetrics

from fleet.store import documents
from fleet.system import pickles
from fleet.train.lightning import internals

_VERSION = 1


def save(trainer: Any, folder: Path) -> None:
    results = internals.logged_values(trainer.fit_loop.epoch_loop)
    logged = {key: each for key, each in results.items() if each.is_tensor and each.meta.on_epoch}
    saved = {
        "logged": {key: internals.metric_state(each) for key, each in logged.items() if not each.has_reset},
        "modules": {
            name: internals.metric_state(each) for name, each in metrics_of(trainer).items() if each.update_count
        },
    }
    if any(saved.values()):
        torch.save({"version": _VERSION, **saved}, _file(trainer, folder))


def read(trainer: Any, folder: Path) -> dict[str, Any] | None:
    if not (path := _file(trainer, folder)).is_file():
        return None
    saved: dict[str, Any] = torch.load(
        path, map_location=trainer.strategy.root_device, weights_only=False, pickle_module=pickles
    )
    documents.check_version(saved["version"], _VERSION, path)
    return saved


def restored(trainer: Any, saved: dict[str, Any]) -> AbstractContextManager[None]:
    """A logged value has no total until the module first logs it, so that is when it gets its saved one."""
    for name, metric in metrics_of(trainer).items():
        _set_state(metric, saved["modules"].get(name, {}))
    results = internals.logged_values(trainer.fit_loop.epoch_loop)

    @functools.wraps(update := results.update_metrics)
    def update_from_saved(key: str, value: Any, batch_size: int) -> None:
        if key in saved["logged"]:
            _set_state(results[key], saved["logged"].pop(key))
            results[key].to(value.device)
        update(key, value, batch_size)

    return internals.replaced(results, "update_metrics", torch.compiler.disable(update_from_saved))


def metrics_of(trainer: Any) -> dict[str, Any]:
    modules = trainer.lightning_module.named_modules()
    return {name: module for name, module in modules if isinstance(module, torchmetrics.Metric)}


def _set_state(metric: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(metric, name, value)


def _file(trainer: Any, folder: Path) -> Path:
    return folder / f"fleet_totals{trainer.global_rank}.pt"
