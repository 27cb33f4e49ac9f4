"""Callbacks that record each trial's results. Those for MLflow and W&B are in `mlflow` and `wandb`."""

from fleet.tune.logger.base import LoggerCallback
from fleet.tune.logger.files import CSVLoggerCallback, JsonLoggerCallback, TBXLoggerCallback

__all__ = ["CSVLoggerCallback", "JsonLoggerCallback", "LoggerCallback", "TBXLoggerCallback"]
