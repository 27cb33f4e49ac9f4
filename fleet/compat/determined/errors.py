"""The exceptions that Determined's programs raise or catch."""

from typing import TYPE_CHECKING, NoReturn

from fleet.model.errors import ExperimentError, FleetError

InvalidExperimentException = InvalidConfigurationException = ExperimentError


class InvalidHP(Exception):
    """Raise this to end a trial, as a success, because its hyperparameters make no sense together."""


class CheckpointNotFound(FleetError, LookupError):
    """No checkpoint has that UUID."""


class ExplainsAbsentNames:
    """For the client's objects, which have only some of Determined's methods."""

    if not TYPE_CHECKING:  # A type checker would take any name to exist.

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(
                f"Fleet's {type(self).__name__} has no {name}. docs/migrating-determined.md lists what it has; to "
                "delete a job and its files, run `fleet rm`."
            )
