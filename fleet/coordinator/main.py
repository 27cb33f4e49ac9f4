"""`fleet coordinator`: wait for the lease, lead while it lasts, and repeat."""

import contextlib
import functools
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import redis
import structlog

from fleet.coordinator.background import revocations
from fleet.coordinator.background.lease_renewal import LeaseRenewer
from fleet.coordinator.background.ownership import OwnershipChecker, OwnerUnknownError
from fleet.coordinator.dispatch import Dispatcher
from fleet.coordinator.loop import ServerChanged, Services, Term, stop_attempts
from fleet.coordinator.results.application import Application
from fleet.coordinator.supervision import Supervisor, suppress_and_log
from fleet.model.errors import FormatError, SpecError, StorageError
from fleet.model.events import Tick
from fleet.store.jobs import inbox
from fleet.store.objects.storage import check_at_start, open_storage
from fleet.store.objects.transfers import in_background
from fleet.store.ownership import OwnedError
from fleet.store.redis import keys, presence
from fleet.store.redis.address import Address
from fleet.store.redis.leader_state import LEASE_S, LeaderState, LeaseLost
from fleet.system import logs, versions
from fleet.system.settings import Settings

log = structlog.get_logger()

_STANDBY_POLL_S = 0.25


def serve(settings: Settings) -> None:
    versions.require_installed()
    address = Address(settings.required_redis_url())
    endpoints = webhook = monitor = webhook_sender = None
    if settings.webhook_url:
        from fleet.coordinator.background.webhooks import Webhook, WebhookSender

        webhook = Webhook(settings.webhook_url, settings.webhook_secret)
    if settings.http:
        from fleet.coordinator.metrics.endpoints import Monitor
        from fleet.system.endpoints import Endpoints

        endpoints = Endpoints(settings.http, "coordinator")
    celery = Application(address, settings)
    client, config = address.open()
    url = settings.storage or config.get("storage")
    if url is None:
        raise SpecError("FLEET_STORAGE is not set. Point it at s3://bucket/prefix, or a folder on every host.")
    storage = open_storage(url)
    check_at_start(storage)
    logs.configure(service="coordinator")
    stopping = threading.Event()

    def stop(*_: object) -> None:
        stopping.set()
        in_background(lambda: inbox.send(client, Tick(drained=False)))  # This wakes the decision loop.

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    supervisor, leader_state = Supervisor(), LeaderState(client, has_webhook=webhook is not None)
    ownership = OwnershipChecker(client, str(address), leader_state.identity, storage, settings.health_every_s)
    passing = contextlib.suppress(redis.RedisError, StorageError, OwnerUnknownError)
    with _stopping_if_taken_over(client, leader_state), passing:
        ownership.confirm()
    log.info("standing by", redis=str(address), storage=url)
    renewer = LeaseRenewer(client, leader_state, supervisor.problem)
    dispatcher = Dispatcher(address, client, storage, settings)
    supervisor.start("lease", renewer.run)
    supervisor.start("ownership", ownership.run)
    supervisor.start("revocations", functools.partial(revocations.listen, client, address.control_channel))
    if endpoints:
        endpoints.health_problem = supervisor.health_problem
        monitor = Monitor(endpoints, client, leader_state.identity, storage, settings.health_every_s, supervisor)
    if webhook:
        webhook_sender = WebhookSender(client, webhook, supervisor)
    elif settings.webhook_secret:
        log.warning("FLEET_WEBHOOK_SECRET has no effect without FLEET_WEBHOOK_URL")
    services = Services(
        client,
        storage,
        settings,
        leader_state,
        renewer,
        dispatcher,
        supervisor,
        ownership,
        celery,
        monitor,
        webhook_sender,
    )
    with _stopping_if_taken_over(client, leader_state):
        _stand_by(services, stopping)
    _leave(client, leader_state)
    if webhook_sender:
        webhook_sender.finish()
    log.info("stopped")


def _stand_by(services: Services, stopping: threading.Event) -> None:
    reachable = True
    while not stopping.is_set():
        if services.monitor:
            services.monitor.heartbeat()
        try:
            services.ownership.confirm()
            if services.leader_state.hold():
                log.info("leading")
                reachable = True
                Term(services).run(stopping)
        except LeaseLost:
            log.warning("lost the lease; standing by")
            continue
        except ServerChanged:
            log.warning("Redis has restarted or failed over")
            continue
        except (redis.RedisError, StorageError) as error:
            if reachable:
                away = "storage" if isinstance(error, StorageError) else "Redis"
                log.warning(f"{away} is away; retrying", error=str(error))
            reachable = False
        except OwnerUnknownError as error:
            if reachable:
                log.warning(str(error))
            reachable = False
        except (OwnedError, FormatError):
            raise
        except Exception as error:
            services.supervisor.record_death("the decision loop", error)
            with contextlib.suppress(redis.RedisError):
                services.leader_state.release()
            stopping.wait(4 * _STANDBY_POLL_S)  # This gives a standby time to take the lease.
        stopping.wait(_STANDBY_POLL_S)


@contextlib.contextmanager
def _stopping_if_taken_over(client: Any, leader_state: LeaderState) -> Iterator[None]:
    """If another fleet turns out to own the storage, stop this fleet's attempts before the process ends."""
    try:
        yield
    except OwnedError:
        with suppress_and_log("stopping this fleet's attempts"):
            deadline = time.monotonic() + 2 * LEASE_S  # A leader that has just died still has the lease.
            while client.exists(keys.NODES) and time.monotonic() < deadline:
                if leader_state.hold():
                    stop_attempts(client, leader_state, "another fleet has taken over the storage")
                    break
                time.sleep(_STANDBY_POLL_S)
        _leave(client, leader_state)
        raise


def _leave(client: Any, leader_state: LeaderState) -> None:
    with contextlib.suppress(redis.RedisError):
        leader_state.release()
        presence.withdraw(client, leader_state.identity)
