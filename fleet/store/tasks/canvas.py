"""Checks the signatures that a message wants sent after its task: its chain, its chord's body and its callbacks.

This works on their JSON, and never builds a Celery signature from what a stranger may have written.
"""

import json
import re
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from fleet.model import credentials, limits
from fleet.model.errors import SpecError
from fleet.store.documents import Document
from fleet.store.redis import keys

KEYS = ("chain", "chord", "callbacks", "errbacks")

_PARTS = {"group": ("tasks",), "chain": ("tasks",), "chord": ("header", "body")}
"""For each kind of signature that holds others, the keys of `kwargs` that they are under."""
_PLAIN_KINDS = (None, "chunks", "xmap", "xstarmap")
_LINKS = ("link", "link_error", "chord", "chain")
_REFUSED_OPTIONS = (
    *("exchange", "routing_key", "connection", "producer", "publisher", "router", "declare"),
    *("result_cls", "event_dispatcher", "task_type", "app"),
)
_RESERVED_QUEUE = re.compile(r"fleet:|fleet\.node\.|_kombu|unacked|celery-task|celeryev\.|.*\.pidbox")


def check_queue(name: object) -> None:
    """A queue's name is also its key in Redis, so it must not name a node's queue or any other key of ours."""
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) < 256):
        raise SpecError(f"{repr(name)[:100]} is not the name of a queue")
    if _RESERVED_QUEUE.match(name):
        raise SpecError(f"a callback cannot be sent to {name!r}, which is Fleet's or Celery's own")


def accept(task_id: str, given: Document) -> tuple[Document, str]:
    """Return the canvas to keep, and why the message is refused, if it is.

    Each signature is given an id that depends only on `task_id`, its place and its arguments, so that sending it twice
    makes one job. Of a part that is refused, only the ids are kept, so whoever waits for them gets the failure.
    """
    kept, refusal, orphans = {}, "", list[str]()
    for key in filter(given.get, KEYS):
        try:
            _check(key, given[key])
            for place, signature in enumerate(walk(given[key])):
                if signature.get("subtask_type") != "chain" and not signature["options"].get("task_id"):
                    name = json.dumps([task_id, key, place, signature["task"], signature["args"], signature["kwargs"]])
                    signature["options"]["task_id"] = str(uuid.uuid5(uuid.NAMESPACE_OID, name))
            kept[key] = given[key] if key == "chord" else listed(given[key])
        except (SpecError, RecursionError, TypeError) as error:
            refusal = refusal or f"{key}: {error}"
            orphans += _ids_in(given[key]) if key != "errbacks" else []
    if orphans:
        kept["chain"] = [*kept.get("chain", ()), *stand_ins(orphans)]
    return kept, refusal


def walk(signatures: Any, *, links: bool = True) -> Iterator[Document]:
    """Every signature among these, at any depth. With `links`, also those that their options name."""
    for signature in listed(signatures):
        if not isinstance(signature, dict) or not isinstance(signature.setdefault("options", {}), dict):
            raise SpecError("it is not made of Celery signatures")
        yield signature
        for key in _PARTS.get(signature.get("subtask_type") or "", ()):
            yield from walk(signature["kwargs"].get(key), links=links)
        for key in _LINKS if links else ("chain",):
            yield from walk(signature["options"].get(key), links=links)


def plain(signatures: Any) -> list[Document]:
    """The single tasks that these signatures stand for, without their callbacks."""
    found = walk(signatures, links=False)
    return [each for each in found if each.get("subtask_type") not in _PARTS and each["options"].get("task_id")]


def task_ids(signatures: Any) -> list[str]:
    return [each["options"]["task_id"] for each in plain(signatures)]


def stand_ins(ids: Iterable[str]) -> list[Document]:
    """A chain whose steps can be failed, and not sent."""
    return [{"options": {"task_id": each}} for each in ids]


def chords(kept: Document) -> set[str]:
    """The ids of the groups that later steps belong to."""
    later = (each["options"] for key in ("chain", "chord") for each in walk(kept.get(key)))
    return {str(options["group_id"]) for options in later if options.get("chord") and options.get("group_id")}


def _check(key: str, signatures: Any) -> None:
    if len(json.dumps(signatures)) > limits.CANVAS_BYTES:
        raise SpecError(f"it is over the limit of {limits.size(limits.CANVAS_BYTES)}")
    if key == "chord" and not isinstance(signatures, dict):
        raise SpecError("it is not a Celery signature")
    errbacks = listed(signatures) if key == "errbacks" else []
    for signature in walk(signatures):
        _check_signature(signature)
        errbacks = [*errbacks, *listed(signature["options"].get("link_error"))]
    for errback in errbacks:  # Celery would call one of its own tasks here, in the coordinator.
        if errback["task"].startswith("celery.") and errback.get("subtask_type") not in ("group", "chain"):
            raise SpecError(f"{errback['task']} cannot be an errback")
    if credentials.find(json.dumps(signatures, ensure_ascii=False)):
        raise SpecError("it holds a token or a password, and is stored with the job; have that task look it up")


def _check_signature(signature: Document) -> None:
    name, kind, options = signature.get("task"), signature.get("subtask_type"), signature["options"]
    arguments, keywords = signature.setdefault("args", []), signature.setdefault("kwargs", {})
    if not (isinstance(name, str) and isinstance(arguments, list) and isinstance(keywords, dict)):
        raise SpecError("it is not made of Celery signatures")
    if kind not in (*_PLAIN_KINDS, *_PARTS):
        raise SpecError(f"Fleet cannot send a signature of the type {repr(kind)[:100]}")
    if name == "fleet.rank":
        raise SpecError("only the coordinator sends fleet.rank")
    if not isinstance(options.get("task_id") or "", str):
        raise SpecError(f"the id of {name[:100]} is not text")
    if refused := next(filter(options.get, _REFUSED_OPTIONS), None):
        raise SpecError(f"{name[:100]} has the option {refused}, which Fleet cannot honour; route it by its queue")
    if options.get("serializer") not in (None, "json"):
        raise SpecError(f"{name[:100]} can be sent only with serializer='json'")
    if options.get("queue") is not None:
        check_queue(options["queue"])
    for spec in (*arguments, *keywords.values()) if name == keys.SUBMIT_TASK else ():
        if isinstance(spec, dict) and isinstance(spec.get("env"), dict):
            credentials.check_spec({variable: str(value) for variable, value in spec["env"].items()}, {})


def _ids_in(signatures: Any) -> list[str]:
    """The ids that can be found in a part that may be malformed."""
    found = []
    try:
        for signature in walk(signatures, links=False):
            if isinstance(task_id := signature["options"].get("task_id"), str):
                found.append(task_id)
    except (SpecError, RecursionError, LookupError, AttributeError, TypeError):
        pass
    return found


def listed(signatures: Any) -> list[Any]:
    return signatures if isinstance(signatures, list) else [] if signatures is None else [signatures]
