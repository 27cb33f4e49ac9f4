"""Determined's Python SDK, as far as it concerns experiments, trials and checkpoints."""

from fleet.compat.determined.experimental import client
from fleet.compat.determined.experimental.client import Checkpoint, Determined, Experiment, Trial

__all__ = ["Checkpoint", "Determined", "Experiment", "Trial", "client"]
