"""Hyperparameter sweeps: a `Tuner` for the submitting program, and functions such as `report` for trials."""

from fleet.client.checkpoint import Checkpoint
from fleet.client.result import Result
from fleet.model.errors import TuneError
from fleet.train import CheckpointConfig, FailureConfig, RunConfig, get_checkpoint
from fleet.tune import schedulers, search, stopper
from fleet.tune.analysis import ExperimentAnalysis, run
from fleet.tune.binding import with_parameters, with_resources
from fleet.tune.callback import Callback
from fleet.tune.executor import get_executor
from fleet.tune.functions import TuneContext, get_context, report
from fleet.tune.reporter import CLIReporter
from fleet.tune.resources import PlacementGroupFactory, Resources
from fleet.tune.result_grid import ResultGrid
from fleet.tune.script import Script
from fleet.tune.search.sample import (
    choice,
    grid_search,
    lograndint,
    loguniform,
    qlograndint,
    qloguniform,
    qrandint,
    qrandn,
    quniform,
    randint,
    randn,
    sample_from,
    uniform,
)
from fleet.tune.stopper import Stopper
from fleet.tune.trainable import Trainable
from fleet.tune.tune_config import TuneConfig
from fleet.tune.tuner import Tuner

__all__ = [
    "CLIReporter", "Callback", "Checkpoint", "CheckpointConfig", "ExperimentAnalysis", "FailureConfig",
    "PlacementGroupFactory", "Resources", "Result", "ResultGrid", "RunConfig", "Script", "Stopper", "Trainable",
    "TuneConfig", "TuneContext", "TuneError", "Tuner", "choice", "get_checkpoint", "get_context", "get_executor",
    "grid_search", "lograndint", "loguniform", "qlograndint", "qloguniform", "qrandint", "qrandn", "quniform",
    "randint", "randn", "report", "run", "sample_from", "schedulers", "search", "stopper", "uniform",
    "with_parameters", "with_resources",
]  # fmt: skip
