"""`fleet coordinator`: wait for the lease, lead while it lasts, and repeat."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import redis
import structlog

from fleet.coordinator.background.lease_renewal import Keeper
from fleet.coordinator.background.ownership import Owner
from fleet.coordinator.dispatch import Dispatcher
from fleet.coordinator.loop import ServerChanged, Services, Term, stop_attempts
from fleet.coordinator.supervision import Supervisor, shielded
from fleet.model.errors import FormatError, SpecError, StorageError
from fleet.model.events import Tick
from fleet.store.jobs import inbox
from fleet.store.objects.storage import check_at_start, open_storage
from fleet.store.ownership import OwnedError
from fleet.store.redis import keys, presence
from fleet.store.redis.address import Address
from fleet.store.redis.leader_state import LEASE_S, LeaseLost, Ledger
from fleet.system import logs, versions
from fleet.system.settings import Settings

log = structlog.get_logger()

_STANDBY_POLL_S = 0.25


def serve(settings: Settings) -> None:
    versions.require_installed()
    address = Address(settings.required_redis_url())
    endpoints = webhook = monitor = courier = None
    if settings.webhook_url:
        from fleet.coordinator.background.webhooks import Courier, Webhook

        webhook = Webhook(settings.webhook_url, settings.webhook_secret)
    if settings.http:
        from fleet.coordinator.metrics.endpoints import Monitor
        from fleet.system.endpoints import Endpoints

        endpoints = Endpoints(settings.http, "coordinator")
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
        threading.Thread(target=wake, daemon=True).start()

    def wake() -> None:
        with contextlib.suppress(redis.RedisError):
            inbox.send(client, Tick(drained=False))

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    supervisor, ledger = Supervisor(), Ledger(client, has_webhook=webhook is not None)
    owner = Owner(client, str(address), ledger.identity, storage, settings.health_every_s)
    with _giving_way(client, ledger), contextlib.suppress(redis.RedisError, StorageError):
        owner.confirm()
    log.info("standing by", redis=str(address), storage=url)
    keeper, dispatcher = Keeper(client, ledger, supervisor.problem), Dispatcher(address, client, storage, settings)
    supervisor.start("lease", keeper.run)
    supervisor.start("ownership", owner.run)
    if endpoints:
        endpoints.illness = supervisor.illness
        monitor = Monitor(endpoints, client, ledger.identity, storage, settings.health_every_s, supervisor)
    if webhook:
        courier = Courier(client, webhook, supervisor)
    elif settings.webhook_secret:
        log.warning("FLEET_WEBHOOK_SECRET has no effect without FLEET_WEBHOOK_URL")
    services = Services(client, storage, settings, ledger, keeper, dispatcher, supervisor, owner, monitor, courier)
    with _giving_way(client, ledger):
        _stand_by(services, stopping)
    _leave(client, ledger)
    if courier:
        courier.finish()
    log.info("stopped")


def _stand_by(services: Services, stopping: threading.Event) -> None:
    reachable = True
    while not stopping.is_set():
        if services.monitor:
            services.monitor.beat()
        try:
            services.owner.confirm()
            if services.ledger.hold():
                with shielded("logging"):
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
        except (OwnedError, FormatError):
            raise
        except Exception as error:
            services.supervisor.record_death("the decision loop", error)
            with contextlib.suppress(redis.RedisError):
                services.ledger.release()
            stopping.wait(4 * _STANDBY_POLL_S)  # A standby may fare better.
        stopping.wait(_STANDBY_POLL_S)


@contextlib.contextmanager
def _giving_way(client: Any, ledger: Ledger) -> Iterator[None]:
    """If another fleet turns out to own the storage, stop this fleet's attempts before the process ends."""
    try:
        yield
    except OwnedError:
        with shielded("stopping this fleet's attempts"):
            deadline = time.monotonic() + 2 * LEASE_S  # A leader that has just died still has the lease.
            while client.exists(keys.NODES) and time.monotonic() < deadline:
                if ledger.hold():
                    stop_attempts(client, ledger, "another fleet has taken over the storage")
                    break
                time.sleep(_STANDBY_POLL_S)
        _leave(client, ledger)
        raise


def _leave(client: Any, ledger: Ledger) -> None:
    with contextlib.suppress(redis.RedisError):
        ledger.release()
        presence.withdraw(client, ledger.identity)
