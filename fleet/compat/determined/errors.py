"""The exceptions that Determined's programs raise or catch."""

from fleet.model.errors import ExperimentError, FleetError

InvalidExperimentException = InvalidConfigurationException = ExperimentError


class InvalidHP(Exception):
    """Raise this to end a trial, as a success, because its hyperparameters make no sense together."""


class CheckpointNotFound(FleetError, LookupError):
    """No checkpoint has that UUID."""
