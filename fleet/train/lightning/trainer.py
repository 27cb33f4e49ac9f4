"""Fitting a Trainer to the job's ranks.

A Trainer chooses its strategy before any callback's hook is called, and by default each rank would train alone. So its
constructor is wrapped. A Trainer that is given nothing of Fleet's is left as it is.
"""

import functools
import warnings
from typing import Any, TypeVar

from fleet.train.context import TrainContext
from fleet.train.lightning import internals
from fleet.train.lightning.callback import FleetTrainReportCallback, check_ranks
from fleet.train.lightning.evaluation import ExactEvaluation
from fleet.train.lightning.packages import PACKAGES, package_of
from fleet.train.lightning.strategies import FleetDDPStrategy, JobStrategy, job_context

T = TypeVar("T")

_DDP: dict[str, dict[str, bool]] = {
    "auto": {},
    "ddp": {},
    "ddp_find_unused_parameters_false": {"find_unused_parameters": False},
    "ddp_find_unused_parameters_true": {"find_unused_parameters": True},
}


def prepare_trainer(trainer: T) -> T:
    """Check that the Trainer spans the job's ranks, and return it."""
    package_of(trainer)
    check_ranks(trainer)
    return trainer


def adapt_trainers() -> None:
    for package in PACKAGES:
        _adapt(package)


def _adapt(package: Any) -> None:
    construct = package.Trainer.__init__

    @functools.wraps(construct)
    def construct_for_job(self: Any, *args: Any, **options: Any) -> None:
        given = options.get("callbacks")
        ours = any(isinstance(each, FleetTrainReportCallback) for each in (given if type(given) is list else [given]))
        if ours and (context := job_context()) and context.get_world_size() > 1:
            options = _options_for_job(package, context, options)
        if isinstance(options.get("strategy"), JobStrategy):
            options["strategy"] = options["strategy"]._for_package(package)
        construct(self, *args, **options)
        if (ours or isinstance(self.strategy, JobStrategy)) and job_context() and self.world_size > 1:
            self.callbacks.insert(0, ExactEvaluation(self))

    package.Trainer.__init__ = construct_for_job


def _options_for_job(package: Any, context: TrainContext, options: dict[str, Any]) -> dict[str, Any]:
    ranks, here = context.get_world_size(), context.get_local_world_size()
    strategy, devices = options.get("strategy", "auto"), options.get("devices", "auto")
    count = len(devices) if isinstance(devices, list) else devices
    if isinstance(count, int) and count > 0 and count * options.get("num_nodes", 1) != ranks:
        warnings.warn(f"the Trainer uses the job's {ranks} ranks, not devices={devices}", stacklevel=3)
    if isinstance(strategy, str) and strategy in _DDP:
        strategy = FleetDDPStrategy(**_DDP[strategy])
    if isinstance(strategy, JobStrategy):
        return {**options, "strategy": strategy, "devices": "auto", "num_nodes": 1}
    named = isinstance(strategy, str) and strategy.startswith(("ddp_spawn", "ddp_fork", "ddp_notebook"))
    if named or internals.starts_processes(strategy, package):
        raise ValueError("this strategy starts processes of its own, and Fleet has started the ranks; use 'ddp'")
    return {**options, "devices": here, "num_nodes": max(1, ranks // here)}
