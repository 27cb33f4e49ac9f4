"""Transformers on Fleet. With `FleetTrainReportCallback`, a Trainer reports, saves and resumes."""

# ruff: noqa: E402

from fleet.system import versions

# Before the imports below, which would fail less clearly on other versions.
versions.require_module("transformers")
versions.require_module("accelerate")

from fleet.train.huggingface.transformers.batches import prepare_trainer
from fleet.train.huggingface.transformers.callback import FleetTrainReportCallback
from fleet.train.huggingface.transformers.resuming import adapt_trainers

__all__ = ["FleetTrainReportCallback", "RayTrainReportCallback", "prepare_trainer"]

RayTrainReportCallback = FleetTrainReportCallback

adapt_trainers()
