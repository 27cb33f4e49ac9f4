"""The Celery application through which the coordinator stores results and sends callbacks.

Celery's own code builds each message, and hands it to a transport of ours. That checks its queue, however it was
routed, and can hold it back to be queued in one step with the outbox's change.
"""

import contextlib
import functools
import json
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import redis
from celery import Celery
from celery.app import backends, defaults
from celery.backends.redis import RedisBackend
from celery.exceptions import ImproperlyConfigured
from kombu.transport import virtual
from kombu.utils import json as kombu_json

from fleet.coordinator.results import unsent
from fleet.model import credentials
from fleet.model.errors import SpecError
from fleet.store.documents import Document
from fleet.store.redis import keys
from fleet.store.redis.address import Address
from fleet.store.tasks import canvas
from fleet.store.tasks.outbox import Sending
from fleet.system.settings import Settings

_REDIS_RETRIES = 600
"""Celery fails a chord for good if Redis drops a request during its join, so the client waits out a failover."""
_OURS = (
    "broker_",
    "worker_",
    "beat_",
    "accept_content",
    "result_accept_content",
    "task_always_eager",
    "task_serializer",
)
_CHORD_KEPT_S = 24 * 3600

_PROLONG = """
for _, key in ipairs(KEYS) do
    local left = redis.call('TTL', key)
    if left >= 0 and left < tonumber(ARGV[1]) then redis.call('EXPIRE', key, ARGV[1]) end
end
"""


class Application(Celery):  # type: ignore[misc]
    """Celery gives each thread a backend of its own. Only one thread may send."""

    def __init__(self, address: Address, settings: Settings) -> None:
        super().__init__("fleet-results", set_as_current=False, fixups=[])
        self._broker = address.connect()
        self._held: list[Sending] | None = None
        for name in ("celery.backends.base", "celery.backends.redis"):
            logging.getLogger(name).addFilter(_without_traceback)
        config = _user_config(settings.celery_config)
        self._backend_url = settings.result_backend or config.pop("result_backend", None) or address.url
        self._results = None
        try:
            if self._backend_url.startswith(("redis:", "rediss:", "redis+sentinel:", "rediss+sentinel:")):
                self._results = Address(self._backend_url).connect(retries=_REDIS_RETRIES)
            else:  # Fail now if Celery lacks this backend or its library. One that is only away is waited for later.
                backends.by_url(self._backend_url, self.loader)
        except (SpecError, ImportError, ImproperlyConfigured) as error:
            cause = " ".join(str(error).replace("FLEET_REDIS_URL", "that setting").split())
            raise SpecError(f"FLEET_RESULT_BACKEND: {credentials.without_passwords(cause)}") from None
        routes = config.pop("task_routes", None) or []
        self.conf.update(
            config,
            task_routes=[
                {name: {"queue": keys.SUBMIT_QUEUE} for name in (keys.SUBMIT_TASK, keys.CANCEL_TASK)},
                *(routes if isinstance(routes, list) else [routes]),
            ],
            # Celery lets CELERY_BROKER_URL override `broker_url`, and a user may have set it for another app.
            broker_read_url="memory://localhost",
            broker_write_url="memory://localhost",
            broker_transport=_transport(self._put),
            accept_content=["json"],
            task_publish_retry=False,
            result_cache_max=-1,
        )

    def _get_backend(self) -> Any:
        self.backend_cls = self._backend_url
        backend = _SharedRedis(self._results, app=self) if self._results else super()._get_backend()
        backend.on_task_call = lambda *_: None  # It would subscribe to the result of each task that we send.
        backend.chord_error_from_stack = functools.partial(unsent.fail_chord, self)
        return backend

    @contextlib.contextmanager
    def holding(self) -> Iterator[list[Sending]]:
        """Collect the messages that are sent in the block, for the caller to queue."""
        self._held = held = list[Sending]()
        try:
            yield held
        finally:
            self._held = None

    def unknown_routes(self, followers: Document) -> dict[str, str]:
        """For each signature that names no queue, where it would go, if no worker or client has declared that queue."""
        signatures = (each for key in canvas.KEYS for each in canvas.walk(followers.get(key)))
        names = {each["task"] for each in signatures if not (each.get("subtask_type") or each["options"].get("queue"))}
        queues = {name: self.amqp.router.route({}, name)["queue"].name for name in sorted(names)}
        return {
            name: queue
            for name, queue in queues.items()
            if queue != keys.SUBMIT_QUEUE and not self._broker.exists(f"_kombu.binding.{queue}")
        }

    def prolong_chord(self, group_id: str) -> None:
        """Redis forgets a chord after `result_expires`, by default a day, and then never runs its body."""
        if self._results:
            backend = self.backend
            names = [backend.get_key_for_group(group_id, ending) for ending in ("", ".j", ".t", ".s", ".d")]
            if saved := backend.restore_group(group_id, cache=False):  # Its members' own results are joined.
                names += map(backend.get_key_for_task, _member_ids(saved))
            self._results.eval(_PROLONG, len(names), *names, _CHORD_KEPT_S)

    def is_being_joined(self, group_id: str) -> bool:
        """Whether some process has claimed the sending of a chord's body, and not finished. It may have died since."""
        if not self._results:
            return False
        claim, size = self._results.mget(self.backend.get_key_for_group(group_id, each) for each in (".c", ".s"))
        return claim not in (None, b"done") and size is not None

    def _put(self, queue: str, priority: int, message: object) -> None:
        canvas.check_queue(queue)
        step = max(each for each in keys.PRIORITY_STEPS if each <= priority)
        sending = keys.queue_list(queue, step), kombu_json.dumps(message)
        if self._held is not None:
            self._held.append(sending)
            return
        while True:  # Celery sends a chord's body itself, and would fail the chord if this raised.
            try:
                self._broker.lpush(*sending)
                return
            except redis.RedisError as error:
                if is_wrong_type(error):
                    raise
                time.sleep(0.25)


class _SharedRedis(RedisBackend):  # type: ignore[misc]
    """Celery's Redis backend on a client of ours, which follows Sentinel and checks certificates by default."""

    def __init__(self, client: Any, app: Celery) -> None:
        super().__init__(app=app)
        self.client = client

    def add_pending_result(self, result: Any, *_: Any, **__: Any) -> Any:
        """Sending a group would subscribe to its members' results, which nobody here waits for."""
        return result


def is_wrong_type(error: Exception) -> bool:
    """Whether a queue's name is that of a key which is not a list. No retry would fare better."""
    return isinstance(error, redis.ResponseError) and "WRONGTYPE" in str(error)


def _without_traceback(record: logging.LogRecord) -> bool:
    """Celery logs a chord whose member has failed as if it were a fault in this process."""
    record.exc_info = None
    return True


def _transport(put: Callable[[str, int, object], None]) -> type:
    class Channel(virtual.Channel):
        def _put(self, queue: str, message: Any, **_: Any) -> None:
            put(queue, self._get_message_priority(message), message)  # type: ignore[no-untyped-call]

    return type("Transport", (virtual.Transport,), {"Channel": Channel, "driver_type": "fleet", "driver_name": "fleet"})


def _user_config(text: str | None) -> dict[str, Any]:
    try:
        config = json.loads(text or "{}")
    except ValueError as error:
        raise SpecError(f"FLEET_CELERY_CONFIG is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise SpecError(
            'FLEET_CELERY_CONFIG should be an object of Celery\'s settings, such as {"result_expires": 3600}'
        )
    for name, value in config.items():
        if name.startswith(_OURS) or (name not in defaults.DEFAULTS and not name.startswith("redis_")):
            raise SpecError(f"FLEET_CELERY_CONFIG takes Celery's settings for results and routing, and not {name!r}")
        if name == "result_serializer" and value != "json":
            raise SpecError(
                "FLEET_CELERY_CONFIG: result_serializer must be 'json', since the coordinator reads results"
            )
    return config


def _member_ids(result: Any) -> Iterator[str]:
    for member in getattr(result, "results", ()):
        yield member.id
        yield from _member_ids(member)
