"""Turns stored records into the shapes that `--json` and the Python API promise."""

import json
from collections.abc import Mapping

from fleet.model import layout, resources
from fleet.model.records import AttemptRecord, JobRecord, NodeRecord, shown_failure
from fleet.store.documents import Document
from fleet.store.jobs import entries

_HIDDEN_SPEC = ("confined_to", "previous", "resume_drill", "submitter", "sweep", "trial", "version")
TAKES_WORK = ("ready", "suspect")
"""The states in which a node is given work."""


def status(record: JobRecord) -> Document:
    spec = record["spec"] or {}
    driver, trial = record["driver"], spec.get("trial")
    kept = (record.get("snapshots") or {}).get("kept")
    return {
        **summary(record),
        "attempts": [_attempt(attempt, spec) for attempt in record["attempts"]],
        "error": shown_failure(record["error"]),
        "failures": record["failures"],
        "warnings": record["warnings"],
        "path": record["root"],
        "snapshot": _snapshot(kept[-1]["point"]) if kept else None,
        "driver": _pick(driver["ranks"][0], "node", "pid") if driver else None,
        "trial": trial and {**_pick(trial, "id", "sweep"), "config": json.loads(trial["params"])},
        "git": record.get("git"),
        "rerun_of": record.get("rerun_of"),
        "image_digest": record.get("image_digest"),
        "spec": _spec(spec, record.get("tags", {})),
    }


def summary(record: JobRecord) -> Document:
    return entries.summary(record)


def mark_if_stopped(job: Document, stopped: bool) -> Document:
    """Show a job as queued if its local fleet has stopped, although its record may still say that it runs."""
    if stopped and job["state"] in ("queued", "running"):
        return {**job, "state": "queued", "reason": "the local fleet is not running; `fleet up` starts it"}
    return job


def size(job: Document) -> str:
    """The number of ranks in a job's summary, written as --workers takes it."""
    return f"{job['min_workers']}:{job['workers']}" if job["min_workers"] else str(job["workers"])


def tags(job: Document) -> str:
    return ", ".join(f"{key}={value}" for key, value in job["tags"].items())


def commit(git: Document) -> str:
    changes = {True: ", with uncommitted changes", False: "", None: ", perhaps with uncommitted changes"}
    return f"{git['commit']}{changes[git['dirty']]}" if git["commit"] else "no commit yet"


def node(record: NodeRecord) -> Document:
    info = record["info"]
    state, reason = _node_state(record)
    return {
        "name": info["name"],
        "state": state,
        "reason": reason,
        "pool": info.get("pool", "default"),
        "address": info["address"],
        "pid": info["pid"],
        "warm": info["warm"],
        "resources": resources.to_amounts(info["resources"]),
        "used": resources.to_amounts(record["used"]),
        "labels": info["labels"],
        "versions": {name: info.get(name) or None for name in ("fleet", "python", "torch")},
    }


def _node_state(record: NodeRecord) -> tuple[str, str]:
    info, closure = record["info"], record.get("closure")
    if record["state"] != "ready":
        return record["state"], record["reason"] + (f"; it is {closure['kind']}" if closure else "")
    if info.get("leaving"):
        return "draining", info["problem"]
    if closure:
        return "draining" if closure["kind"] == "drained" and record["tasks"] else closure["kind"], closure["reason"]
    if info.get("ailment"):
        return "quarantined", info["ailment"]
    if info["problem"]:
        return "unhealthy", info["problem"]
    if withheld := info.get("withheld_gpus"):
        return "suspect", "; ".join(f"GPU {card} is {why}" for card, why in withheld.items())
    return ("suspect", record["trouble"]) if record.get("trouble") else ("ready", record["reason"])


def checkpoint(manifest: Document) -> Document:
    return {
        **_pick(manifest, "id", "job_id", "attempt", "index", "path", "time", "metrics", "ranks"),
        "size": sum(file["size"] for file in manifest["files"]),
        "files": [file["path"] for file in manifest["files"]],
    }


def _snapshot(point: Document) -> Document:
    return {"attempt": point["attempt"], "report": point["index"]}


def _attempt(attempt: AttemptRecord, spec: Document) -> Document:
    failures, recovery = attempt["failures"], attempt.get("recovery") or {}
    if attempt["ended_at"] is None:
        state = "running"
    else:
        state = "failed" if failures else "stopped" if any(r["interrupted"] for r in attempt["ranks"]) else "succeeded"
    origin = attempt["resume_from"]
    in_memory = origin is not None and origin["path"].startswith(layout.IN_MEMORY)
    # A trial's start_from changes when it takes over another's checkpoint, so it says nothing of earlier attempts.
    start = None if (spec.get("trial") or {}).get("borrowed") else spec.get("start_from")
    return {
        "number": attempt["number"],
        "state": state,
        "started_at": attempt["started_at"],
        "ended_at": attempt["ended_at"],
        "size": attempt.get("size") or len(attempt["ranks"]),
        "nodes": list(dict.fromkeys(rank["node"] for rank in attempt["ranks"])),
        "ranks": [
            {"rank": number, **_pick(rank, "node", "pid", "gpus", "exit_code")}
            for number, rank in enumerate(attempt["ranks"])
        ],
        "checkpoint": None if in_memory else origin["path"] if origin else start,
        "snapshot": _snapshot(origin) if origin and in_memory else None,
        "checkpoint_read": attempt["resumed"] or (None if attempt.get("reads_hidden") else False),
        "yielded": attempt.get("yielded"),
        "replacements": [_replacement(each) for each in recovery.get("replacements", ())],
        "replacement_count": recovery.get("count", 0),
        "stall": _stall(attempt["stall"]),
        "error": shown_failure(failures[0] if failures else None),
    }


def _replacement(replacement: Document) -> Document:
    shown = _pick(replacement, "rank", "generation", "node", "former_node", "started_at", "recovered_at", "step")
    return {**shown, "error": shown_failure(replacement["cause"])}


def _spec(spec: Document, tags: dict[str, str]) -> Document | None:
    """The spec in the form that a job file takes. A trial's config is shown as its params."""
    shown = {key: value for key, value in spec.items() if key not in _HIDDEN_SPEC}
    if spec.get("trial"):
        shown["params"] = json.loads(spec["trial"]["params"])
    return {**shown, "tags": tags} if shown else None


def _stall(stall: Document | None) -> Document | None:
    if stall is None or stall["verdict"] is None:
        return None
    return {"message": stall["verdict"], "stacks": {rank: stack["text"] for rank, stack in stall["stacks"].items()}}


def _pick(record: Mapping[str, object], *names: str) -> Document:
    return {name: record[name] for name in names}


def unplaceable(reason: str) -> bool:
    """Whether a waiting job's reason is that it needs more than the fleet has."""
    return reason.startswith("no present nodes") or " is more than project " in reason
