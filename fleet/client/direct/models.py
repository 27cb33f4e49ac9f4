"""The `Backend` calls about named models."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from fleet.client.direct.redis_connection import RedisConnection
from fleet.store import users
from fleet.store.documents import Document
from fleet.store.jobs.history import History
from fleet.store.objects import transfers

_adding: dict[tuple[object, ...], Future[Document]] = {}
"""The copies that this process is making for remote callers, whose requests cannot stay silent for that long."""
_lock = threading.Lock()


class DirectModelCalls(RedisConnection):
    def models(self, name: str | None = None) -> list[Document]:
        from fleet.store.models import versions

        with self.using(start=False):
            return versions.read_all(self.storage(), name)

    def add_model(self, name: str, start_from: str, request_id: str, wait_s: float) -> Document | None:
        from fleet.store.models import adding

        def add() -> Document:
            with self.using(start=False) as redis:
                history, transfer = History(redis, self.storage), transfers.Transfer(self.settings.storage_timeout_s)
                return adding.add(history, transfer, name, start_from, request_id, self.user())

        if caller := users.acting.get():
            return _wait_for((caller.name, name, start_from, request_id), add, wait_s)
        return add()

    def remove_model(self, reference: str, request_id: str) -> None:
        from fleet.store.models import removing

        with self.using(start=False) as redis:
            removing.remove(History(redis, self.storage), reference, request_id)


def _wait_for(request: tuple[object, ...], add: Callable[[], Document], wait_s: float) -> Document | None:
    with _lock:
        if (future := _adding.get(request)) is None:
            context = contextvars.copy_context()
            future = _adding[request] = transfers.in_background(lambda: context.run(add))
            future.add_done_callback(lambda _: _adding.pop(request))
    return future.result() if wait([future], wait_s).done else None
