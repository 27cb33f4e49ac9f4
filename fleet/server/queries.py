"""What the pages show, beyond what the client library has ready. Each answer has a bounded size."""

import contextlib
import json
import os
from collections import defaultdict
from typing import Any

from fleet.client import queue, views
from fleet.model import limits, resources
from fleet.model.errors import FleetError, MissingObjectError, StorageError
from fleet.server.passive_connection import Onlooker
from fleet.store import documents
from fleet.store.checkpoints import manifests
from fleet.store.documents import Document
from fleet.store.jobs.history import History, is_sweep
from fleet.store.objects.storage import open_storage
from fleet.store.objects.transfers import in_parallel
from fleet.store.redis import keys, presence

_MOST_ROWS = 500
_CHECKPOINTS = 50
_JOBS_A_NODE = 8
_CHARTS = 24
_RANKS_DRAWN = 8
_RANKS_LISTED = 256


def condition(fleet: Onlooker) -> Document:
    problems = []
    try:
        with fleet.using(start=False) as redis:
            if redis and not fleet.local and not any(each["leading"] for each in presence.coordinators(redis)):
                problems.append(
                    "no coordinator is leading, so no job starts or changes state; start `fleet coordinator`"
                )
        storage = fleet.storage()
        if not (fleet.local or "://" in storage.url or os.path.isdir(storage.url)):
            raise StorageError(f"the storage folder {storage.url} is not on this machine; mount it")
        with contextlib.suppress(MissingObjectError):
            storage.get(".probe")
    except FleetError as error:
        problems.append(describe(error))
    return {"stopped": fleet.stopped, "problems": problems}


def describe(error: FleetError) -> str:
    return f"storage is failing: {error}" if isinstance(error, StorageError) else str(error)


def job(record: Document, stopped: bool) -> Document:
    status = views.status(record)
    spec = status.pop("spec") or {}
    config = status["trial"].pop("config") if status["trial"] else spec.get("params")
    for attempt in status["attempts"]:
        attempt["ranks"] = attempt["size"]
    terms = {key: value for key, value in spec.items() if value not in (None, [], {}) and key != "function"}
    if "env" in terms:
        terms["env"] = list(terms["env"])  # The names alone: people put credentials there.
    return {
        **views.as_it_stands(status, stopped),
        "is_sweep": is_sweep(record),
        "pausing": record["paused"],
        "ending": record["outcome"] is not None,
        "rank_count": spec.get("workers", 0) + len(spec.get("helpers", ())),
        "spec": [[key, _text(value)] for key, value in terms.items() if key != "params"],
        "config": json.dumps(config, indent=2, ensure_ascii=False) if config else None,
    }


def waiting(redis: Any | None) -> Document:
    found = queue.waiting(redis)
    places: dict[str, int] = defaultdict(int)
    for entry in found:
        entry["place"] = None
        if entry["in_line"] and not views.unplaceable(entry["reason"]):
            places[entry["pool"]] += 1
            entry["place"] = places[entry["pool"]]
    return {"jobs": found[:_MOST_ROWS], "total": len(found)}


def nodes(redis: Any | None, history: History) -> Document:
    """Those in trouble come first. The totals are of the nodes that are there."""
    running = _running(redis)
    found = [
        {
            **views.node(record),
            "cards": [used / resources.UNIT for used in record["gpu_used"]],
            "jobs": running[record["info"]["name"]][:_JOBS_A_NODE],
            "job_count": len(running[record["info"]["name"]]),
        }
        for record in history.nodes()
    ]
    found.sort(key=lambda node: (node["state"] == "left", node["state"] == "ready"))
    present = [node for node in found if node["state"] not in ("lost", "left")]
    return {
        "nodes": found[:_MOST_ROWS],
        "total": len(found),
        "ready": sum(node["state"] in views.TAKES_WORK for node in found),
        **{
            key: {kind: sum(node[key].get(kind, 0) for node in present) for kind in resources.BUILT_IN}
            for key in ("resources", "used")
        },
    }


def curves(found: list[Document], wanted: str) -> Document:
    """Of the metrics whose names hold `wanted`."""
    matching = [curve for curve in found if wanted.lower() in curve["name"].lower()]
    return {
        "curves": matching[:_CHARTS],
        "total": len(matching),
        "limit": len(found) >= limits.CURVES and limits.CURVES,
    }


def checkpoints(record: Document) -> Document:
    """The newest, without reading the other manifests."""
    root = open_storage(record["root"])
    listed = root.describe_folder("manifests")
    names = sorted((name for name in listed if name.endswith(".json")), key=lambda name: (listed[name].modified, name))

    def read(name: str) -> Document | None:
        with contextlib.suppress(MissingObjectError, documents.DamagedError):
            return manifests.read(root, name.removesuffix(".json"))
        return None

    newest = filter(None, in_parallel(read, names[-_CHECKPOINTS:]))
    shown = map(views.checkpoint, sorted(newest, key=lambda each: (each["number"], each["time"]), reverse=True))
    return {"checkpoints": [{**each, "files": len(each["files"])} for each in shown], "total": len(names)}


def profile(found: Document) -> Document:
    ranks = found["ranks"]
    return {
        **{key: found[key] for key in ("attempt", "findings")},
        "ranks": [
            rank if place < _RANKS_DRAWN else {**rank, "series": []} for place, rank in enumerate(ranks[:_RANKS_LISTED])
        ],
        "rank_count": len(ranks),
        "drawn": min(len(ranks), _RANKS_DRAWN),
    }


def _running(redis: Any | None) -> dict[str, list[Document]]:
    """By node."""
    found: dict[str, list[Document]] = defaultdict(list)
    if redis is None:
        return found
    names = sorted(keys.record(job_id.decode()) for job_id in redis.smembers(keys.ACTIVE))
    for start in range(0, len(names), 1000):
        # Most of a long queue need not be parsed.
        for record in (
            json.loads(data) for data in redis.mget(names[start : start + 1000]) if b"ranks" in (data or b"")
        ):
            for attempt in (each for each in record["attempts"][-1:] if each["ended_at"] is None):
                for node in {rank["node"] for rank in attempt["ranks"]}:
                    found[node].append({"id": record["id"], "name": views.summary(record)["name"]})
    return found


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
