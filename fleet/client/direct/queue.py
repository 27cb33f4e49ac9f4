"""Reads the queue: which jobs wait and why, from their records and the coordinator's summary of each pool."""

import json
import time
from typing import Any, cast

from fleet.client import views
from fleet.model import resources
from fleet.model.records import JobRecord
from fleet.store import policies
from fleet.store.documents import Document
from fleet.store.jobs.history import History, redis_records
from fleet.store.redis import autoscaling, keys
from fleet.store.tasks import waiting as waiting_messages

_AHEAD_SHOWN = 5
_SHAPE = ("workers", "bundle", "helpers", "label_selector", "placement", "workers_per_node")


def waiting(redis: Any) -> list[Document]:
    """Queued jobs and trials, by pool, in the order in which each pool would consider them now."""
    places: dict[tuple[object, ...], int] = {}
    for pool, summary in policies.queue_summaries(redis).items():
        for place, group in enumerate(summary["lanes"]):
            places[group["first"],] = place
            if not group["alone"]:
                places.setdefault((pool, group["priority"], group["project"], group["sweep"]), place)
    records = map(json.loads, redis_records(redis, redis.smembers(keys.ACTIVE)))
    found = [_entry(record, places) for record in records if record["state"] == "queued" and record["spec"]]
    return [entry for _, entry in sorted(found, key=lambda pair: pair[0])]


def _entry(record: Any, places: dict[tuple[object, ...], int]) -> tuple[tuple[Any, ...], Document]:
    shown, spec = views.summary(record), record["spec"]
    sweep = (spec["trial"] or {}).get("sweep")
    alone = record.get("claim") or record.get("holding_since")
    key = (record["id"],) if alone else (shown["pool"], shown["priority"], shown["project"], sweep or "")
    in_line = not (record.get("awaiting") or record.get("choosing_start") or record.get("early") or spec["sweep"])
    order = shown["pool"], not in_line, places.get(key, len(places)), record["sequence"] or float("inf")
    return order, {**shown, "sweep": sweep, "time_limit_s": spec.get("time_limit_s"), "in_line": in_line}


def untaken(redis: Any) -> list[Document]:
    """The messages that no coordinator has turned into jobs yet, in the same form."""
    records = (record for record in waiting_messages.records(redis, "") if record["state"] == "queued")
    return [
        {**views.summary(cast(JobRecord, each)), "sweep": None, "time_limit_s": None, "in_line": False}
        for each in records
    ]


def why(redis: Any | None, history: History, record: JobRecord) -> Document:
    shown, job_id = views.summary(record), record["id"]
    ahead, groups, nodes = None, [], None
    if redis is not None and shown["state"] == "queued":
        line = [each for each in waiting(redis) if each["pool"] == shown["pool"] and each["in_line"]]
        ids = [each["id"] for each in line if each["id"] == job_id or not views.unplaceable(each["reason"])]
        ahead = ids[: ids.index(job_id)] if job_id in ids and not views.unplaceable(shown["reason"]) else None
        groups = policies.queue_summaries(redis).get(shown["pool"], {}).get("lanes", [])
        nodes = _autoscaling(autoscaling.capacity(redis, shown["pool"]), job_id, in_line=job_id in ids)
    log = history.summary(job_id, "log")
    decisions = log["story"]
    if log["untold"]:
        note = {"time": decisions[0]["time"], "lines": [f"{log['untold']} earlier lines are in its log"]}
        decisions = [note, *decisions]
    return {
        **{key: shown[key] for key in ("id", "state", "reason", "priority", "pool", "project")},
        "position": None if ahead is None else len(ahead) + 1,
        "behind": (ahead or [])[:_AHEAD_SHOWN],
        "starts_by": next((group["starts_by"] for group in groups if group["first"] == job_id), None),
        "autoscaler": nodes,
        "story": [{"time": row["time"], "text": "\n".join(row["lines"])} for row in decisions],
    }


def _autoscaling(capacity: Document | None, job_id: str, *, in_line: bool) -> str | None:
    """What the pool's autoscaler is doing for a waiting job."""
    if capacity is None or not (in_line or job_id in (*capacity["awaited"], *capacity["unfit"])):
        return None
    if not capacity["is_running"]:
        return "no nodes are coming: the pool's autoscaler is not running"
    most, node = capacity["max_nodes"], capacity["node"]
    if job_id in capacity["unfit"]:
        each = ", ".join([resources.describe(node["resources"]), *map("=".join, node["labels"].items())])
        each += f" and without {', '.join(capacity['lacked'])}" if capacity["lacked"] else ""
        return f"no nodes are coming: the autoscaler may start up to {most}, each with {each}, which could not run it"
    if problem := capacity["problem"]:
        wait_s = capacity["retry_at"] - time.time()
        return f"nodes are delayed: {problem}" + (
            f"; the autoscaler tries again in {wait_s:.0f} s" if wait_s > 0 else ""
        )
    if job_id in capacity["awaited"]:
        return f"nodes are coming: the autoscaler is starting {capacity['starting']}, of at most {most} in the pool"
    if blocked := capacity["blocked"]:
        who = "it fits" if blocked == job_id else f"job {blocked} is next, and fits"
        return f"no nodes are coming yet: {who} within the pool's limit of {most} only once running jobs end"
    return f"the pool's autoscaler has {capacity['nodes']} of at most {most} nodes, and is starting none for it"


def demand(redis: Any) -> list[Document]:
    """The gangs that wait only because nodes are lacking, counted by shape. A gang needs all of its ranks at once."""
    found: dict[str, Document] = {}
    for pool, summary in policies.queue_summaries(redis).items():
        for group in summary["lanes"]:
            if group["status"] in ("blocked", "unplaceable"):
                shape = {"pool": pool, **{key: group.get(key) for key in _SHAPE}}
                blank = {**shape, "jobs": 0, "unplaceable": group["status"] == "unplaceable"}
                found.setdefault(json.dumps(shape, sort_keys=True), blank)["jobs"] += group["jobs"]
    return list(found.values())


def projects(redis: Any) -> list[Document]:
    """The projects that have terms or unfinished jobs."""
    terms = {(each["pool"], each["name"]): each for each in policies.projects(redis)}
    summaries = policies.queue_summaries(redis)
    live = {(pool, name): each for pool in summaries for name, each in summaries[pool]["projects"].items()}
    return [
        {
            "name": name,
            "pool": pool,
            "weight": terms.get((pool, name), {}).get("weight", 1.0),
            **{key: resources.to_amounts(terms.get((pool, name), {}).get(key, {})) for key in ("quota", "limit")},
            **{key: live.get((pool, name), {}).get(key, {}) for key in ("used", "share")},
        }
        for pool, name in sorted({*terms, *live})
    ]


def running(redis: Any) -> dict[str, list[tuple[str, str]]]:
    """The id and the name of each running job, by node."""
    found: dict[str, list[tuple[str, str]]] = {}
    # Most of a long queue need not be parsed.
    placed = (data for data in redis_records(redis, sorted(redis.smembers(keys.ACTIVE))) if b"ranks" in data)
    for record in map(json.loads, placed):
        if record["attempts"] and record["attempts"][-1]["ended_at"] is None:
            for node in {rank["node"] for rank in record["attempts"][-1]["ranks"]}:
                found.setdefault(node, []).append((record["id"], views.summary(record)["name"]))
    return found
