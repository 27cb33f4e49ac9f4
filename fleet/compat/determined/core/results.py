"""Turns the Core API's separate calls for metrics and for checkpoints into Fleet's results.

Determined pairs a checkpoint with a validation by their `steps_completed`, whichever comes first, and lets rank 0
report alone. In Fleet a checkpoint comes with its metrics, and ranks' parts are paired by their counts of reports. So:

- Each of rank 0's calls makes a report, which repeats what is already known of that step.
- A checkpoint that comes before its validation is kept until the coordinator has been told of that, which the worker
  also stores beside the checkpoint.
- Before a sharded checkpoint, the other ranks skip ahead to rank 0's count.
- A sweep's decision to halt the trial is not raised. It is kept for `should_preempt`, so that the program can save.
"""

import bisect
import contextlib
import os
import signal
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fleet.compat.determined.cluster_info import TrialInfo
from fleet.compat.determined.core.distributed import DistributedContext
from fleet.model.metrics import AWAITS_SCORE, lookup, score
from fleet.train import link, session, staging
from fleet.train.metrics import encode
from fleet.train.trial_progress import INTERIM, Halt

STEP = "step"
TRAINING, VALIDATION = "training", "validation"

STEPS_COMPLETED = "steps_completed"
"""Takes the place of STEP in a result that has a metric of that name, with another value."""


def prefix(group: str) -> str:
    """What the names of a group's metrics start with, except for rank 0's validation metrics."""
    return "train/" if group == TRAINING else f"{group}/"


class Results:
    def __init__(self, current: session.RankSession, peers: DistributedContext, trial: TrialInfo) -> None:
        self._session, self._peers, self._lock = current, peers, threading.RLock()
        searcher, storage = trial._config.get("searcher", {}), trial._config.get("checkpoint_storage", {})
        self.metric: str | None = searcher.get("metric")
        self.mode = "min" if searcher.get("smaller_is_better", True) else "max"
        self.halted = False
        """The sweep has stopped or paused the trial. Only rank 0 is told."""
        self.step, self._has_old_gate = trial._steps_completed, trial._trial_run_id > 1
        self.validates_first = False
        """The program has been seen to validate and then save, so a save with no validation will not get one."""
        self._best: list[tuple[float, str]] = []
        """The scores and UUIDs of this attempt's best checkpoints, of which the job keeps `_kept`. Higher is better."""
        self._kept = max(storage.get("save_trial_best", 1), storage.get("save_experiment_best", 0))
        self._known: dict[str, Any] = {}
        self._is_validated = self._lacks_time = False
        self._unscored_step = self.step if trial._trial_run_id > 1 else None
        """The step of the last checkpoint that came before its validation, until a later step is validated."""
        self._unscored: str | None = None
        """That checkpoint's UUID, if it is the latest and is not sharded."""
        if current.link.owner != link.pid:  # The rank is a launcher of the user's, and this is the process that trains.
            os.environ[link.OWNER_VARIABLE], current.link.owner = str(link.pid), link.pid
            current.link.greet()
            current.link.watch()

    def gate(self) -> Mapping[str, float]:
        """The values at which the sweep's scheduler next decides. Only rank 0 is told."""
        if (progress := self._session.progress) is None or self._peers.rank:
            return {}
        if progress.gate and self._has_old_gate:
            # A restarted trial is given its first gate again. The answer to any judged report has the present one.
            with self._as_the_rank():
                progress.gate, self._has_old_gate = None, False
                self._report({STEP: self.step, INTERIM: True}, is_judged=True)
        return progress.gate or {}

    @property
    def has_scheduler(self) -> bool:
        return self._session.progress is not None and self._session.progress.gate != {}

    def log(self, values: Mapping[str, Any]) -> None:
        self._session.emit(values, report=False)

    def add(self, group: str, step: int, metrics: Mapping[str, Any], *, interim: bool = False) -> None:
        """With `interim`, a validation need not have the value that the sweep's scheduler counts in."""
        named = {f"{prefix(group)}{name}": value for name, value in metrics.items()}
        if self._peers.rank or group not in (TRAINING, VALIDATION):
            if group == VALIDATION and self._session.progress:
                warnings.warn("the searcher sees only the validation metrics that rank 0 reports", stacklevel=4)
            self.log({STEP: step, **named})
            return
        with self._as_the_rank():
            self._move_to(step)
            self._known |= named if group == TRAINING else metrics
            if group == VALIDATION:
                self._is_validated, self._lacks_time = True, interim
            uuid = self._unscored if group == VALIDATION and step == self._unscored_step else None
            again = uuid if uuid and self._enters_best(uuid) else None
            if group == VALIDATION and self._unscored_step is not None:
                value = None if again else score(self._known, self.metric)
                self._session.link.ask("validated", step=step, score=value, metrics=encode(self._row()))
                self._unscored_step = None if step > self._unscored_step else self._unscored_step
            if again:
                self._save_again(again)
            else:
                self._report(self._row(), is_judged=group == VALIDATION)

    def save(self, draft: staging.Draft, uuid: str, step: int) -> None:
        """Commit a checkpoint that rank 0 has written alone."""
        with self._as_the_rank():
            row = self._note_save(uuid, step)
            self._unscored = None if self._is_scored() else uuid
            self._report(row, draft, name=uuid, complete=True)

    def save_shard(self, draft: staging.Draft, uuid: str, step: int) -> None:
        """Hand over this rank's part of a checkpoint. Every rank must call it."""
        worker, peers = self._session.link, self._peers
        with self._as_the_rank():
            counts = worker.ask("counts")
            reports, halted = peers.broadcast((counts["reports"], self.halted))
            if peers.rank:
                if halted and threading.current_thread() is threading.main_thread():
                    # The worker ends a rank as soon as it has made the report at which the trial was halted.
                    signal.signal(signal.SIGTERM, lambda *_: None)
                worker.tell("catch_up", counts={**counts, "reports": reports}, recent=[])
                self._report({STEP: step, INTERIM: True}, draft, name=uuid)
                peers.gather(None)
                return
            self._unscored, row = None, self._note_save(uuid, step)
            # Fleet may take rank 0's part for the whole if it hears from no other rank, so that part goes last.
            staged = staging.stage(worker, draft, replaces=True)
            peers.gather(None)
            self._report(row, staging.Draft(draft.size, draft.write, staged=staged), name=uuid)

    def delete(self, uuid: str) -> None:
        with self._lock:
            self._best = [each for each in self._best if each[1] != uuid]
            self._unscored = None if self._unscored == uuid else self._unscored
            self._session.link.tell("delete_checkpoint", folder=uuid)
            self._session.link.ask("counts")  # The answer shows that the worker has this, should the process end now.

    def _move_to(self, step: int) -> None:
        if step != self.step:
            self.step, self._known, self._is_validated = step, {}, False

    def _row(self) -> dict[str, Any]:
        is_result = self._is_validated and not self._lacks_time
        own = {STEP if self._known.get(STEP, self.step) == self.step else STEPS_COMPLETED: self.step}
        return {**own, **self._known, **({} if is_result else {INTERIM: True})}

    def _is_scored(self) -> bool:
        return self.metric is None or lookup(self._known, self.metric) is not None

    def _score(self) -> float | None:
        return score(self._known, self.metric, self.mode)

    def _note_save(self, uuid: str, step: int) -> dict[str, Any]:
        """Returns the checkpoint's metrics."""
        self._move_to(step)
        self.validates_first |= self._is_validated
        self._enters_best(uuid)
        if self._is_scored():
            return self._row()
        self._unscored_step = step
        # A sweep takes any true value of INTERIM to excuse a missing metric.
        return self._row() if self.validates_first else {**self._row(), INTERIM: AWAITS_SCORE}

    def _enters_best(self, uuid: str) -> bool:
        """Whether a checkpoint of this step would be among those that the job keeps. If so, it is counted as one."""
        if (value := self._score()) is None:
            return False
        bisect.insort(self._best, (value, uuid))
        return len(self._best) <= self._kept or self._best.pop(0)[0] < value

    def _save_again(self, uuid: str) -> None:
        """Commit it again with its score in its manifest, where `JOB:best` finds it. The first copy is pruned."""
        latest, self._unscored, self._unscored_step = self._session.latest_checkpoint(), None, None
        assert latest
        draft = staging.copy_of(Path(latest.path), may_be_empty=False)
        self._report(self._row(), draft, is_judged=True, name=uuid, complete=True)

    def _report(
        self, row: dict[str, Any], draft: staging.Draft | None = None, *, is_judged: bool = False, **options: Any
    ) -> None:
        progress = self._session.progress
        if progress:
            progress.leaving = self.halted or not is_judged
        try:
            self._session.emit(row, draft, report=True, **options)
        except Halt:
            assert progress
            self.halted, progress._halt = True, None
        if draft or threading.current_thread() is not threading.main_thread():
            self._session.link.ask("counts")  # The answer shows that the worker has this, before anything else is sent.

    @contextlib.contextmanager
    def _as_the_rank(self) -> Iterator[None]:
        """Let any thread report. Its part of a sharded checkpoint would otherwise be committed as a whole one."""
        with self._lock:
            is_main = threading.current_thread() is threading.main_thread()
            self._session._reporting_thread = None if is_main else threading.get_ident()
            try:
                yield
            finally:
                self._session._reporting_thread = None
