"""The table of a sweep's trials, as a client reads and shows it."""

from collections import Counter
from typing import Self

from fleet.client import views
from fleet.client.backend import Backend
from fleet.client.follow import read_rows
from fleet.model.metrics import flatten
from fleet.model.records import JobRecord
from fleet.store.documents import Document
from fleet.store.feeds.trials import TrialRecord, Trials
from fleet.system import terminal


class TrialTable(Trials):
    @classmethod
    def read(cls, backend: Backend, record: JobRecord, *, histories: bool = False, own: bool = True) -> Self:
        """Read the journals of the sweeps that this one restores and, with `own`, this sweep's journal too."""
        table = cls(record, histories=histories)
        earlier = record["spec"]["sweep"]["earlier"]
        for run in [*earlier, record["id"]] if own else earlier:
            table.add(read_rows(backend, run, "results", record["home"]))
        return table

    @classmethod
    def of_one(cls, record: JobRecord, last_report: Document | None) -> Self:
        """A table in which an ordinary job is the only trial."""
        table, status, spec = cls(record), views.status(record), record["spec"] or {}
        config = status["trial"]["config"] if status["trial"] else spec.get("params", {})
        table.trials[record["id"]] = TrialRecord(
            record["id"], status["name"], config, searched=list(flatten(config)), job=record["id"], path=record["root"],
            state=record["state"], error=record["error"], last=last_report["metrics"] if last_report else {},
        )  # fmt: skip
        return table

    def summary(self) -> Document:
        best = self.best()
        return {
            "metric": self.metric,
            "mode": self.mode,
            "planned": self.planned,
            "trials": dict(Counter(trial.label for trial in self.trials.values())),
            "best": best and best.view(),
        }

    def headline(self) -> str:
        line = f"{len(self.trials)}" + (f" of {self.planned}" if self.planned is not None else "")
        if counts := Counter(trial.label for trial in self.trials.values()):
            line += ": " + ", ".join(f"{count} {label}" for label, count in sorted(counts.items()))
        if (best := self.best()) and best.score is not None:
            value = -best.score if self.mode == "min" else best.score
            line += f"; best {terminal.cell(self.metric)} {terminal.cell(value)}, by {best.job}"
        return line
