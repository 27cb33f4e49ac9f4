"""Fails the steps of a canvas that will never be sent, so that nothing waits for them.

Celery does this only in part. It leaves out the steps after a revoked task, the members of a later group, and a chord
that holds the failed one.
"""

from collections.abc import Iterator
from typing import Any

from celery import Celery, states
from celery.app.task import Context
from kombu.utils import json as kombu_json

from fleet.store.documents import Document
from fleet.store.tasks import canvas


def fail(
    app: Celery, steps: Any, error: BaseException, state: str = states.FAILURE, traceback: str | None = None
) -> None:
    plain = [each["options"] for each in canvas.plain(steps)]
    for options in plain:
        app.backend.store_result(options["task_id"], error, state, traceback, Context(options))
    for options in plain:  # A chain or a chord in a chord's header counts through its last step.
        if options.get("chord") and options.get("group_id"):
            member = Context(options, id=options["task_id"], group=options["group_id"])
            app.backend.on_chord_part_return(member, state, error)


def fail_chord(app: Celery, callback: Any, exc: BaseException) -> None:
    """Takes the place of a backend's `chord_error_from_stack`. Errbacks come last, so they can read the failure."""
    body = kombu_json.loads(kombu_json.dumps(callback))
    fail(app, body, exc)
    distinct = {kombu_json.dumps([each["task"], each["args"], each["kwargs"]]): each for each in _errbacks(body)}
    for errback in distinct.values():
        app.signature(errback).apply_async(canvas.task_ids(body)[:1])


def _errbacks(step: Document) -> Iterator[Document]:
    """Celery hands an errback down to a chord's body, to a group's members and to a chain's steps."""
    yield from canvas.listed(step["options"].get("link_error"))
    parts, kind = step["kwargs"], step.get("subtask_type")
    inner = [parts["body"]] if kind == "chord" else parts["tasks"] if kind in ("group", "chain") else []
    for each in inner[:1] if kind == "chain" else inner:
        yield from _errbacks(each)
