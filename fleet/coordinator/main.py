"""`fleet coordinator`: wait for the lease, lead while it lasts, and repeat."""

import contextlib
import signal
import threading

import redis
import structlog

from fleet.coordinator.dispatch import Dispatcher
from fleet.coordinator.keeper import Keeper
from fleet.coordinator.loop import Term
from fleet.model.errors import SpecError
from fleet.model.events import Tick
from fleet.store import inbox, presence
from fleet.store.address import Address
from fleet.store.ledger import LeaseLost, Ledger
from fleet.store.storage import check, open_storage
from fleet.system import logs
from fleet.system.settings import Settings

log = structlog.get_logger()

_STANDBY_POLL_S = 0.25


def serve(settings: Settings) -> None:
    address = Address(settings.required_redis_url())
    endpoints = webhook = monitor = courier = None
    if settings.webhook_url:
        from fleet.coordinator.courier import Courier, Webhook

        webhook = Webhook(settings.webhook_url, settings.webhook_secret)
    if settings.http:
        from fleet.coordinator.monitor import Monitor
        from fleet.system.endpoints import Endpoints

        endpoints = Endpoints(settings.http, "coordinator")
    client, config = address.open()
    url = settings.storage or config.get("storage")
    if url is None:
        raise SpecError("FLEET_STORAGE is not set. Point it at s3://bucket/prefix, or a folder on every host.")
    storage = open_storage(url)
    check(storage)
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
    log.info("standing by", redis=str(address), storage=url)
    ledger, dispatcher = Ledger(client, has_webhook=webhook is not None), Dispatcher(address, client, settings)
    (keeper := Keeper(client, ledger)).start()
    if endpoints:
        monitor = Monitor(endpoints, client, ledger.identity, storage, settings.health_every_s)
    if webhook:
        (courier := Courier(client, webhook)).start()
    elif settings.webhook_secret:
        log.warning("FLEET_WEBHOOK_SECRET has no effect without FLEET_WEBHOOK_URL")
    reachable = True
    while not stopping.is_set():
        if endpoints:
            endpoints.beat()
        try:
            if ledger.hold():
                log.info("leading")
                reachable = True
                Term(client, ledger, keeper, dispatcher, storage, settings, monitor, courier).run(stopping)
        except LeaseLost:
            log.warning("lost the lease; standing by")
            continue
        except redis.RedisError as error:
            if reachable:
                log.warning("Redis is away; retrying", error=str(error))
            reachable = False
        stopping.wait(_STANDBY_POLL_S)
    with contextlib.suppress(redis.RedisError):
        ledger.release()
        presence.withdraw(client, ledger.identity)
    if courier:
        courier.finish()
    log.info("stopped")
