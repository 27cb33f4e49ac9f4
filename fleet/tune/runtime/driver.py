"""The loop around a sweep's policy: it reads the journal, takes a step, commits it, and sometimes takes a snapshot."""

import contextlib
import functools
import json
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor

from fleet.client.driver_backend import DriverBackend, JournalPage, persistently
from fleet.model import layout
from fleet.model.errors import FormatError, StaleJournalError, StorageError, TuneError
from fleet.model.jobs import Job
from fleet.store.documents import Document
from fleet.store.objects.storage import open_storage
from fleet.tune.engine.definition import Definition
from fleet.tune.engine.policy import Policy
from fleet.tune.engine.row_handlers import FailFastError, NoTrialSucceededError
from fleet.tune.engine.trial_spec import TrialSpecBuilder
from fleet.tune.experiment import Trial
from fleet.tune.runtime import snapshots
from fleet.tune.runtime.storage_queries import StorageQueries
from fleet.tune.search import space

_SPACE_ROWS, _SPACE_CHARS = 200, 500
_GATHER_S = 0.04
_WELL_STOCKED = 12
"""With this many trials in the queue, a node that becomes free need not wait for the driver."""
_SNAPSHOT_EVERY_S = 10.0
_SNAPSHOT_SHARE = 0.02
"""The share of the driver's time that snapshots may take. They grow with the sweep, so they must get rarer."""


class Driver:
    def __init__(self, backend: DriverBackend, job: Job, definition: Definition) -> None:
        assert job.wanted.sweep
        self._backend, self._job, self._home = backend, job, open_storage(job.home)
        self._runs = [*job.wanted.sweep.earlier, job.id]
        self.policy = Policy(definition, TrialSpecBuilder(job.id, job.wanted, definition.resources, job.home))
        self._pending_rows: list[Document] = []
        self._cursor, self._step_id = 0, ""
        self._is_awaited = False
        """A trial has waited in a report for this sweep's decision, so others will."""
        self._snapshot_at = 0.0
        self._uploader = ThreadPoolExecutor(1, "snapshot")
        self._upload: Future[None] | None = None
        self._warned: set[str] = set()
        self._queries = StorageQueries(backend, job)
        # The sender of a task chooses its id, so another task may have the id that a trial would get.
        self._queries.may_have_lost_trials = job.drivers > 1 or job.task is not None
        self._clock_offset = persistently(backend.clock) - time.monotonic()

    def run(self) -> None:
        """Run the sweep to its end, and raise if it has failed."""
        policy = self.policy
        self._uploader.submit(self._store_space)
        snapshot = self._catch_up()
        for callback, state in zip(policy.definition.callbacks, snapshot.callbacks if snapshot else (), strict=False):
            if state is not None:
                callback.set_state(state)
        for callback in policy.definition.callbacks:
            tuning, stop = policy.definition.tune_config, policy.definition.run_config.stop
            callback.setup(stop=stop, num_samples=tuning.num_samples, total_num_samples=policy.total_trials)
        wait_s = 0.0
        while self._has_pending_restore() or not policy.has_ended:
            try:
                self._step(wait_s)
                wait_s = policy.max_wait_s
            except StaleJournalError:
                time.sleep(0.1)
                self._catch_up()
                self._queries.may_have_lost_trials = True
                wait_s = 0.0
        self._uploader.shutdown()
        if aborted := policy.state.aborted:
            raise (FailFastError if aborted["fail_fast"] else TuneError)(aborted["message"])
        if policy.definition.needs_success:
            _require_success(policy.state.trial_set.trials)

    def call_end_hooks(self) -> None:
        for callback in self.policy.definition.callbacks:
            callback.on_experiment_end(trials=self.policy.state.trial_set.trials)

    def _store_space(self) -> None:
        """Only the dashboard reads it, so the sweep does not check that it was stored."""
        rows = [(name, text[:_SPACE_CHARS]) for name, text in space.described(self.policy.definition.space)]
        described = {"version": 1, "parameters": rows[:_SPACE_ROWS], "total": len(rows)}
        self._home.put(layout.sweep_space(self._job.id), json.dumps(described).encode())

    def _step(self, wait_s: float) -> None:
        deadline = time.monotonic() + wait_s
        if wait_s and self._can_gather_rows():
            time.sleep(min(wait_s, _GATHER_S))
        self._read(0.0 if self._pending_rows else max(0.0, deadline - time.monotonic()))
        while not self._pending_rows and (left_s := deadline - time.monotonic()) > 0:
            self.policy.idle()
            self._read(left_s)
        rows, self._pending_rows, now = self._pending_rows, [], self._clock_offset + time.monotonic()
        self._is_awaited = self._is_awaited or any(row["kind"] == "result" and "token" in row for row in rows)
        result, step_id = self.policy.step(rows, now, self._queries), os.urandom(6).hex()
        persistently(lambda: self._backend.commit_step(step_id, now, result.commands, result.effects))
        self._step_id = step_id
        if self.policy.state.searcher_lacks_history:
            self._warn("the new searcher has not learnt from earlier trials that it would not have suggested")
        if self.policy.has_ended or time.monotonic() >= self._snapshot_at:
            self._snapshot()

    def _can_gather_rows(self) -> bool:
        """Whether a short delay holds nobody up. A step for every row would be a fifth of the cost of a short trial."""
        return not self._is_awaited and self.policy.pending_trials >= _WELL_STOCKED

    def _read(self, wait_s: float) -> None:
        while True:
            page = self._page(wait_s)
            self._pending_rows += [row for row in page.rows if row["kind"] != "step"]
            if page.is_last:
                return
            wait_s = 0.0 if self._pending_rows else wait_s

    def _page(self, wait_s: float = 0.0) -> JournalPage:
        page = persistently(lambda: self._backend.read_journal(wait_s))
        self._cursor = page.cursor
        return page

    def _has_pending_restore(self) -> bool:
        return any(row["kind"] == "submitted" for row in self._pending_rows)

    def _catch_up(self) -> snapshots.Snapshot | None:
        """Bring the policy up to the journal's last step, from the newest snapshot that is of any use."""
        while True:
            with contextlib.suppress(StaleJournalError):
                return self._catch_up_once()

    def _catch_up_once(self) -> snapshots.Snapshot | None:
        policy = self.policy
        for run in reversed(self._runs[policy.definition.renewed_after :]):
            try:
                snapshot = persistently(functools.partial(snapshots.load, self._home, run, policy.objects))
            except FormatError as error:
                self._warn(f"{error}, so its results are replayed, and callbacks do not get the state that it held")
                continue
            if snapshot and run == self._job.id:  # There has been a driver, even if Redis has forgotten it.
                self._queries.may_have_lost_trials = True
            if snapshot and self._replay(snapshot):
                break
        else:
            self._replay(snapshot := None)
        if policy.diverged and not policy.definition.renewed_after:
            self._warn(
                "the searcher or the scheduler did not repeat itself when the sweep's last steps were replayed, so it "
                "may be mistaken about those trials; have it draw only from a generator of its own"
            )
        return snapshot

    def _replay(self, snapshot: snapshots.Snapshot | None) -> bool:
        policy = self.policy
        if snapshot:
            policy.load_state(snapshot.state)
            snapshots.set_generators(snapshot.generators)
        else:
            policy.reset()
            snapshots.seed_generators(policy.definition.seed)
        expected, self._pending_rows = snapshot and snapshot.step, []
        run, cursor = (snapshot.run, snapshot.cursor) if snapshot else (self._runs[0], 0)
        persistently(lambda: self._backend.seek_journal(run, cursor))
        while rows := self._page().rows:
            for row in rows:
                if row["kind"] != "step":
                    self._pending_rows.append(row)
                elif expected:
                    if row["id"] != expected:
                        return False
                    expected = None
                else:
                    handled = sum(r["run"] != row["run"] or r["number"] <= row["cursor"] for r in self._pending_rows)
                    policy.replay(self._pending_rows[:handled], row["time"], row["tape"])
                    del self._pending_rows[:handled]
        return not expected

    def _snapshot(self) -> None:
        policy, started = self.policy, time.monotonic()
        if self._upload and not self._upload.done() and not policy.has_ended:
            return
        states = [callback.get_state() for callback in policy.definition.callbacks]
        snapshot = snapshots.Snapshot(
            self._job.id, self._cursor, self._step_id, policy.state, states, snapshots.generators()
        )
        try:
            data = snapshots.encode(snapshot, policy.objects)
        except Exception:
            self._warn(
                f"the sweep's state cannot be saved, since {snapshots.why_unpicklable(policy.state, states)}. "
                "If its driver is lost, or it is restored, every result since the last snapshot is replayed"
            )
        else:
            self._upload = self._uploader.submit(self._store, data)
        self._snapshot_at = started + max(_SNAPSHOT_EVERY_S, (time.monotonic() - started) / _SNAPSHOT_SHARE)

    def _store(self, data: bytes) -> None:
        try:
            self._home.put(layout.sweep_snapshot(self._job.id), data)
        except StorageError as error:
            self._warn(f"a snapshot of the sweep could not be stored: {error}")

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            persistently(lambda: self._backend.warn(text))


def _require_success(trials: list[Trial]) -> None:
    """Trials that were stopped or cancelled before they began count neither way."""
    failed = [trial for trial in trials if trial.status == Trial.ERROR]
    if failed and not any(trial.status != Trial.ERROR and (trial._attempt or trial.last_result) for trial in trials):
        count = f"all {len(failed)} trials failed" if len(failed) == len(trials) > 1 else "every trial failed"
        unstarted = f", apart from {len(trials) - len(failed)} that never began" if len(failed) < len(trials) else ""
        raise NoTrialSucceededError(f"{count}{unstarted}; `fleet trials` and `fleet logs` say why")
