"""`ray.air.Checkpoint`, which could hold a dict."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from fleet.client import checkpoint
from fleet.system import pickles

_FILE = "dict_checkpoint.pkl"


class Checkpoint(checkpoint.Checkpoint):
    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        import cloudpickle

        made = cls(tempfile.mkdtemp(prefix="checkpoint-"))
        weakref.finalize(made, _remove, made.path, os.getpid())
        with Path(made.path, _FILE).open("wb") as file:
            cloudpickle.dump(dict(data), file)
        return made


def _to_dict(self: checkpoint.Checkpoint) -> dict[str, Any]:
    with self.as_directory() as folder:
        if not Path(folder, _FILE).exists():
            raise ValueError(f"{self.path} was not made by Checkpoint.from_dict; read its files with as_directory()")
        with Path(folder, _FILE).open("rb") as file:
            return dict(pickles.load(file))


def _remove(folder: str, creator: int) -> None:
    if os.getpid() == creator:
        shutil.rmtree(folder, ignore_errors=True)


# A program that uses the older class expects these of every checkpoint, including those that results hold.
checkpoint.Checkpoint.to_dict = _to_dict  # type: ignore[attr-defined]
checkpoint.Checkpoint.to_air_checkpoint = lambda self: self  # type: ignore[attr-defined]
