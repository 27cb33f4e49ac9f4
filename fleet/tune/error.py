"""Where Ray Tune's programs import this from."""

from fleet.model.errors import TuneError

__all__ = ["TuneError"]
