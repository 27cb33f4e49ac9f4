"""Shapes the backend's answers for the dashboard's pages. Each answer has a bounded size."""

import contextlib
import json
import os
from collections import defaultdict

from fleet.client import views
from fleet.client.backend import Backend
from fleet.model import limits, resources
from fleet.model.errors import FleetError, MissingObjectError, StorageError
from fleet.model.records import JobRecord
from fleet.store.checkpoints import manifests
from fleet.store.documents import Document
from fleet.store.jobs.history import is_sweep
from fleet.store.objects.storage import open_storage

_MOST_ROWS = 500
_CHECKPOINTS = 50
_JOBS_A_NODE = 8
_CHARTS = 24
_RANKS_DRAWN = 8
_RANKS_LISTED = 256


def health(fleet: Backend) -> Document:
    problems, local = [], fleet.info().local
    try:
        if not (local or fleet.has_leader()):
            problems.append("no coordinator is leading, so no job starts or changes state; start `fleet coordinator`")
        storage = open_storage(fleet.storage_url())
        if not (local or "://" in storage.url or os.path.isdir(storage.url)):
            raise StorageError(f"the storage folder {storage.url} is not on this machine; mount it")
        with contextlib.suppress(MissingObjectError):
            storage.get(".probe")
    except FleetError as error:
        problems.append(describe(error))
    return {"stopped": fleet.info().stopped, "problems": problems}


def describe(error: FleetError) -> str:
    return f"storage is failing: {error}" if isinstance(error, StorageError) else str(error)


def job(record: JobRecord, stopped: bool) -> Document:
    status = views.status(record)
    spec = status.pop("spec") or {}
    config = status["trial"].pop("config") if status["trial"] else spec.get("params")
    for attempt in status["attempts"]:
        attempt["ranks"] = attempt["size"]
    terms = {key: value for key, value in spec.items() if value not in (None, [], {}) and key != "function"}
    if "env" in terms:
        terms["env"] = list(terms["env"])  # The names alone: people put credentials there.
    return {
        **views.mark_if_stopped(status, stopped),
        "is_sweep": is_sweep(record),
        "pausing": record["paused"],
        "ending": record["outcome"] is not None,
        "rank_count": spec.get("workers", 0) + len(spec.get("helpers", ())),
        "spec": [[key, _text(value)] for key, value in terms.items() if key != "params"],
        "config": json.dumps(config, indent=2, ensure_ascii=False) if config else None,
    }


def waiting(fleet: Backend) -> Document:
    found = fleet.queue()
    places: dict[str, int] = defaultdict(int)
    for entry in found:
        entry["place"] = None
        if entry["in_line"] and not views.unplaceable(entry["reason"]):
            places[entry["pool"]] += 1
            entry["place"] = places[entry["pool"]]
    return {"jobs": found[:_MOST_ROWS], "total": len(found)}


def nodes(fleet: Backend) -> Document:
    """The nodes, those in trouble first. The totals leave out nodes that are lost or have left."""
    running = defaultdict(list, fleet.jobs_by_node())
    found = [
        {
            **views.node(record),
            "cards": [used / resources.UNIT for used in record["gpu_used"]],
            "jobs": [{"id": job_id, "name": name} for job_id, name in running[record["info"]["name"]][:_JOBS_A_NODE]],
            "job_count": len(running[record["info"]["name"]]),
        }
        for record in fleet.nodes()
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
    """The curves of the metrics whose names contain `wanted`."""
    matching = [curve for curve in found if wanted.lower() in curve["name"].lower()]
    return {
        "curves": matching[:_CHARTS],
        "total": len(matching),
        "limit": len(found) >= limits.CURVES and limits.CURVES,
    }


def checkpoints(record: JobRecord) -> Document:
    """The job's newest checkpoints, without reading the other manifests."""
    root = open_storage(record["root"])
    listed = root.describe_folder("manifests")
    names = sorted((name for name in listed if name.endswith(".json")), key=lambda name: (listed[name].modified, name))
    newest = manifests.read_all(root, [name.removesuffix(".json") for name in names[-_CHECKPOINTS:]])
    shown = map(views.checkpoint, reversed(newest))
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


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
