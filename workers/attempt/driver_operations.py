"""What a worker does in Redis for one driver. Beyond a client's calls, it acts only on that driver's own job."""

import functools
import json
import re
import time
from dataclasses import replace
from typing import Any

from fleet.client.backend import Backend
from fleet.client.direct import guarded_files
from fleet.client.direct.backend import DirectBackend
from fleet.client.direct.guard import Guard
from fleet.client.driver_backend import JournalPage
from fleet.model import codec, layout
from fleet.model.effects import Effect, Launch, Log, Verdict
from fleet.model.errors import FleetError, FormatError, UnavailableError
from fleet.model.events import Amended, Lent, Troubled
from fleet.model.jobs import Job, Steering
from fleet.model.spec import JobSpec, Sweep
from fleet.model.users import Caller, Role
from fleet.store import users
from fleet.store.documents import Document
from fleet.store.feeds import journal
from fleet.store.jobs import inbox, runs
from fleet.store.objects.roots import Roots
from fleet.store.objects.storage import open_storage
from fleet.store.redis import attempt_stream, keys, presence
from fleet.store.redis.transactions import guarded, packed
from workers.attempt.context import AttemptContext
from workers.node import run_as

FILE_METHODS = {"sign_read", "write_file"}

_LOGGERS_FILE = re.compile(r"jobs/([\w-]+)/(progress\.csv|result\.json|params\.json|events\.out\.tfevents\.[\w.-]+)")
_ANSWER_WAIT_MS = 500
_LONGEST_WAIT_S = 1.0
"""A Redis that has lost its last writes numbers new entries below the cursor, so they do not end a wait."""

_IF_LIVE = guarded("if redis.call('HEXISTS', KEYS[1], ARGV[1]) == 0 then return 0 end", arguments=1)


class DriverOperations(DirectBackend):
    """`DriverBackend`, which documents each method. They block, and are called in threads."""

    def __init__(self, ctx: AttemptContext) -> None:
        super().__init__(replace(ctx.node.settings, storage=ctx.plan.storage))
        address = ctx.node.redis_address
        self.attach(address, address.connect(run_as.own_files), ctx.plan.storage)
        self._plan, self._job_id, self._token = ctx.plan, ctx.job_id, ctx.token
        self._runs = [*ctx.spec.sweep.earlier, ctx.job_id] if ctx.spec.sweep else []
        others = [root for root in ctx.spec.confined_to if root != ctx.plan.storage]
        self._roots = Roots(ctx.plan.storage, others) if ctx.spec.confined_to else None
        self._waiting_tokens: set[str] = set()
        """The attempts whose reports, read since the last step, are waiting for a verdict."""
        self._attempts: dict[str, attempt_stream.Messages] = {}

    def call(self, method: str, arguments: dict[str, Any]) -> Any:
        """A job that came through a server, or whose fleet has users, acts as its owner, but never as an admin."""
        self._require(method not in FILE_METHODS or bool(self._roots), "use its worker's keys in place of its own")
        if not (hasattr(Backend, method) and (self._roots or users.exist(self._redis))):
            return getattr(self, method)(**arguments)
        return getattr(self._guard(), method)(**arguments)

    def sign_read(self, operation: str, arguments: dict[str, str | int]) -> str:
        from fleet.store.objects import s3_signing

        assert self._roots
        return s3_signing.read_url(self._roots.all, operation, arguments)

    def write_file(self, location: str, data: bytes) -> None:
        assert self._roots
        own = (layout.sweep_space(self._job_id), layout.sweep_snapshot(self._job_id)) if self._runs else ()
        logged = _LOGGERS_FILE.fullmatch(key := location.removeprefix(f"{self._plan.home}/"))
        if key in own or (logged and self._is_own_trial(logged[1])):
            open_storage(self._plan.home).put(key, data)
        else:
            guarded_files.write(self, self._guard(), self._roots, location, data)

    def user(self) -> str | None:
        """What a job submits belongs to that job's owner, and not to the account that runs the worker."""
        return self._own_job.owner

    def warn(self, text: str) -> None:
        inbox.send(self._redis, Troubled(self._job_id, text))

    def describe_sweep(self, sweep: Sweep) -> None:
        spec = self._plan.spec
        self._require(bool(spec.sweep and spec.sweep.section), "describe a sweep that did not come through the queue")
        assert spec.sweep
        known = spec.sweep.model_copy(update=sweep.model_dump(include={"metric", "mode", "trials", "python"}))
        event = Amended(self._job_id, spec.model_copy(update={"sweep": known}))
        self._write_if_live("XADD", keys.EVENTS, "*", "e", codec.encode_event(event))

    def clock(self) -> float:
        seconds, microseconds = self._redis.time()
        return float(seconds + microseconds / 1e6)

    def seek_journal(self, run: str, cursor: int) -> None:
        self._require(run in self._runs, f"read the journal of {run}")
        try:
            presence.require_upgraded_leader(self._redis)
        except FormatError as error:  # An older coordinator would drop the trials, so the driver waits for a newer one.
            raise UnavailableError(str(error)) from None
        self._journal.seek(run, cursor)

    def read_journal(self, wait_s: float) -> JournalPage:
        rows = self._journal.page()
        if wait_s > 0 and (self._journal.caught_up or not rows) and all(row["kind"] == "step" for row in rows):
            self._journal.wait(min(wait_s, _LONGEST_WAIT_S))
            rows += self._journal.page()
        self._waiting_tokens.update(row["token"] for row in rows if "token" in row)
        return JournalPage(rows, self._journal.cursor, self._journal.caught_up or not rows)

    def commit_step(self, step_id: str, now: float, commands: dict[str, list[Document]], effects: list[Effect]) -> None:
        outbox = journal.Outbox(self._job_id)
        for effect in effects:
            match effect:
                case Launch():
                    outbox.submit(self._trial_job(effect))
                case Verdict():
                    self._require(effect.token in self._waiting_tokens, "answer a report that it has not read")
                    outbox.answer(effect.token, effect.report, effect.verdict)
                case Log(text, warning=False):
                    outbox.note(text)
                case Log(text):
                    outbox.send(Troubled(self._job_id, text))
                case Lent():
                    self._require(effect.job_id == self._job_id, f"change the loans of {effect.job_id}")
                    outbox.send(effect)
                case _:
                    self._require(self._is_own_trial(effect.job_id), f"steer job {effect.job_id}")
                    outbox.send(
                        replace(effect, spec=self._trial_spec(effect.spec)) if isinstance(effect, Amended) else effect
                    )
        self._journal.commit({"id": step_id, "time": now, "tape": commands}, outbox)
        self._waiting_tokens.clear()

    def lend(self, checkpoint_ids: list[str]) -> bool:
        # Retention marks a checkpoint, and reads its whole inbox before it deletes it. So one that has no mark after
        # the loan has been sent is safe.
        inbox.send(self._redis, Lent(self._job_id, checkpoint_ids, additional=True))
        return not any(self._redis.exists(keys.deletion_mark(each)) for each in checkpoint_ids)

    def callback_progress(self) -> tuple[int, int]:
        attempt, index = json.loads(self._redis.hget(keys.cursors(self._job_id), "callbacks") or "[0, 0]")
        return attempt, index

    def save_callback_progress(self, attempt: int, index: int) -> None:
        self._write_if_live("HSET", keys.cursors(self._job_id), "callbacks", json.dumps([attempt, index]))

    def call_ranks(self, token: str, number: int, call: str) -> None:
        if self._messages(token):
            entry = attempt_stream.encode(f"call:{number}", attempt_stream.DRIVER, call)
            self._write_if_live("XADD", keys.attempt_stream(token), "NOMKSTREAM", "*", "d", entry)

    def rank_answers(self, token: str, number: int, world_size: int) -> list[str] | None:
        if (messages := self._messages(token)) is None:
            return None
        answers = messages.topics[f"answer:{number}"]
        if len(answers) < world_size:
            messages.add(self._redis.xread({keys.attempt_stream(token): messages.cursor}, block=_ANSWER_WAIT_MS))
        return [answers[rank] for rank in range(world_size)] if len(answers) >= world_size else []

    @functools.cached_property
    def _journal(self) -> journal.Journal:
        self._require(bool(self._runs), "use a journal, which only a sweep has")
        return journal.Journal(self._redis, open_storage(self._plan.home), self._runs, self._token)

    @functools.cached_property
    def _own_job(self) -> Job:
        """As it was when first asked for."""
        return codec.from_document(Job, self.get(self._job_id))

    def _trial_job(self, launch: Launch) -> Job:
        is_new_id = launch.job_id.startswith(f"{self._job_id}-")
        self._require(is_new_id and self._is_own_trial(launch.folder), f"start job {launch.job_id} in {launch.folder}")
        home = self._plan.home
        root = layout.join(home, layout.job(launch.folder))
        job = Job(launch.job_id, self._trial_spec(launch.spec), self._plan.storage, home, root, time.time())
        sweep = self._own_job
        job.features = sweep.features  # Trials run the sweep's pickled function, so they need the nodes that it needs.
        job.owner, job.tags, job.git = sweep.owner, sweep.tags, sweep.git
        job.steering = Steering(rebased=0 if launch.rebased else None)
        if launch.folder != job.id:
            job.checkpoints = runs.stored_checkpoints(job)
        return job

    def _is_own_trial(self, job_id: str) -> bool:
        """A restored sweep's first step may still act on reports from the trials of its earlier runs."""
        return any(job_id.startswith(f"{run}-") for run in self._runs)

    def _trial_spec(self, spec: JobSpec) -> JobSpec:
        """Check a spec that the driver has made. A trial has no more rights than its sweep."""
        is_own = spec.trial is not None and spec.trial.sweep == self._job_id and spec.sweep is None
        self._require(is_own, "give a spec that is not for one of its trials")
        if self._roots is None:
            return spec
        self._roots.require_for_start(spec.start_from)
        return spec.model_copy(update={"confined_to": self._roots.all})

    def _guard(self) -> Guard:
        owner, roots = users.by_name(self._redis, self.user() or ""), self._roots
        role: Role = "viewer" if owner and owner.role == "viewer" else "user"
        users.acting.set(Caller(self.user(), role, f"job {self._job_id}"))  # Each connection has its own thread.
        return Guard(self, (lambda: roots) if roots else None)

    def _messages(self, token: str) -> attempt_stream.Messages | None:
        """Return what has been read from the stream of one of the job's attempts, or None if the attempt is over."""
        if token in self._attempts:
            return self._attempts[token] if self._redis.hexists(keys.PLANS, token) else None
        if (plan := self._redis.hget(keys.PLANS, token)) is None:
            return None
        self._require(json.loads(plan)["job_id"] == self._job_id, "talk to another job's ranks")
        self._attempts = {token: attempt_stream.Messages()}  # The job's earlier attempts are over.
        return self._attempts[token]

    def _write_if_live(self, *operation: str | bytes) -> None:
        """A driver that has been replaced writes nothing."""
        self._redis.register_script(_IF_LIVE)([keys.PLANS], [self._token, *packed([operation])])

    def _require(self, allowed: bool, action: str) -> None:
        if not allowed:
            raise FleetError(f"the driver of job {self._job_id} may not {action}")
