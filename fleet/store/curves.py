"""A job's metrics as curves of bounded length, however many values it has reported.

Neighbouring values share a bucket, which keeps their lowest and highest, so no spike is lost.
"""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from fleet.model import limits
from fleet.store.documents import Document

AXES = ("step", "global_step", "training_iteration", "epoch")
"""The first of these that comes with a metric says where its values stand."""

_BOOKKEEPING = frozenset(
    {*AXES, "timestamp", "pid", "time_total_s", "time_this_iter_s", "time_since_restore", "iterations_since_restore"}
)

# A bucket is a list, since thousands are stored.
_ATTEMPT, _SUPERSEDED, _REPORT, _STEP, _TIME, _COUNT, _FINITE, _MEAN, _LOW, _HIGH = range(10)


def blank() -> Document:
    return {"series": {}, "serials": {}, "reports_before": {}}


def add(curves: Document, row: Document) -> None:
    """Take in any row of a results feed."""
    if row["kind"] == "started":
        _restart(curves, row)
    elif row["kind"] in ("report", "log") and row["serial"] > curves["serials"].get(str(row["rank"]), 0):
        curves["serials"][str(row["rank"])] = row["serial"]  # A failover of Redis can repeat rows.
        for name, value in _numbers(row["metrics"]):
            series = curves["series"].get(name)
            room = series is not None or len(curves["series"]) < limits.CURVES
            if room and (series is None or row["rank"] < series["rank"]):
                axis = next((axis for axis in AXES if _place(row, axis) is not None), row["kind"])
                series = {"rank": row["rank"], "axis": axis, "width": 1, "count": 0, "buckets": []}
                curves["series"][name] = series
            if series is not None and series["rank"] == row["rank"]:
                _extend(series, row, _step(curves, series, row), value)


def view(curves: Document) -> list[Document]:
    return [
        {
            "name": name,
            "rank": series["rank"],
            "axis": series["axis"],
            "lines": [
                {"attempt": attempt, "superseded": superseded, "points": list(map(_point, buckets))}
                for (attempt, superseded), buckets in groupby(series["buckets"], lambda each: each[:_REPORT])
            ],
        }
        for name, series in curves["series"].items()
    ]


def _numbers(metrics: Document, above: str = "") -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if type(value) is dict:
            yield from _numbers(value, f"{above}{name}/")
        elif (above or name not in _BOOKKEEPING) and (type(value) is float or _is_small_int(value)):
            yield above + name, value


def _is_small_int(value: Any) -> bool:
    return type(value) is int and value.bit_length() < 1000


def _place(row: Document, axis: str) -> float | None:
    value: float = row["metrics"].get(axis)
    return value if (type(value) is float and math.isfinite(value)) or _is_small_int(value) else None


def _step(curves: Document, series: Document, row: Document) -> float:
    if series["axis"] == "report":
        return int(curves["reports_before"].get(str(row["attempt"]), 0) + row["index"])
    if series["axis"] == "log":
        return int(series["count"] + 1)
    given = _place(row, series["axis"])
    return series["buckets"][-1][_STEP] if given is None else given


def _extend(series: Document, row: Document, step: float, value: float) -> None:
    buckets = series["buckets"]
    if not buckets or buckets[-1][_COUNT] >= series["width"] or buckets[-1][_ATTEMPT] != row["attempt"]:
        if len(buckets) >= limits.CURVE_POINTS:
            _thin(series)
        # A log's index is the number of reports before it.
        buckets.append([row["attempt"], False, row["index"] + (row["kind"] == "log"), 0, 0, 0, 0, 0, value, value])
    bucket = buckets[-1]
    bucket[_STEP], bucket[_TIME] = step, row["time"]
    bucket[_COUNT] += 1
    series["count"] += 1
    if math.isfinite(value):
        _blend(bucket, 1, value, value, value)


def _blend(bucket: list[Any], finite: int, mean: float, low: float, high: float) -> None:
    if bucket[_FINITE]:
        share = finite / (bucket[_FINITE] + finite)
        mean = bucket[_MEAN] * (1 - share) + mean * share
        low, high = min(low, bucket[_LOW]), max(high, bucket[_HIGH])
    bucket[_FINITE:] = bucket[_FINITE] + finite, mean, low, high


def _thin(series: Document) -> None:
    """Double the buckets' width. Attempts share none, so of very many attempts the oldest go."""
    buckets, width, merged = series["buckets"], 2 * series["width"], list[list[Any]]()
    for bucket in buckets:
        if merged and (last := merged[-1])[:_REPORT] == bucket[:_REPORT] and last[_COUNT] + bucket[_COUNT] <= width:
            last[_STEP : _COUNT + 1] = bucket[_STEP], bucket[_TIME], last[_COUNT] + bucket[_COUNT]
            if bucket[_FINITE]:
                _blend(last, *bucket[_FINITE:])
        else:
            merged.append(bucket)
    if len(merged) < len(buckets):
        series["width"] = width
    buckets[:] = merged[-limits.CURVE_POINTS * 7 // 8 :]


def _restart(curves: Document, row: Document) -> None:
    origin, before = row["resume_from"], curves["reports_before"]
    point = (origin["attempt"], origin["index"]) if origin and origin["job_id"] == row["job_id"] else (0, 0)
    reached = before.get(str(point[0]), 0) + point[1]
    curves["reports_before"] = {
        str(point[0]): reached - point[1],
        **dict(list(before.items())[-limits.ATTEMPTS_KEPT :]),
    }
    curves["reports_before"][str(row["attempt"])], curves["serials"] = reached, {}
    for series in curves["series"].values():
        for bucket in series["buckets"]:
            if not bucket[_SUPERSEDED] and (bucket[_ATTEMPT], bucket[_REPORT]) > point:
                bucket[_SUPERSEDED] = True
                series["count"] -= bucket[_COUNT]


def _point(bucket: list[Any]) -> list[float | None]:
    return [bucket[_STEP], bucket[_TIME], *(bucket[_MEAN:] if bucket[_FINITE] else [None] * 3)]
