"""Answers Celery's remote control commands, which come from Flower, `celery control` and `celery inspect`."""

from collections.abc import Callable
from typing import Any

from celery.worker import control

_AS_THEY_ARE = (
    *("ping", "clock", "heartbeat", "enable_events", "query_task"),
    *("active", "active_queues", "registered", "reserved", "revoked", "scheduled"),
)


def install(redis_address: str, stop: Callable[[str], bool]) -> None:
    """`stop` takes a task's id, and returns whether its rank was running here."""

    def revoke(state: Any, task_id: str | list[str], terminate: bool = False, **_: Any) -> Any:
        if not terminate:
            return control.nok("a rank's task can only be terminated; `fleet cancel` ends a job that waits")
        stopped = [each for each in ([task_id] if isinstance(task_id, str) else task_id) if stop(each)]
        return control.ok(f"terminating {', '.join(stopped)}") if stopped else control.nok("no such rank runs here")

    # Celery's own `stats` and `conf` hide only some of the broker's passwords.
    def stats(state: Any, **_: Any) -> Any:
        return {**control.stats(state), "broker": {"address": redis_address}}

    def conf(state: Any, **options: Any) -> Any:
        return {key: value for key, value in control.conf(state, **options).items() if key.startswith(("task", "work"))}

    # The other commands would stop the node without draining it or telling the coordinator.
    def refuse(state: Any, **_: Any) -> Any:
        return control.nok("Fleet's workers do not take this command; see `fleet drain` and `fleet cancel`")

    handlers = control.Panel.data
    handlers.update({name: refuse for name in handlers if name not in _AS_THEY_ARE})
    handlers.update(revoke=revoke, stats=stats, conf=conf)
