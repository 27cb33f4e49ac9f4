"""Lengths of training in batches, epochs or records, and a Trial's position in those units."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar


@dataclass(frozen=True)
class Length:
    value: int
    unit: ClassVar[str]

    def __post_init__(self) -> None:
        if isinstance(self.value, bool) or not hasattr(self.value, "__index__") or self.value < 0:
            raise ValueError(f"{type(self).__name__} takes a whole number, 0 or more (got {self.value!r})")


class Batch(Length):
    unit = "batches"


class Epoch(Length):
    unit = "epochs"


class Record(Length):
    unit = "records"


KINDS = {kind.unit: kind for kind in (Batch, Epoch, Record)}


def as_length(given: Any, name: str) -> Length | None:
    """From a Length, a count of batches, or `{unit: count}` as in an experiment file. Nothing and 0 are None."""
    if isinstance(given, Mapping) and len(given) == 1 and given.keys() <= KINDS.keys():
        given = next(KINDS[unit](count) for unit, count in given.items())
    elif isinstance(given, int):
        given = Batch(given)
    if not isinstance(given, Length | None):
        raise TypeError(f"{name} should be a Batch or an Epoch, not {given!r}")
    return given if given and given.value else None


@dataclass
class Position:
    step: int
    """The records in a global batch."""
    epoch_length: int | None
    batches: int = 0
    shift: int = 0
    """What to add to `batches` for the position in the data. It is 0 unless a restart changed the global batch."""

    @property
    def epoch(self) -> int:
        return (self.batches + self.shift) // self.epoch_length if self.epoch_length else 0

    @property
    def in_epoch(self) -> int:
        return (self.batches + self.shift) % self.epoch_length if self.epoch_length else self.batches

    def counters(self) -> dict[str, float]:
        epochs = {"epochs": (self.batches + self.shift) / self.epoch_length} if self.epoch_length else {}
        return {"batches": self.batches, **epochs, "records": self.batches * self.step}

    def batch_at(self, unit: str, amount: float) -> int:
        """The first count of batches at which that counter has reached `amount`."""
        if unit != "epochs":
            return math.ceil(amount / (self.step if unit == "records" else 1))
        if not self.epoch_length:
            raise ValueError("the training data has no length, so give lengths in batches, or set records_per_epoch")
        batches = math.floor(amount * self.epoch_length)
        return batches + (batches / self.epoch_length < amount) - self.shift

    def end_of(self, length: Length) -> int:
        """In batches. Records that do not fill a last batch are left out."""
        return (
            max(1, length.value // self.step) if length.unit == "records" else self.batch_at(length.unit, length.value)
        )

    def next_of(self, period: Length | None) -> float:
        """The count of batches at which the period next comes round."""
        if period is None:
            return math.inf
        shift = self.shift if period.unit == "epochs" else 0
        every = self.end_of(period) + shift
        return self.batches + every - (self.batches + shift) % every

    def next_gate(self, gate: Mapping[str, float]) -> float:
        """The count of batches at which one of the counters next reaches its value in `gate`."""
        counters = self.counters()
        ahead = {unit: at for unit, at in gate.items() if unit in KINDS and counters.get(unit, at) < at}
        return min((self.batch_at(unit, at) for unit, at in ahead.items()), default=math.inf)

    def resume_from(self, saved: "Position") -> None:
        self.batches = saved.batches
        if self.epoch_length and saved.epoch_length:
            within = min(saved.in_epoch * saved.step // self.step, self.epoch_length - 1)
            self.shift = saved.epoch * self.epoch_length + within - self.batches
