"""Transformers on Fleet. With `FleetTrainReportCallback`, a Trainer reports, saves and resumes."""

from fleet.train.huggingface.transformers.batches import prepare_trainer
from fleet.train.huggingface.transformers.callback import FleetTrainReportCallback
from fleet.train.huggingface.transformers.resuming import adapt_trainers

__all__ = ["FleetTrainReportCallback", "RayTrainReportCallback", "prepare_trainer"]

RayTrainReportCallback = FleetTrainReportCallback

adapt_trainers()
