"""Shapes the backend's answers for the dashboard's pages. Each answer has a bounded size."""

import contextlib
import json
import os

from fleet.client import views
from fleet.client.backend import Backend
from fleet.model import layout, limits
from fleet.model.errors import FleetError, MissingObjectError, StorageError
from fleet.model.records import JobRecord
from fleet.server import job_lists
from fleet.store import documents, users
from fleet.store.checkpoints import manifests
from fleet.store.documents import Document
from fleet.store.jobs.history import is_sweep
from fleet.store.objects.storage import open_storage

_CHECKPOINTS = 50
_CHARTS = 24
_RANKS_DRAWN = 8
_RANKS_LISTED = 256
_NO_LEADER = "no coordinator is leading, so no job starts or changes state; start `fleet coordinator`"
_NO_LOCAL_LEADER = (
    "the local fleet's coordinator is not answering, so no job starts or changes state; if this lasts, run "
    "`fleet down` and then `fleet up`"
)


def health(fleet: Backend) -> Document:
    problems, local = [], fleet.info().local
    try:
        if not (fleet.has_leader() or fleet.info().stopped):
            problems.append(_NO_LOCAL_LEADER if local else _NO_LEADER)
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


def job(fleet: Backend, record: JobRecord) -> Document:
    status = views.status(record)
    spec = status.pop("spec") or {}
    config = status["trial"].pop("config") if status["trial"] else spec.get("params")
    for attempt, stored in zip(status["attempts"], record["attempts"], strict=True):
        origin = stored["resume_from"]
        attempt["ranks"] = attempt["size"]
        attempt["origin"] = origin and {key: origin.get(key) for key in ("job_id", "attempt", "position")}
    terms = {key: value for key, value in spec.items() if value not in (None, [], {}) and key != "function"}
    if "env" in terms:
        terms["env"] = list(terms["env"])  # The names alone: people put credentials there.
    if is_sweep(record):
        sweep = record["spec"]["sweep"]
        terms = {key: sweep[key] for key in ("metric", "mode", "trials") if sweep[key] is not None} | terms
    caller = users.acting.get()
    awaited = [*record.get("awaiting", ()), *job_lists.ids_in(record["reason"])] if record["state"] == "queued" else []
    return {
        **views.mark_if_stopped(status, fleet.info().stopped),
        "may_steer": caller is None or (caller.role != "viewer" and caller.owns(status["owner"])),
        "names": job_lists.names(fleet, awaited),
        "commit": status["git"] and views.commit(status["git"]),
        "is_sweep": is_sweep(record),
        "pausing": record["paused"],
        "ending": record["outcome"] is not None,
        "rank_count": spec.get("workers", 0) + len(spec.get("helpers", ())),
        "spec": [[key, as_text(value)] for key, value in terms.items() if key != "params"],
        "config": json.dumps(config, indent=2, ensure_ascii=False) if config else None,
    }


def space(record: JobRecord) -> Document:
    """A sweep's driver stores it as it starts, unless the driver is of an older release."""
    key = layout.sweep_space(record["id"])
    with contextlib.suppress(MissingObjectError):
        return documents.parse(open_storage(record["home"]).get(key), key)
    return {"parameters": None}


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


def model(version: Document) -> Document:
    commit = version["git"] and views.commit(version["git"])
    return {**version, "id": f"{version['name']}@{version['version']}", "commit": commit}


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


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
