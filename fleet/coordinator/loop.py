"""One term as leader: take events, decide, commit, and only then send."""

import contextlib
import os
import threading
from typing import TYPE_CHECKING, Any

import structlog

from fleet.coordinator.archivist import Archivist
from fleet.coordinator.dispatch import Dispatcher
from fleet.coordinator.intake import Intake
from fleet.coordinator.keeper import Keeper
from fleet.coordinator.liveness import Liveness
from fleet.coordinator.restorer import Restorer
from fleet.core import decide
from fleet.model import codec, commands, events
from fleet.model.commands import Decision
from fleet.model.errors import FleetError, FormatError
from fleet.store import keys
from fleet.store.address import FORMAT_VERSION
from fleet.store.clock import shared_clock
from fleet.store.history import History
from fleet.store.ledger import LEASE_S, Ledger
from fleet.store.storage import Storage
from fleet.system.settings import Settings

if TYPE_CHECKING:
    from fleet.coordinator.courier import Courier
    from fleet.coordinator.monitor import Monitor

log = structlog.get_logger()


class Term:
    def __init__(
        self,
        redis: Any,
        ledger: Ledger,
        keeper: Keeper,
        dispatcher: Dispatcher,
        storage: Storage,
        settings: Settings,
        monitor: "Monitor | None",
        courier: "Courier | None",
    ) -> None:
        self._redis, self._ledger, self._dispatcher, self._storage = redis, ledger, dispatcher, storage
        self._timeout_s, self._max_jobs = settings.node_timeout_s, settings.max_jobs
        self._keeper, self._monitor, self._courier = keeper, monitor, courier
        with keeper.busy():
            self._state = ledger.load()
        self._now = shared_clock(redis)
        self._over = threading.Event()
        self._archivist = Archivist(redis, storage, self._over)
        self._restorer = Restorer(redis, storage, self._over)

    def run(self, stopping: threading.Event) -> None:
        config = {"version": FORMAT_VERSION, "storage": self._storage.url, "node_timeout_s": self._timeout_s}
        self._redis.hset(keys.CONFIG, mapping={**config, "max_jobs": self._max_jobs})
        self._archivist.start()
        self._restorer.start()
        with contextlib.ExitStack() as term:
            term.callback(self._over.set)
            if self._courier:
                term.enter_context(self._courier.leading())
            if self._monitor:
                with self._keeper.busy():
                    term.enter_context(self._monitor.leading(self._state, self._now))
            self._lead(stopping)
        self._archivist.finish()

    def _lead(self, stopping: threading.Event) -> None:
        period_s = min(LEASE_S, self._timeout_s) / 4
        liveness = Liveness(self._redis, self._timeout_s, period_s)
        with self._keeper.busy():
            self._step([events.TookOver()], drained=False)
        intake, next_round = Intake(self._redis, self._storage, self._over), 0.0
        while True:
            self._beat()
            last, placing = stopping.is_set(), self._restorer.looked
            if placing and intake.ident is None:  # No sooner, or the restorer could enter its batch out of order.
                intake.start()
            batch: list[events.Event] = []
            if self._now() >= next_round:
                self._ledger.check()
                batch += liveness.lost(self._state)
                next_round = self._now() + period_s
            at_once = batch or last or (placing and self._state.replan)
            wake_at = 0.0 if at_once else min([next_round, *self._state.due.values()])
            entries, drained = self._ledger.take(wake_at - self._now())
            with self._keeper.busy():
                batch += filter(None, map(_decode, entries))
                batch += self._already_ended(batch)
                self._step(batch, drained=drained and placing and not last)
            if last:
                return

    def _already_ended(self, batch: list[events.Event]) -> list[events.Event]:
        """The core knows only unfinished jobs, and one that a newcomer comes after may have ended since it was sent."""
        history, found = History(self._redis, lambda: self._storage), []
        for job in (event.job for event in batch if isinstance(event, events.Submitted)):
            for other in (other for other in job.awaiting if other not in self._state.jobs):
                self._beat()  # Each of these may wait for storage, and that is no reason to be restarted.
                try:
                    state = history.record(other)["state"]
                except FleetError as error:
                    state = f"could not be read: {error}"
                if state not in ("queued", "running", "paused"):
                    found.append(events.Awaited(job.id, other, state))
        return list(found)

    def _step(self, batch: list[events.Event], *, drained: bool) -> None:
        decision = Decision(self._now(), os.urandom(8).hex())
        for event in (*batch, events.Tick(drained)):
            decide(self._state, event, decision)
        if batch or decision.jobs or decision.outlooks:
            self._ledger.commit(decision)
            self._dispatcher.send(decision.sends)
            self._archivist.notice(batch, decision)
            if self._monitor:
                self._monitor.committed(batch, decision)
            if self._courier and any(job.finished_at is not None for job in decision.jobs.values()):
                self._courier.ring()
            _log(batch, decision)

    def _beat(self) -> None:
        if self._monitor:
            self._monitor.beat()


def _decode(entry: bytes) -> events.Event | None:
    try:
        return codec.decode_event(entry)
    except (FormatError, ValueError) as error:
        log.error("skipped an event that cannot be read", error=str(error)[:500])
        return None


def _log(batch: list[events.Event], decision: Decision) -> None:
    for event in batch:
        if isinstance(event, events.NodeJoined):
            log.info("node is ready", node=event.info.name, warm=event.info.warm)
        elif isinstance(event, events.NodeGone):
            log.warning(f"node {event.state}", node=event.name, reason=event.reason)
        elif isinstance(event, events.Drained | events.Undrained):
            log.info(f"node {type(event).__name__.lower()}", node=event.name)
    for write in decision.writes:
        if isinstance(write, commands.Note):
            attempts = decision.jobs[write.job_id].attempts
            say = log.warning if write.warning else log.info
            say(write.text, job=write.job_id, attempt=attempts[-1].number if attempts else None)
