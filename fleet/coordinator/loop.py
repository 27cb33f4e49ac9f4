"""The leader's decision loop: take events, decide, commit, and only then send. Nothing here waits for storage."""

import contextlib
import os
import threading
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import structlog

from fleet.coordinator import autoscaled_pools
from fleet.coordinator.background.archiver import Archiver
from fleet.coordinator.background.cataloguer import Cataloguer
from fleet.coordinator.background.compactor import Compactor
from fleet.coordinator.background.intake import Intake
from fleet.coordinator.background.lease_renewal import LeaseRenewer
from fleet.coordinator.background.ownership import OwnershipChecker
from fleet.coordinator.background.reconciler import Reconciler, server_id
from fleet.coordinator.dead_letters import DeadLetters, Received
from fleet.coordinator.dependencies import DependencyResolver
from fleet.coordinator.dispatch import Dispatcher
from fleet.coordinator.liveness import Liveness, long_lost
from fleet.coordinator.node_closures import ClosureTracker
from fleet.coordinator.results.application import Application
from fleet.coordinator.results.sender import ResultSender
from fleet.coordinator.supervision import Supervisor, suppress_and_log
from fleet.core import decide
from fleet.model import commands, events
from fleet.model.commands import Decision
from fleet.model.errors import JobFault
from fleet.model.jobs import Job
from fleet.store import node_closures
from fleet.store.jobs import requests
from fleet.store.objects.storage import Storage
from fleet.store.redis import keys, presence
from fleet.store.redis.address import FORMAT_VERSION
from fleet.store.redis.leader_state import LEASE_S, LeaderState
from fleet.system.settings import Settings

if TYPE_CHECKING:
    from fleet.coordinator.background.webhooks import WebhookSender
    from fleet.coordinator.metrics.endpoints import Monitor

log = structlog.get_logger()

_TROUBLE_S = 10.0
"""A leader that is stopping leaves a commit to the next once its storage has been failing for this long."""


@dataclass(frozen=True)
class Services:
    """What a coordinator keeps from one term to the next."""

    redis: Any
    storage: Storage
    settings: Settings
    leader_state: LeaderState
    renewer: LeaseRenewer
    dispatcher: Dispatcher
    supervisor: Supervisor
    ownership: OwnershipChecker
    celery: Application
    monitor: "Monitor | None"
    webhook_sender: "WebhookSender | None"


class ServerChanged(Exception):
    """Redis has restarted or failed over, and the client has reconnected without an error."""


class _EventFault(Exception):
    """The core has raised for an entry of the inbox that does not belong to a job."""


class Term:
    """One period in which this coordinator leads, from taking the lease to losing or releasing it."""

    def __init__(self, services: Services) -> None:
        self._services, self._redis, self._leader_state = services, services.redis, services.leader_state
        self._now, self._term_ended = self._leader_state.clock(), threading.Event()
        self._archiver = Archiver(self._redis, services.storage, self._term_ended)
        self._reconciler = Reconciler(self._redis, services.storage, self._term_ended)
        self._dependencies = DependencyResolver(self._redis, services.storage, self._term_ended)
        self._results = ResultSender(self._redis, services.storage, services.celery, self._term_ended)
        self._catching_up = True
        """The inbox may still have events from before this term, and so from before a restart of Redis."""
        self._new_jobs: set[str] = set()
        self._faults: dict[str, str] = {}
        """Jobs for which the core has raised, and why, until their failure is committed."""
        self._abandoned: dict[str, str] = {}
        """Jobs that the core cannot even fail."""
        self._failing_entries: set[bytes] = set()
        self._troubled_at: dict[str, float] = {}
        self._last_commits: set[tuple[str, str]] | None = None

    def run(self, stopping: threading.Event) -> None:
        services, start = self._services, self._services.supervisor.start
        with contextlib.ExitStack() as term:
            term.callback(self._end)
            with services.renewer.busy():
                self._load(server_changed=self._reconciler.server_changed)
            config = {"version": FORMAT_VERSION, "storage": services.storage.url}
            limits = {"node_timeout_s": services.settings.node_timeout_s, "max_jobs": services.settings.max_jobs}
            self._redis.hset(keys.CONFIG, mapping=config | limits)
            services.ownership.wake()
            archiving = start("archiver", self._archiver.run, self._term_ended)
            compactor = Compactor(self._redis, services.storage.url, self._term_ended, services.supervisor)
            start("compactor", compactor.run, self._term_ended)
            start("cataloguer", Cataloguer(services.storage, self._term_ended).run, self._term_ended)
            start("job checker", self._reconciler.check_jobs, self._term_ended)
            start("result sender", self._results.run, self._term_ended)
            if services.webhook_sender:
                term.enter_context(services.webhook_sender.leading())
            self._lead(stopping)
        archiving.join()
        self._archiver.finish()

    def _end(self) -> None:
        self._term_ended.set()
        self._archiver.wake()
        self._results.wake()
        self._archiver.abandon()
        self._services.supervisor.notice = ""
        if self._services.monitor:
            self._services.monitor.stand_by()

    def _load(self, *, server_changed: bool) -> None:
        """Load the state. The inbox's cursor goes back to the last commit, so uncommitted events are read again."""
        self._state = self._leader_state.load()
        for job_id in self._abandoned:
            self._state.jobs.pop(job_id, None)
        unloaded = self._leader_state.unreadable | self._abandoned
        self._dead_letters = DeadLetters(self._redis, unloaded, self._failing_entries)
        self._closures = ClosureTracker(self._redis, self._state, self._now())
        self._took_over: events.TookOver | None = events.TookOver(server_changed)
        for job_id, why in self._leader_state.unreadable.items():
            log.error("cannot load a job, which waits for a coordinator that can", job=job_id, error=why)
        if self._services.monitor:
            with suppress_and_log("counting jobs"):
                self._services.monitor.lead(self._state, self._now)

    def _lead(self, stopping: threading.Event) -> None:
        services, timeout_s = self._services, self._services.settings.node_timeout_s
        period_s = min(LEASE_S, timeout_s) / 4
        liveness, next_round = Liveness(self._redis, timeout_s, period_s), 0.0
        intake, ready = None, self._reconciler.ready
        while True:
            if services.monitor:
                services.monitor.heartbeat()
            services.ownership.require()
            last, placing = stopping.is_set(), ready.is_set()
            if placing and intake is None:  # No sooner, or a message whose job Redis has lost would make it anew.
                intake = Intake(self._redis, services.storage, services.celery, self._results.wake, self._term_ended)
                services.supervisor.start("intake", intake.run, self._term_ended)
            noticed: list[events.Event] = []
            if self._now() >= next_round:
                self._leader_state.check()
                if server_id(self._redis) != self._reconciler.server:
                    raise ServerChanged
                noticed += [*liveness.lost(self._state), *long_lost(self._state, self._now())]
                services.supervisor.notice = "; ".join(
                    filter(None, (self._dead_letters.problem(), self._results.problem))
                )
                next_round = self._now() + period_s
            at_once = noticed or self._took_over or self._catching_up or (last and self._last_commits is None)
            at_once = at_once or (placing and not last and self._state.replan)
            wake_at = 0.0 if at_once else min([next_round, *self._state.due.values()])
            entries, drained = self._leader_state.take(wake_at - self._now())
            with services.renewer.busy():
                if not self._try_step(noticed, entries, place=drained and placing and not last):
                    continue
                if drained and self._catching_up:
                    self._start_checks()
            if last and self._may_stop(drained=drained):
                return

    def _start_checks(self) -> None:
        self._catching_up = False
        self._reconciler.check([job for job in self._state.jobs.values() if job.unchecked], self._new_jobs)
        if self._reconciler.server_changed:
            self._services.supervisor.start("reconciler", self._reconciler.restore_fleet, self._term_ended)

    def _may_stop(self, *, drained: bool) -> bool:
        """Whether the manifests that were being written have landed, or a standby is there to write them again."""
        commits = {
            (job.id, pending.id)
            for job in self._state.jobs.values()
            for pending in (job.attempt.pending if job.attempt else ())
            if pending.decided and time.monotonic() - self._troubled_at.get(job.id, time.monotonic()) < _TROUBLE_S
        }
        if self._last_commits is not None:
            self._last_commits &= commits
        elif drained:
            self._last_commits = commits
        return self._last_commits == set() or len(presence.coordinators(self._redis)) > 1

    def _try_step(self, noticed: list[events.Event], entries: list[bytes], *, place: bool) -> bool:
        """Returns False if the core raised. The batch is then read again, without the job or event at fault."""
        try:
            self._step([*map(Received, noticed), *self._dead_letters.read(entries, self._state.jobs)], place=place)
            return True
        except JobFault as fault:
            cause = fault.__cause__ or fault
            why = f"{type(cause).__name__}: {cause}"[:1000].encode(errors="backslashreplace").decode()
            (self._abandoned if fault.job_id in self._faults else self._faults)[fault.job_id] = why
            log.exception("could not decide for a job, which therefore fails", job=fault.job_id)
        except _EventFault:
            log.exception("could not act on an event, which is set aside")
        self._load(server_changed=bool(self._took_over and self._took_over.server_changed))
        return False

    def _step(self, received: list[Received], *, place: bool) -> None:
        decision, applied = Decision(self._now(), os.urandom(8).hex()), requests.Applied(self._redis)
        batch = self._fail_faulty(decision)
        if self._took_over:
            received = [Received(self._took_over), *received]
        for each in received:
            for event in self._admit(each, applied):
                self._decide(event, each.entry, decision)
                batch.append(event)
        decide(self._state, events.Tick(place), decision)
        extra = [*self._dead_letters.take_changes(), *applied.operations(self._state.jobs)]
        if not (received or decision.jobs or decision.pool_summaries or extra):
            return
        closures = self._closures.take_changes(decision)
        self._leader_state.commit(decision, [*extra, *node_closures.operations(closures)])
        self._services.dispatcher.store_closures(closures)
        inherited = list(self._state.jobs.values()) if self._took_over else []
        self._took_over, self._faults = None, {}
        self._failing_entries.clear()
        self._services.dispatcher.send(decision.sends)
        self._follow_up(inherited, batch, decision)
        self._observe(batch, decision)

    def _fail_faulty(self, decision: Decision) -> list[events.Event]:
        """Fail the jobs for which the core has raised, one at a time, since any of them may break the index."""
        faulty = [self._state.jobs.pop(job_id) for job_id in self._faults if job_id in self._state.jobs]
        batch: list[events.Event] = []
        for job in faulty:
            self._state.jobs[job.id] = job
            batch.append(events.DecisionFailed(job.id, self._faults[job.id]))
            decide(self._state, batch[-1], decision)
        return batch

    def _admit(self, received: Received, applied: requests.Applied) -> list[events.Event]:
        """The events to give the core for this one."""
        event, suspect = received.event, self._catching_up and self._reconciler.server_changed
        if isinstance(event, events.Submitted) and event.job.id not in self._state.jobs:
            if event.job.id in self._faults:
                self._state.jobs[event.job.id] = event.job
                return [events.DecisionFailed(event.job.id, self._faults[event.job.id])]
            autoscaled_pools.let_wait(self._redis, event.job)
            if suspect:  # It may have run already, in the writes that Redis has lost.
                event.job.unchecked = True
                self._new_jobs.add(event.job.id)
        elif isinstance(event, events.StorageChecked) and suspect:
            return []  # That check was made for an earlier Redis server.
        elif isinstance(event, events.Requested | events.Prioritized):
            return [event] if applied.admit(event, received.entry or b"") else []
        return self._closures.admit(received)

    def _decide(self, event: events.Event, entry: bytes | None, decision: Decision) -> None:
        try:
            decide(self._state, event, decision)
        except JobFault:
            raise
        except Exception as error:
            if entry is None:
                raise
            self._failing_entries.add(entry)
            raise _EventFault from error

    def _follow_up(self, inherited: list[Job], batch: list[events.Event], decision: Decision) -> None:
        """Start the background work that jobs wait for. `inherited` has every job if the state has just been loaded."""
        jobs = self._state.jobs
        submitted = [jobs[each.job.id] for each in batch if isinstance(each, events.Submitted) and each.job.id in jobs]
        self._dependencies.look_up(inherited or submitted, jobs, self._dead_letters.held)
        if not self._catching_up:
            self._reconciler.check([job for job in submitted if job.unchecked])
        changed = [*inherited, *decision.jobs.values()]
        self._dependencies.choose_starts(changed)
        self._results.notice(changed)

    def _observe(self, batch: list[events.Event], decision: Decision) -> None:
        monitor, webhook_sender = self._services.monitor, self._services.webhook_sender
        for event in batch:
            if isinstance(event, events.Troubled) and event.stuck:
                self._troubled_at.setdefault(event.job_id, time.monotonic())
            elif isinstance(event, events.ManifestWritten | events.DeletionEnded):
                self._troubled_at.pop(event.job_id, None)
        with suppress_and_log("waking the archiver"):
            self._archiver.notice(batch, decision)
        if monitor:
            with suppress_and_log("counting jobs"):
                monitor.committed(batch, decision)
        if webhook_sender and any(job.finished_at is not None for job in decision.jobs.values()):
            webhook_sender.wake()
        with suppress_and_log("logging"):
            _log(batch, decision)


def stop_attempts(client: Any, leader_state: LeaderState, reason: str) -> None:
    """For the leader of a fleet that has lost its storage: stop every node's ranks, and use storage no more.

    The jobs stay unfinished, and are checked against storage should this fleet ever own it again.
    """
    state, decision = leader_state.load(), Decision(leader_state.clock()(), os.urandom(8).hex())
    if not (ready := [node.info for node in state.nodes.values() if node.state == "ready"]) and not state.jobs:
        return
    client.hdel(keys.POSITION, "server")
    for info in ready:
        client.delete(keys.orders(info.incarnation))  # So that the ranks stop even if the core raises.
    for info in ready:
        decide(state, events.NodeGone(info.name, info.incarnation, "lost", reason), decision)
    decide(state, events.Tick(drained=False), decision)
    leader_state.commit(decision)


def _log(batch: list[events.Event], decision: Decision) -> None:
    for event in batch:
        if isinstance(event, events.NodeJoined):
            log.info("node is ready", node=event.info.name, warm=event.info.warm)
        elif isinstance(event, events.NodeGone):
            log.warning(f"node {event.state}", node=event.name, reason=event.reason)
        elif isinstance(event, events.NodeForgotten):
            log.info("node forgotten", node=event.name)
        elif isinstance(event, events.Drained | events.Undrained):
            log.info(f"node {type(event).__name__.lower()}", node=event.name)
    for write in decision.writes:
        if isinstance(write, commands.AppendLog):
            attempts = decision.jobs[write.job_id].attempts
            say = log.warning if write.warning else log.info
            say(write.text, job=write.job_id, attempt=attempts[-1].number if attempts else None)
