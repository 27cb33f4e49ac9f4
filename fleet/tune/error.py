"""Exports `TuneError` from the module that Ray Tune's programs import it from."""

from fleet.model.errors import TuneError

__all__ = ["TuneError"]
