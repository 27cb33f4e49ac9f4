"""Schedulers decide, from their results, which trials go on."""

from fleet.tune.schedulers.async_hyperband import ASHAScheduler, AsyncHyperBandScheduler
from fleet.tune.schedulers.hyperband import HyperBandForBOHB, HyperBandScheduler
from fleet.tune.schedulers.median_stopping_rule import MedianStoppingRule
from fleet.tune.schedulers.pbt import PopulationBasedTraining
from fleet.tune.schedulers.trial_scheduler import FIFOScheduler, TrialScheduler

__all__ = [
    "ASHAScheduler",
    "AsyncHyperBandScheduler",
    "FIFOScheduler",
    "HyperBandForBOHB",
    "HyperBandScheduler",
    "MedianStoppingRule",
    "PopulationBasedTraining",
    "TrialScheduler",
]
