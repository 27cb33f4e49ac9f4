"""An experiment: one job, or a sweep."""

from collections.abc import Iterator

from fleet.client.job import Job
from fleet.compat.determined.experimental import checkpoints
from fleet.compat.determined.experimental.checkpoints import Checkpoint, HasCheckpoints, OrderBy
from fleet.compat.determined.experimental.trials import State, Trial, TrialSortBy, config_of
from fleet.launch import determined_ids
from fleet.model.errors import FleetError
from fleet.model.metrics import score
from fleet.store.jobs.history import FINISHED
from fleet.system.polling import wait_until


class Experiment(HasCheckpoints):
    def __init__(self, job: Job) -> None:
        self._job, self.id, self.config = job, determined_ids.number(job.id), config_of(job)
        self.description = self.config.get("description")
        self.reload()

    def reload(self) -> None:
        status = self._job.status()
        self.name, self.state = status["name"], State(status["state"])

    def wait(self, interval: float = 5.0) -> State:
        self._job.wait()
        self.reload()
        return self.state

    def activate(self) -> None:
        self._job.resume()

    def pause(self) -> None:
        self._job.pause()

    def cancel(self) -> None:
        self._job.cancel()

    kill = cancel

    def list_trials(self, sort_by: TrialSortBy = TrialSortBy.ID, order_by: OrderBy = OrderBy.ASC) -> list[Trial]:
        """By a metric, those that lack it come last."""
        trials = [Trial(Job(each["job"], self._job._backend)) for each in self._job.trials() if each["job"]]
        keyed = [(self._key(trial, TrialSortBy(sort_by)), trial) for trial in trials]
        known = sorted(
            ((key, trial) for key, trial in keyed if key is not None),
            key=lambda pair: pair[0],
            reverse=order_by is OrderBy.DESC,
        )
        return [trial for _, trial in known] + [trial for key, trial in keyed if key is None]

    get_trials = list_trials

    def iter_trials(self, sort_by: TrialSortBy = TrialSortBy.ID, order_by: OrderBy = OrderBy.ASC) -> Iterator[Trial]:
        return iter(self.list_trials(sort_by, order_by))

    def await_first_trial(self, interval: float = 0.1) -> Trial:
        job = self._job
        wait_until(lambda: any(each["job"] for each in job.trials()) or job.status()["state"] in FINISHED, None)
        if trials := self.list_trials():
            return trials[0]
        raise FleetError(f"experiment {job.id} has ended without a trial")

    def top_n_checkpoints(
        self, limit: int, sort_by: str | None = None, smaller_is_better: bool | None = None
    ) -> list[Checkpoint]:
        """The best checkpoint of each of the best trials."""
        by_trial: dict[int, Checkpoint] = {}
        for checkpoint in self._best_first(sort_by, smaller_is_better):
            by_trial.setdefault(checkpoint._trial.id, checkpoint)
        return list(by_trial.values())[:limit]

    def __repr__(self) -> str:
        return f"Experiment(id={self.id}, job={self._job.id})"

    def _checkpoints(self) -> list[Checkpoint]:
        return [checkpoint for trial in self.list_trials() for checkpoint in trial._checkpoints()]

    def _key(self, trial: Trial, sort_by: TrialSortBy) -> float | None:
        if sort_by is TrialSortBy.ID:
            return trial.id
        if sort_by is TrialSortBy.BATCHES_PROCESSED:
            return checkpoints.step_of(trial._job.trials()[0]["metrics"])
        scores = (score(metrics, self._searcher.get("metric")) for metrics in trial._validations.values())
        if not (values := [value for value in scores if value is not None]):
            return None
        if sort_by is TrialSortBy.LATEST_VALIDATION_METRIC:
            return values[-1]
        return min(values) if self._searcher.get("smaller_is_better", True) else max(values)
