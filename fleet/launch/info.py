"""What a rank can learn of the experiment that it belongs to."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fleet.model import params

CONFIG_VARIABLE = "FLEET_EXPERIMENT"


class ExperimentInfo(NamedTuple):
    config: dict[str, Any]
    """The experiment file, with its defaults. Empty for a job that has none."""
    hparams: dict[str, Any]
    user_data: dict[str, Any]
    trial_id: str
    trial_seed: int


def get_experiment() -> ExperimentInfo:
    """This trial's hyperparameters, seed and experiment file. Outside a job they are empty."""
    return from_variables(os.environ)


def from_variables(variables: Mapping[str, str]) -> ExperimentInfo:
    config = json.loads(variables.get(CONFIG_VARIABLE, "{}"))
    trial, job = variables.get("FLEET_TRIAL_ID", ""), variables.get("FLEET_JOB_ID", "")
    # A trial's number, not its id, so that the same file with the same seed gives the same trials again.
    source = config.get("reproducibility", {}).get("experiment_seed", trial or job), trial.rpartition("-")[2]
    seed = int.from_bytes(hashlib.sha256(repr(source).encode()).digest()[:4]) >> 1
    file = variables.get(params.FILE_VARIABLE)
    hparams = json.loads(Path(file).read_text() if file else variables.get(params.VARIABLE, "{}"))
    return ExperimentInfo(config, hparams, config.get("data", {}), trial or job, seed)
