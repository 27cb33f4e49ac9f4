"""What a list of jobs shows of each, and the entry by which a search finds it."""

import json
from collections.abc import Mapping
from typing import Any

from fleet.model import limits
from fleet.model.job_query import JobQuery
from fleet.model.metrics import by_name
from fleet.store.documents import Document
from fleet.store.feeds.curves import AXES
from fleet.store.jobs import names

_POSITION, _TIME, _, _LOW, _HIGH = range(5)
"""The first fields of a curve's point."""


def summary(record: Mapping[str, Any]) -> Document:
    spec = record["spec"] or {}
    return {
        "id": record["id"],
        "name": names.of_spec(spec),
        "state": record["state"],
        "reason": record["reason"],
        "workers": spec.get("workers", 0),
        "min_workers": spec.get("min_workers"),
        "priority": spec.get("priority", 0),
        "pool": spec.get("pool", "default"),
        "project": spec.get("project", "default"),
        "owner": record.get("owner"),
        "tags": record.get("tags", {}),
        "submitted_at": record["submitted_at"],
        "finished_at": record["finished_at"],
    }


def entry(record: Document) -> Document:
    """The job's summary, and the text that a search looks in. The catalog adds `metrics` and `reserved` time."""
    job, spec = summary(record), record["spec"] or {}
    texts = [job["id"], job["name"], job["owner"], job["project"], (record.get("git") or {}).get("commit")]
    texts += [f"{key}={value}" for key, value in job["tags"].items()]
    params = " ".join(f"{name}={value}" for name, value in by_name(spec.get("params", {})).items())
    texts += [text[: limits.SEARCHED_CHARS] for text in (" ".join(spec.get("command") or ()), params)]
    return {"job": job, "text": "\n".join(filter(None, texts)).casefold()}


def matches(found: Document, query: JobQuery) -> bool:
    job = found["job"]
    return (
        query.owner in (None, job["owner"])
        and (not query.states or job["state"] in query.states)
        and query.tags.items() <= job["tags"].items()
        and all(word in found["text"] for word in query.words)
    )


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def decode(line: bytes) -> Document:
    found: Document = json.loads(line)
    return found


def needles(query: JobQuery) -> list[bytes]:
    """Bytes that the encoded entry of every match has, so that most entries need not be parsed."""
    pairs = [{key: value} for key, value in query.tags.items()]
    if query.owner is not None:
        pairs.append({"owner": query.owner})
    if len(query.states) == 1:
        pairs.append({"state": query.states[0]})
    return [encode(each)[1:-1] for each in (*pairs, *query.words)]


def last_values(last_report: Document | None, curves: list[Document]) -> dict[str, float]:
    """The last value of each numeric metric, from a summary of the results, but none that a restart has superseded.

    Counters such as `step` have no curves of their own, and are the axes of others.
    """
    values, undone, ends = {}, set(), []
    for curve in curves:
        kept = [line["points"][-1] for line in curve["lines"] if not line["superseded"]]
        if curve["lines"] and curve["lines"][-1]["superseded"]:
            undone.add(curve["name"])
            # Neighbouring values share a point, which has the last one only if it is their lowest and their highest.
            if kept and kept[-1][_LOW] is not None and kept[-1][_LOW] == kept[-1][_HIGH]:
                values[curve["name"]] = kept[-1][_LOW]
        else:
            values[curve["name"]] = float(curve["last"]) if isinstance(curve["last"], str) else curve["last"]
        if kept and curve["axis"] in AXES:
            ends.append((kept[-1][_TIME], curve["axis"], kept[-1][_POSITION]))
    reported = by_name(last_report["metrics"]) if last_report else {}
    counters = {name: value for name, value in reported.items() if type(value) in (int, float)}
    return {axis: at for _, axis, at in sorted(ends)} | (counters if undone.isdisjoint(reported) else {}) | values
