"""Ways to describe and start a job: job files, experiment files, launch layers and Trial classes."""

from fleet.launch.info import ExperimentInfo, get_experiment

__all__ = ["ExperimentInfo", "get_experiment"]
