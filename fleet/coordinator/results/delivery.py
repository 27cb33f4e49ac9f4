"""Finishes a Celery task as a worker would: stores its result, counts it in its chord, and sends what follows."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from celery import states
from celery.app.task import Context
from celery.exceptions import ChordError, TaskRevokedError
from celery.result import result_from_tuple
from kombu.utils import json as kombu_json

from fleet.coordinator.results import unsent
from fleet.coordinator.results.application import Application
from fleet.model.errors import SpecError, TrainingFailedError
from fleet.model.tasks import Task
from fleet.store.redis import keys
from fleet.store.tasks.outbox import Sending
from fleet.store.tasks.results import Ending

_READ_S = 10.0


def request_of(task_id: str, task: Task) -> Context:
    """What Celery's backends expect to be told of a task."""
    return Context(
        kombu_json.loads(task.canvas),
        id=task_id,
        task=keys.SUBMIT_TASK,
        group=task.group,
        group_index=task.group_index,
        root_id=task.root_id or task_id,
        parent_id=task.parent_id,
        reply_to=task.reply_to,
        correlation_id=task_id,
        delivery_info={"routing_key": keys.SUBMIT_QUEUE},
    )


def as_plain_data(value: Any) -> Any:
    """Celery decodes a mapping of just these two keys as an object of that type, or raises. A third key stops it."""

    def mark(mapping: dict[str, Any]) -> dict[str, Any]:
        return {**mapping, "__plain__": True} if mapping.keys() == {"__type__", "__value__"} else mapping

    return json.loads(json.dumps(value), object_hook=mark)


class Delivery:
    """Every step can be repeated."""

    def __init__(self, app: Application, task_id: str, task: Task, ending: Ending, *, own_result: bool = True) -> None:
        self._app, self._request = app, request_of(task_id, task)
        self._ending = replace(ending, value=as_plain_data(ending.value))
        self._stores = own_result and not task.ignore_result

    def store(self) -> bool:
        """Returns False if this must be called again, since the task's chord may not have been sent on."""
        backend, request, ending = self._app.backend, self._request, self._ending
        if ending.state == "succeeded":
            self._store_own(ending.value, states.SUCCESS)
            backend.mark_as_done(request.id, ending.value, request, store_result=False)
        else:
            state = states.REVOKED if ending.state == "cancelled" else states.FAILURE
            error, traceback = _exception(request.id, ending), (ending.error and ending.error.traceback) or None
            self._store_own(error, state, traceback)
            if request.chord:
                backend.on_chord_part_return(request, state, error)
            unsent.fail(self._app, request.chain, error, state, traceback)
        return not (request.chord and request.group and self._app.is_being_joined(request.group))

    def followers(self) -> list[Sending]:
        """The messages for the task's callbacks and the next step of its chain, or else for its errbacks."""
        request, ending = self._request, self._ending
        options = {"parent_id": request.id, "root_id": request.root_id}
        with self._app.holding() as held:
            for errback in request.errbacks or () if ending.state == "failed" else ():
                self._app.signature(errback).apply_async((request.id,), **options)
            if ending.state == "succeeded":
                for callback in request.callbacks or ():
                    self._app.signature(callback).apply_async((ending.value,), **options)
                if request.chain:  # Celery keeps a chain with its next step last.
                    self._app.signature(request.chain[-1]).apply_async(
                        (ending.value,), chain=request.chain[:-1], **options
                    )
        return held

    def fail_followers(self, cause: Exception) -> None:
        """For followers that cannot be sent. Whoever waits for them gets the cause."""
        request, error = self._request, SpecError(f"job {self._request.id} could not send this task: {cause}"[:2000])
        if self._ending.state == "succeeded":
            unsent.fail(self._app, [*(request.callbacks or ()), *(request.chain or ())], error)

    def _store_own(self, value: object, state: str, traceback: str | None = None) -> None:
        if self._stores:
            backend, request = self._app.backend, self._request
            # Celery never replaces a success, and this id may have belonged to a job that has been removed.
            if backend.persistent and (before := backend.get_task_meta(request.id))["status"] == states.SUCCESS:
                if state == states.SUCCESS and kombu_json.dumps(before["result"]) == kombu_json.dumps(value):
                    return
                backend.forget(request.id)
            backend.store_result(request.id, value, state, traceback, request)


class ChordUnlock(Delivery):
    """Does the work of Celery's `chord_unlock` task, which comes to Fleet if the chord's body is a job."""

    def __init__(self, app: Application, task_id: str, task: Task, members: str) -> None:
        super().__init__(app, task_id, task, Ending("succeeded"))
        self._members = members
        self._ready = 0
        self._results: list[Any] | None = None

    def store(self) -> bool:
        try:
            self._results = [result_from_tuple(each, self._app) for each in json.loads(self._members)]
        except (TypeError, ValueError):
            self._results = None
            return True
        while self._ready < len(self._results) and self._results[self._ready].ready():
            self._ready += 1
        return self._ready == len(self._results)

    def followers(self) -> list[Sending]:
        if self._results is None:
            raise SpecError("the chord's members are not Celery results")
        body = self._app.signature(self._request.callbacks[0])
        values = [each.get(timeout=_READ_S, propagate=False, disable_sync_subtasks=False) for each in self._results]
        failed = next((each for each in _plain_results(self._results) if not each.successful()), None)
        with self._app.holding() as held:
            if failed:
                unsent.fail_chord(self._app, body, ChordError(f"Dependency {failed.id} raised {failed.result!r}"))
            else:
                body.apply_async((values,))
        return held


def _plain_results(results: Iterable[Any]) -> Iterator[Any]:
    for each in results:
        yield from _plain_results(each.results) if hasattr(each, "results") else [each]


def _exception(job_id: str, ending: Ending) -> Exception:
    """Where Fleet is not installed, Celery raises a class of the same name."""
    if ending.state == "cancelled":
        return TaskRevokedError(ending.reason)  # type: ignore[no-any-return]
    if ending.error is None:
        return TrainingFailedError(f"job {job_id} failed: {ending.reason}")
    if ending.reason.startswith("rejected"):
        return SpecError(ending.error.message)
    rest = ending.error.message.strip().partition("\n")[2]
    return TrainingFailedError(f"job {job_id} failed: {ending.error.headline()}\n{rest}".strip())
