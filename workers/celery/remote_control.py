"""Answers Celery's remote control commands, which come from Flower, `celery control` and `celery inspect`."""

from collections.abc import Callable
from typing import Any

from celery.worker import control

from fleet.store.redis import broker

_AS_THEY_ARE = (
    *("ping", "clock", "heartbeat", "enable_events", "query_task"),
    *("active", "active_queues", "registered", "reserved", "revoked", "scheduled"),
)


def install(redis_address: str, stop: Callable[[str], bool], cancel: Callable[[list[str]], None]) -> None:
    """`stop` takes a rank's task id, and returns whether that rank was running here. `cancel` takes jobs' ids."""

    def revoke(state: Any, task_id: str | list[str], terminate: bool = False, **_: Any) -> Any:
        ids = [task_id] if isinstance(task_id, str) else task_id
        if jobs := [each for each in ids if not broker.is_rank_id(each)]:
            cancel(jobs)  # Coordinators listen too, but there may be none at the moment.
            if len(jobs) == len(ids):
                return control.ok(f"tasks {', '.join(jobs)} flagged as revoked")
        if not terminate:
            return control.nok("a rank's task can only be terminated; `fleet cancel` ends a job that waits")
        stopped = [each for each in ids if stop(each)]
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
