"""The best model of each `ModelCheckpoint` that monitors a metric, kept in the job's checkpoint."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fleet.store import documents
from fleet.train import best_model
from fleet.train.lightning.packages import package_of

_INDEX = "index.json"


def save(trainer: Any, folder: Path) -> None:
    if not trainer.is_global_zero:
        return
    index = {}
    for number, callback in enumerate(_monitoring(trainer)):
        if callback.best_model_path and (path := Path(callback.best_model_path)).exists():
            name = f"{number}/{path.name}"
            best_model.copy(path, folder / best_model.FOLDER / name)
            index[callback.state_key] = {"name": name, "score": float(callback.best_model_score)}
    if index:
        (folder / best_model.FOLDER / _INDEX).write_text(json.dumps({"version": documents.VERSION, "models": index}))


def restore(trainer: Any, folder: Path) -> None:
    """Call this after Lightning has restored its callbacks.

    Lightning drops their scores if their folder has changed.
    """
    path = folder / best_model.FOLDER / _INDEX
    index = documents.parse(path.read_bytes(), str(path))["models"] if path.is_file() else {}
    for callback in _monitoring(trainer):
        if saved := index.get(callback.state_key):
            source = path.parent / saved["name"]
            target, score = Path(callback.dirpath, source.name), torch.tensor(saved["score"])
            best_model.put_back(source, target, trainer.strategy.barrier)
            callback.best_model_path = str(target)
            if str(target) not in callback.best_k_models:
                callback.best_k_models, callback.kth_best_model_path = {str(target): score}, str(target)
                callback.best_model_score = callback.kth_value = score
        elif callback.best_model_path and not Path(callback.best_model_path).exists() and trainer.is_global_zero:
            print(f"fleet: the job's checkpoint has no copy of {callback.best_model_path}", file=sys.stderr)


def _monitoring(trainer: Any) -> Iterator[Any]:
    """The monitoring callbacks that save to a local folder. Any node can already read files in remote storage."""
    kind = package_of(trainer).callbacks.ModelCheckpoint
    for callback in trainer.callbacks:
        if isinstance(callback, kind) and callback.monitor and "://" not in str(callback.dirpath):
            yield callback
