"""Reads the autoscaler's file, with each mistake's line."""

import os
from pathlib import Path

from pydantic import ValidationError

from fleet.capacity.config import KEYS, Config
from fleet.launch import documents
from fleet.model.errors import SpecError
from fleet.model.fields import explained


def load(path: Path) -> Config:
    if not (path.is_file() and os.access(path, os.R_OK)):
        raise SpecError(f"cannot read {path}; docs/autoscaling.md shows what the autoscaler's file holds")
    document = documents.load(path, example="pools: {default: {max_nodes: 4, …}}")
    with document.locating_errors():
        try:
            return Config.model_validate(document.fields)
        except ValidationError as error:
            raise explained(error, KEYS) from None
