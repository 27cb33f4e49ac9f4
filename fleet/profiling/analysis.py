"""One attempt's profile, from its samples and its ranks' totals, in the shape that `fleet profile --json` promises."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable

from fleet.model import resources
from fleet.model.errors import SpecError
from fleet.model.records import AttemptRecord, JobRecord, RankRecord
from fleet.profiling import diagnosis
from fleet.store.documents import Document

_TRAFFIC = ("received", "sent", "loopback")
_TOTALS = ("wall_s", "cpu_s", "peak_memory", "peak_rss", "disk_read", "disk_written", "first_step_s")
_ROW_DELAY_S = 3.0
"""The longest that a worker is expected to take between measuring a rank and dating the row."""


def choose_attempt(record: JobRecord, number: int | None) -> AttemptRecord | None:
    """The attempt with this number, by default the latest. None if the job has not started."""
    attempts = {attempt["number"]: attempt for attempt in record["attempts"]}
    if number is not None and number not in attempts:
        known = f"it has {min(attempts)} to {max(attempts)}" if attempts else "it has none"
        raise SpecError(f"job {record['id']} has no attempt {number}; {known}")
    return attempts.get(max(attempts, default=0) if number is None else number)


def check_rank(record: JobRecord, rank: int | None) -> None:
    spec = record["spec"] or {}
    count = spec.get("workers", 0) + len(spec.get("helpers", ()))
    if rank is not None and not 0 <= rank < count:
        raise SpecError(f"job {record['id']} has no rank {rank}; its ranks are 0 to {max(0, count - 1)}")


def view(
    record: JobRecord, attempt: AttemptRecord | None, rows: Iterable[Document], only: int | None = None
) -> Document:
    """`rows` are those of the profile and the results. Findings compare all ranks, even if `only` one is shown."""
    found: dict[tuple[str, object], list[Document]] = defaultdict(list)
    placed = attempt["ranks"] if attempt else []
    for row in rows:
        if attempt and attempt.get("size") and row["kind"] == "started" and row["attempt"] == attempt["number"]:
            # The record has only an old attempt's first ranks.
            others = row.get("nodes", [])[len(placed) : row["world_size"]]
            placed = [*placed, *(placed[0] | {"node": node, "exit_code": None} for node in others)]
        if attempt and row["kind"] in ("sample", "usage", "network", "trace") and row["attempt"] == attempt["number"]:
            found[row["kind"], row.get("rank", row.get("node"))].append(row)
    generations = ((attempt.get("recovery") if attempt else None) or {}).get("generations", {})
    ranks = []
    for number, each in enumerate(placed):
        samples, totals = found["sample", number], found["usage", number]
        if generation := generations.get(str(number), 0):
            samples, totals = _of_newest_process(samples, totals)
        ranks.append({**_rank(number, each, _in_order(samples), totals), "generation": generation})
    shown = [rank for rank in ranks if only in (None, rank["rank"])]
    nodes = dict.fromkeys(rank["node"] for rank in shown)
    return {
        "id": record["id"],
        "state": record["state"],
        "attempt": attempt and attempt["number"],
        "ranks": shown,
        "nodes": [_node(name, _in_order(found["network", name])) for name in nodes],
        "findings": [each for each in diagnosis.findings(ranks) if only is None or only in each["ranks"]],
        "traces": [
            {key: row[key] for key in ("rank", "first", "steps", "problem")}
            for rank in shown
            for row in found["trace", rank["rank"]]
        ],
        "trials": None,
    }


def _of_newest_process(samples: list[Document], totals: list[Document]) -> tuple[list[Document], list[Document]]:
    """A replacement's running totals start again from nothing. Its rows are told apart by when their process began."""
    newest = max((row["time"] - row["wall_s"] for row in (*samples, *totals)), default=0.0)

    def is_newest(row: Document) -> bool:
        return bool(newest - (row["time"] - row["wall_s"]) <= min(_ROW_DELAY_S, row["wall_s"] / 2))

    return list(filter(is_newest, samples)), list(filter(is_newest, totals))


def _in_order(rows: list[Document]) -> list[Document]:
    """The rows by time, without the duplicates that a failover of Redis can leave."""
    return sorted({row["time"]: row for row in rows}.values(), key=lambda row: row.get("wall_s", row["time"]))


def _rank(number: int, placed: RankRecord, samples: list[Document], totals: list[Document]) -> Document:
    last = (totals or samples or [{}])[-1]
    reserved = resources.to_amounts(placed["resources"])
    return {
        "rank": number,
        "node": placed["node"],
        "helper": placed.get("helper", False),
        "exit_code": placed["exit_code"],
        "final": bool(totals),
        "time": last.get("time"),
        **{name: last.get(name) for name in _TOTALS},
        "reserved": {"cpus": reserved.get(resources.CPU, 0), "memory": reserved.get(resources.MEMORY, 0)},
        "gpus": _gpus(samples),
        "steps": int(last.get("steps", 0)),
        "data_wait_s": last.get("data_s", 0.0) if last else None,
        "step": _step(last),
        "series": [_point(before, after) for before, after in itertools.pairwise([{}, *samples])],
    }


def _step(row: Document) -> Document | None:
    """The statistics of one step's time. The first step is left out."""
    if (count := row.get("steps", 0) - 1) < 1 or not row.get("step_s"):
        return None
    mean, own = row["step_s"] / count, row.get("own_s", 0) / count
    return {
        "mean_s": mean,
        "deviation_s": math.sqrt(max(0, row.get("step_squares", 0) / count - mean**2)),
        "max_s": row.get("step_max_s", 0),
        "data_wait_s": row.get("step_data_s", 0) / count,
        "own_s": own,
        "own_deviation_s": math.sqrt(max(0, row.get("own_squares", 0) / count - own**2)),
    }


def _point(before: Document, after: Document) -> Document:
    def gain(name: str) -> float:
        return float(after.get(name, 0) - before.get(name, 0))

    span = max(gain("wall_s"), 1e-6)
    timed = max(after.get("steps", 0), 1) - max(before.get("steps", 0), 1)
    return {
        "time": after["time"],
        "cpus": gain("cpu_s") / span,
        "memory": after["memory"],
        **{f"{name}_per_s": gain(name) / span if name in after else None for name in ("disk_read", "disk_written")},
        "gpus": after.get("gpus", []),
        "steps": int(after.get("steps", 0)),
        "step_s": gain("step_s") / timed if timed else None,
        "data_wait_s": gain("step_data_s") / timed if timed else None,
        "own_s": gain("own_s") / timed if timed else None,
    }


def _gpus(samples: list[Document]) -> list[Document]:
    """Later samples are further apart, so each counts for the time since the one before."""
    readings: dict[str, list[tuple[float, Document]]] = defaultdict(list)
    for before, after in itertools.pairwise([{"wall_s": 0}, *samples]):
        for gpu in after.get("gpus", ()):
            readings[gpu["card"]].append((after["wall_s"] - before["wall_s"], gpu))
    return [
        {
            "card": card,
            "utilization": _mean([(span, gpu["utilization"]) for span, gpu in seen if gpu["utilization"] is not None]),
            "peak_memory": max(gpu["memory"] for _, gpu in seen),
            "capacity": seen[-1][1]["capacity"],
        }
        for card, seen in readings.items()
    ]


def _mean(weighted: list[tuple[float, float]]) -> float | None:
    total = sum(weight for weight, _ in weighted)
    return sum(weight * value for weight, value in weighted) / total if total else None


def _node(name: str, samples: list[Document]) -> Document:
    series, totals = [], dict.fromkeys(_TRAFFIC, 0)
    for before, after in itertools.pairwise(samples):
        # The counters fall when an interface goes away.
        moved = {key: max(0, after[key] - before[key]) for key in _TRAFFIC}
        totals = {key: totals[key] + moved[key] for key in _TRAFFIC}
        span = after["time"] - before["time"]
        series.append({"time": after["time"], **{f"{key}_per_s": moved[key] / span for key in _TRAFFIC}})
    return {"node": name, **(totals if series else dict.fromkeys(_TRAFFIC)), "series": series}
