"""Works out a sweep's trials from the rows of its journal, without running any of the user's code."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from fleet.model import layout
from fleet.model.metrics import as_number, best, by_name, score
from fleet.model.records import FailureRecord, JobRecord, shown_failure
from fleet.store.documents import Document
from fleet.store.jobs.history import FINISHED


@dataclass
class TrialRecord:
    id: str
    name: str
    config: Document = field(default_factory=dict)
    pickled: str | None = None
    searched: list[str] = field(default_factory=list)
    job: str | None = None
    path: str | None = None
    state: str = "queued"
    stopped: bool = False
    """The scheduler or the time budget cut it short."""
    error: FailureRecord | None = None
    last: Document = field(default_factory=dict)
    score: float | None = None
    """Its last value of the sweep's metric, if that can be ranked, with higher being better."""
    history: list[Document] = field(default_factory=list)
    _source: tuple[str, int] | None = None
    _has_job: bool = False
    _ended: bool = False

    @property
    def label(self) -> str:
        return "stopped" if self.stopped and self.state in ("succeeded", "cancelled") else self.state

    def view(self) -> Document:
        shown = ("id", "job", "name", "state", "stopped", "config", "path")
        return {**{key: getattr(self, key) for key in shown}, "metrics": self.last, "error": shown_failure(self.error)}


class Trials:
    def __init__(self, record: JobRecord, *, histories: bool = False) -> None:
        sweep = (record["spec"] or {}).get("sweep") or {"metric": None, "mode": None, "trials": 1}
        self.metric: str | None = sweep["metric"]
        self.mode: str | None = sweep["mode"]
        self.planned: int | None = sweep["trials"]
        self.trials: dict[str, TrialRecord] = {}
        self._home, self._histories = record["home"], histories
        self._by_job: dict[str, TrialRecord] = {}

    def add(self, rows: Iterable[Document]) -> None:
        for row in rows:
            trial = self._by_job.get(row.get("job", ""))
            if row["kind"] == "step":
                for command in itertools.chain.from_iterable(row["tape"].values()):
                    self._apply(command)
            elif row["kind"] == "submitted":
                for trial in self._by_job.values():
                    if trial._has_job:
                        trial.state, trial._has_job = "succeeded" if trial._ended else "queued", False
                self._by_job = {}
            elif trial and row["kind"] == "result":
                self._add_result(trial, row)
            elif trial and row["kind"] == "trial":
                trial.state, trial.error = row["state"], row["error"] if row["state"] == "failed" else None
                trial._has_job = row["state"] not in FINISHED or row["abandoned"]
                trial._ended |= not trial._has_job

    def jobs(self) -> list[str]:
        return [trial.job for trial in self.trials.values() if trial.job]

    def best(self) -> TrialRecord | None:
        return best(self.trials.values(), lambda trial: trial.score)

    def _apply(self, command: Document) -> None:
        if command["op"] == "create":
            self.trials[command["trial"]] = TrialRecord(command["trial"], command["name"])
        if (trial := self.trials.get(command.get("trial", ""))) is None:
            return
        match command["op"]:
            case "create" | "amend":
                trial.config, trial.searched = command["params"], command["searched"]
                trial.pickled = command.get("pickled")
                if command.get("donor"):
                    trial._source = None  # It continues from another trial, so it repeats none of its own results.
                elif command.get("revert"):
                    trial._source = "", 0  # It goes back to its own checkpoint.
            case "launch":
                trial.job, trial.path = command["job"], layout.join(self._home, layout.job(command["folder"]))
                trial.state, trial._has_job = "queued", True
                self._by_job[command["job"]] = trial
            case "retry":
                trial.state, trial.error, trial.stopped, trial._ended = "queued", None, False, False
                if command["afresh"]:
                    trial.last, trial.score, trial.history = {}, None, []
            case "stop" if not trial._ended:
                trial.stopped, trial._ended = not command["done"], True
                if not trial._has_job and trial.state not in FINISHED:
                    trial.state = "succeeded" if trial.last else "cancelled"

    def _add_result(self, trial: TrialRecord, row: Document) -> None:
        metrics, source = row["metrics"], (row["job"], row["attempt"])
        if self._histories:
            if trial._source not in (None, source):
                _drop_repeated(trial.history, as_number(metrics["training_iteration"]))
            trial.history.append(metrics)
        trial.last, trial._source = metrics, source
        if self.metric and self.mode and self.metric in (values := by_name(metrics)):
            is_infinite = values[self.metric] in (math.inf, -math.inf)
            trial.score = None if is_infinite else score(values, self.metric, self.mode)


def _drop_repeated(history: list[Document], iteration: object) -> None:
    """A restarted trial goes over the iterations since its checkpoint again."""
    while (
        history
        and isinstance(iteration, int)
        and isinstance(last := as_number(history[-1]["training_iteration"]), int)
        and last >= iteration
    ):
        history.pop()
