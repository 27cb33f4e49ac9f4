"""Deals with a `fleet.submit` message whose id already has a job. No such message is dropped without an answer."""

import dataclasses
import json
import threading
from typing import Any

from fleet.coordinator.results.application import Application
from fleet.model import codec
from fleet.model.errors import UnavailableError
from fleet.model.events import Troubled
from fleet.model.tasks import Task
from fleet.store.documents import Document
from fleet.store.jobs import inbox, job_files
from fleet.store.jobs.history import History
from fleet.store.objects.storage import Storage
from fleet.store.redis import keys
from fleet.store.tasks import canvas, outbox
from fleet.store.tasks.messages import Message


def answer(client: Any, storage: Storage, app: Application, message: Message, term_ended: threading.Event) -> bool:
    """Returns True if the id had only been rejected, and is now free for this message."""
    record, task = History(client, lambda: storage).record(message.id), message.task
    first = codec.from_document(Task, record["task"]) if record.get("task") else Task()
    in_redis = client.exists(keys.record(message.id))
    if record["spec"] is None and first.digest != task.digest:
        _remove_rejection(client, storage, app, record, term_ended)
        return True
    has_new_followers = _followers(task) != _followers(first)
    if first.digest != task.digest and (difference := _difference(record, first, message)):
        text = f"the id {message.id} belongs to an earlier job with {difference}; send this one under a new id"
        inbox.send(client, Troubled(message.id, f"a later message was refused: {text}"))
        if has_new_followers:
            outbox.add_reply(client, outbox.Reply(message.id, _without_steps_of(first, task), "conflict", text))
            return False
    if not in_redis or has_new_followers:
        # A Redis that lacks the job may also have lost the tasks that were sent after it.
        outbox.add_reply(client, outbox.Reply(message.id, task, "result"))
    elif record["finished_at"] is not None and first.digest != task.digest:  # The stored result may have expired.
        alone = Task(task.digest, reply_to=task.reply_to, ignore_result=task.ignore_result)
        outbox.add_reply(client, outbox.Reply(message.id, alone, "result"))
    return False


def _difference(record: Document, first: Task, message: Message) -> str | None:
    spec, stored = message.spec, record["spec"]
    if first.spec_digest:
        is_same = first.spec_digest == message.task.spec_digest
    else:  # The job came from a client, or from an earlier release.
        is_same = spec is not None and (stored["command"], stored["params"]) == (spec.command, spec.params)
    if not is_same:
        return "another spec"
    return "another previous result" if spec and stored and stored.get("previous") != spec.previous else None


def _without_steps_of(first: Task, task: Task) -> Task:
    """A later step whose id the first message has too will still run, so it must not be failed."""
    kept, taken = json.loads(task.canvas), set(canvas.task_ids(json.loads(first.canvas).get("chain")))
    if taken.intersection(ids := canvas.task_ids(kept.get("chain"))):
        kept["chain"] = canvas.stand_ins(each for each in ids if each not in taken)
    if task.group == first.group:
        kept.pop("chord", None)
    return dataclasses.replace(task, canvas=json.dumps(kept))


def _followers(task: Task) -> tuple[object, ...]:
    kept = json.loads(task.canvas)
    return "chord" in kept and task.group, *(canvas.task_ids(kept.get(key)) for key in canvas.KEYS)


def _remove_rejection(
    client: Any, storage: Storage, app: Application, record: Document, term_ended: threading.Event
) -> None:
    """First wait until nothing more will be written of it, since that would overwrite the new job's."""
    job_id = record["id"]
    while any(
        client.pipeline()
        .sismember(keys.ACTIVE, job_id)
        .hexists(keys.OUTBOX, job_id)
        .hexists(keys.UNARCHIVED, job_id)
        .execute()
    ):
        if term_ended.wait(0.05):
            raise UnavailableError("this coordinator no longer leads")
    try:
        if app.backend.persistent:
            app.backend.forget(job_id)
    except Exception as error:
        raise UnavailableError(f"cannot reach the result backend ({type(error).__name__})") from None
    job_files.delete_files(client, storage, record)
    job_files.delete_record(storage, record)
