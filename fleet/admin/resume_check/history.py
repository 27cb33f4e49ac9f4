"""What a drilled job did, read from its results feed: its steps, saves, kills and reported metrics."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fleet.model import metrics
from fleet.model.resume_drill import ROW_KIND, Position
from fleet.store.documents import Document


class Step(NamedTuple):
    """Checksums of one optimizer step on one rank. None stands for what could not be seen."""

    weights: int | None = None
    optimizer: int | None = None
    rates: list[float] | None = None
    is_nan: bool | None = None
    batch: int | None = None
    new_pass: bool | None = None
    """A DataLoader began a pass for this step's batch."""
    gradients: int | None = None
    streams: dict[str, int] | None = None
    """The random streams after the step. The weights and the optimizer's state are from before it."""

    def differences(self, other: "Step") -> list[str]:
        """Of the parts that decide the step's result, those that differ."""
        parts = ("weights", "optimizer", "rates", "batch", "gradients")
        pairs = ((name, getattr(self, name), getattr(other, name)) for name in parts)
        return [name for name, ours, theirs in pairs if None not in (ours, theirs) and repr(ours) != repr(theirs)]


class Report(NamedTuple):
    attempt: int
    kind: str
    number: int
    """How many reports its attempt had made, counting this one."""
    steps: int
    """How many optimizer steps came before it, over all attempts."""
    values: dict[str, Any]


@dataclass
class Attempt:
    number: int
    resumed_at_report: int | None
    """How many reports its resume point's attempt had made. None if it was offered no checkpoint of the job's."""
    resumed_from_attempt: int = 0
    start: Position = field(default_factory=Position)
    killed_at: Position | None = None
    killed_at_time: float = math.inf
    """By the clock of rank 0's node."""
    steps: defaultdict[int, list[Step]] = field(default_factory=lambda: defaultdict(list))
    """By rank."""
    reports: defaultdict[int, list[Report]] = field(default_factory=lambda: defaultdict(list))
    """By rank. Their `steps` count from the attempt's start."""
    failures: list[Any] = field(default_factory=list)
    is_last: bool = True
    """Otherwise it has ended, and the job was to go on."""


class History:
    def __init__(self) -> None:
        self.attempts: list[Attempt] = []
        self.saves: list[Position] = []
        self.reports_at_saves: list[int] = []
        """For each save, how many reports and logs rank 0 had made in its attempt."""
        self.stopped_at: Position | None = None
        self.has_missed_commit = False
        """A save at which the job was to be killed or stopped was not committed, so it went on to the next."""
        self._serials: Counter[tuple[int, int]] = Counter()

    def add(self, row: Document) -> None:
        if row["kind"] == "started":
            origin = row["resume_from"] or {}
            self.attempts.append(Attempt(row["attempt"], origin.get("index"), origin.get("attempt", 0)))
        elif not self.attempts or row.get("attempt") != self.attempts[-1].number:
            return
        attempt = self.attempts[-1]
        if row["kind"] == "ended":
            attempt.failures, attempt.is_last = row["failures"], row["last"]
        elif row["kind"] == ROW_KIND:
            self._add_drill_row(attempt, row)
        elif row["kind"] in ("report", "log") and row["serial"] > self._serials[attempt.number, row["rank"]]:
            self._serials[attempt.number, row["rank"]] = row["serial"]
            steps, values = len(attempt.steps[row["rank"]]), metrics.flatten(row["metrics"])
            attempt.reports[row["rank"]].append(Report(attempt.number, row["kind"], row["index"], steps, values))

    def _add_drill_row(self, attempt: Attempt, row: Document) -> None:
        if row["event"] == "step":
            attempt.steps[row["rank"]].append(Step(*map(row.get, Step._fields)))
            return
        position = Position(steps=row["steps"], saves=row["saves"])
        match row["event"]:
            case "start":
                attempt.start = position
            case "save":
                self.saves.append(position)
                self.reports_at_saves.append(len(attempt.reports[0]))
            case "kill":
                attempt.killed_at, attempt.killed_at_time = position, row["time"]
            case "missed":
                self.has_missed_commit = True
            case "stop":
                self.stopped_at = position

    @property
    def has_steps(self) -> bool:
        return any(attempt.steps[0] for attempt in self.attempts)

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for attempt in self.attempts for rank in (*attempt.steps, *attempt.reports)})

    def steps(self, rank: int) -> dict[int, Step]:
        """The steps that led to the job's result, by their numbers from 1. What a kill undid is left out."""
        kept: dict[int, Step] = {}
        for attempt in self.attempts:
            kept = {number: step for number, step in kept.items() if number <= attempt.start.steps}
            kept.update(enumerate(attempt.steps[rank], attempt.start.steps + 1))
        return kept

    def reports(self, rank: int) -> list[Report]:
        """The reports and logs that led to the job's result. Without steps, logs cannot be placed, and are left out."""
        kept: list[Report] = []
        for attempt in self.attempts:
            own = [each._replace(steps=attempt.start.steps + each.steps) for each in attempt.reports[rank]]
            if self.has_steps:
                kept = [each for each in kept if each.steps <= attempt.start.steps] + own
            else:
                origin = attempt.resumed_from_attempt, attempt.resumed_at_report or 0
                kept = [each for each in kept if (each.attempt, each.number) <= origin]
                kept += [each for each in own if each.kind == "report"]
        return kept
