"""Every decision that the coordinator makes, with no I/O: time and randomness come in as values."""

from fleet.core.decide import decide

__all__ = ["decide"]
