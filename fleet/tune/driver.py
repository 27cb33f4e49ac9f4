"""The loop around a sweep's policy: read the journal, take a step, commit it; now and then, take a snapshot."""

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import redis

from fleet.model import layout
from fleet.model.errors import FormatError, StorageError, TuneError
from fleet.model.events import Amended, Troubled
from fleet.model.spec import JobSpec
from fleet.model.state import Job, Steering
from fleet.store import inbox, journal, keys, manifests
from fleet.store.clock import shared_clock
from fleet.store.documents import Document
from fleet.store.storage import open_storage
from fleet.tune import effects, snapshots
from fleet.tune.definition import Definition
from fleet.tune.hearing import FailFastError
from fleet.tune.policy import Policy
from fleet.tune.workload import Pattern

T = TypeVar("T")

_SNAPSHOT_EVERY_S = 10.0
_SNAPSHOT_SHARE = 0.02
"""Of the driver's time. Snapshots grow with the sweep, so they must get rarer for a trial's cost to stay the same."""
_SUSPECT_LAUNCHES = 64
_LONGEST_WAIT_S = 1.0
"""A Redis that has lost its last writes numbers new entries below the cursor, so they do not end a wait."""


class Driver:
    def __init__(self, client: Any, job: Job, token: str, definition: Definition) -> None:
        assert job.wanted.sweep
        self._redis, self._job, self._home = client, job, open_storage(job.home)
        self._runs = [*job.wanted.sweep.earlier, job.id]
        self._token = token
        self._journal = journal.Journal(client, self._home, self._runs, token)
        self.policy = Policy(definition, Pattern(job.id, job.wanted, definition.shape, job.home))
        self._unheard: list[Document] = []
        self._step_id = ""
        self._snapshot_at = 0.0
        self._uploader = ThreadPoolExecutor(1, "snapshot")
        self._upload: Future[None] | None = None
        self._warned: set[str] = set()
        self._suspect = _SUSPECT_LAUNCHES if job.drivers > 1 else 0
        self._now = _persistently(lambda: shared_clock(client))

    def run(self) -> None:
        """To the end of the sweep. Raises if it has failed."""
        policy = self.policy
        snapshot = self._recall()
        for callback, state in zip(policy.definition.callbacks, snapshot.callbacks if snapshot else (), strict=False):
            if state is not None:
                callback.set_state(state)
        for callback in policy.definition.callbacks:
            tuning, stop = policy.definition.tune_config, policy.definition.run_config.stop
            callback.setup(stop=stop, num_samples=tuning.num_samples, total_num_samples=policy.total_trials)
        wait_s = 0.0
        while self._unheard_restores() or not policy.over:
            try:
                self._step(wait_s)
                wait_s = policy.patience_s
            except journal.Stale:
                time.sleep(0.1)
                self._recall()
                self._suspect = _SUSPECT_LAUNCHES
                wait_s = 0.0
        self._uploader.shutdown()
        if aborted := policy.memory.aborted:
            raise (FailFastError if aborted["fail_fast"] else TuneError)(aborted["message"])

    def say_goodbye(self) -> None:
        for callback in self.policy.definition.callbacks:
            callback.on_experiment_end(trials=self.policy.memory.roster.trials)

    def _step(self, wait_s: float) -> None:
        deadline = time.monotonic() + wait_s
        self._read()
        while not self._unheard and (left_s := deadline - time.monotonic()) > 0:
            with contextlib.suppress(redis.RedisError):
                self._journal.wait(min(left_s, _LONGEST_WAIT_S))
            self._read()
        rows, self._unheard, now = self._unheard, [], self._now()
        outcome = self.policy.step(rows, now)
        step = {"id": os.urandom(6).hex(), "time": now, "tape": outcome.tape}
        outbox = _persistently(lambda: self._outbox(outcome.effects))
        _persistently(lambda: self._journal.commit(step, outbox))
        self._step_id = str(step["id"])
        if self.policy.memory.untaught:
            self._warn("the new searcher has not learnt from earlier trials that it would not have suggested")
        if self.policy.over or time.monotonic() >= self._snapshot_at:
            self._snapshot()

    def _read(self) -> None:
        while rows := _persistently(self._journal.page):
            self._unheard += [row for row in rows if row["kind"] != "step"]
            if self._journal.caught_up:
                break

    @property
    def _was_restored(self) -> bool:
        return self.policy.memory.job_prefix != self.policy.memory.trial_prefix

    def _unheard_restores(self) -> bool:
        return any(row["kind"] == "submitted" for row in self._unheard)

    def _outbox(self, wanted: list[effects.Effect]) -> journal.Outbox:
        outbox = journal.Outbox(self._job.id)
        for effect in wanted:
            match effect:
                case effects.Launch():
                    outbox.submit(self._trial_job(effect))
                case Amended() if effect.donor:
                    outbox.send(dataclasses.replace(effect, spec=self._startable(effect.spec)))
                case effects.Proceed():
                    outbox.answer(effect.token, effect.report, effect.verdict)
                case effects.Say(text, warning=False):
                    outbox.note(text)
                case effects.Say(text):
                    outbox.send(Troubled(self._job.id, text))
                case _:
                    outbox.send(effect)
        return outbox

    def _trial_job(self, launch: effects.Launch) -> Job:
        spec = self._startable(launch.spec)
        job = Job(launch.job_id, spec, self._job.storage, self._job.home, launch.root, time.time())
        job.steering = Steering(rebased=0 if launch.rebased else None)
        if not launch.root.endswith(layout.job(job.id)):
            job.checkpoints = inbox.committed(job)
        elif self._suspect:
            self._clear(job.id)
        return job

    def _clear(self, job_id: str) -> None:
        """A Redis that lost a trial's making has left its id to be used again, perhaps for another config."""
        self._suspect -= 1
        # Asked in this order: if this driver has been replaced, the folder is that of its successor's trial.
        if self._home.keys(layout.job(job_id)) and self._redis.hexists(keys.PLANS, self._token):
            self._home.delete_folder(layout.job(job_id))
            self._suspect = _SUSPECT_LAUNCHES

    def _startable(self, spec: JobSpec) -> JobSpec:
        """Between two runs of a sweep, `fleet gc` or its user may have deleted a borrowed checkpoint."""
        if not (spec.trial and spec.trial.borrowed and spec.start_from and self._was_restored):
            return spec
        owner = open_storage(spec.start_from.rsplit("/", 3)[0])
        kept = [manifest["path"] for manifest in _persistently(lambda: manifests.read_all(owner))]
        if spec.start_from in kept or not kept:
            return spec
        self._warn(
            f"{spec.start_from} is gone, so trial {spec.trial.id} takes its donor's latest checkpoint, {kept[-1]}"
        )
        return spec.model_copy(update={"start_from": kept[-1]})

    def _recall(self) -> snapshots.Snapshot | None:
        """Bring the policy up to the journal's last step, from the newest snapshot that is of any use."""
        while True:
            with contextlib.suppress(journal.Stale):
                return self._recall_once()

    def _recall_once(self) -> snapshots.Snapshot | None:
        policy = self.policy
        for run in reversed(self._runs[policy.definition.renewed_after :]):
            try:
                snapshot = _persistently(functools.partial(snapshots.load, self._home, run, policy.objects))
            except FormatError as error:
                self._warn(f"{error}, so its results are replayed, and callbacks do not get the state that it held")
                continue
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
            policy.remember(snapshot.memory)
            snapshots.set_generators(snapshot.generators)
        else:
            policy.forget()
            snapshots.seed_generators(policy.definition.seed)
        expected, self._unheard = snapshot and snapshot.step, []
        _persistently(
            lambda: self._journal.seek(*((snapshot.run, snapshot.cursor) if snapshot else (self._runs[0], 0)))
        )
        while rows := _persistently(self._journal.page):
            for row in rows:
                if row["kind"] != "step":
                    self._unheard.append(row)
                elif expected:
                    if row["id"] != expected:
                        return False
                    expected = None
                else:
                    heard = sum(r["run"] != row["run"] or r["number"] <= row["cursor"] for r in self._unheard)
                    policy.replay(self._unheard[:heard], row["time"], row["tape"])
                    del self._unheard[:heard]
        return not expected

    def _snapshot(self) -> None:
        policy, started = self.policy, time.monotonic()
        if self._upload and not self._upload.done() and not policy.over:
            return
        states = [callback.get_state() for callback in policy.definition.callbacks]
        snapshot = snapshots.Snapshot(
            self._job.id, self._journal.cursor, self._step_id, policy.memory, states, snapshots.generators()
        )
        try:
            data = snapshots.encode(snapshot, policy.objects)
        except Exception:
            self._warn(
                f"the sweep's state cannot be saved, since {snapshots.obstacle(policy.memory, states)}. "
                "If its driver is lost, or it is restored, every result since it last could be is replayed"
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
            _persistently(lambda: inbox.send(self._redis, Troubled(self._job.id, text)))


def _persistently(action: Callable[[], T]) -> T:
    while True:
        try:
            return action()
        except (redis.RedisError, StorageError) as error:
            if isinstance(error, StorageError) and not error.transient:
                raise
        time.sleep(0.25)
