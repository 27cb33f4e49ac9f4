"""A job's metrics as curves of bounded length, however many values it has reported.

Neighbouring values share a bucket, which keeps their lowest and highest and counts those that are not finite. So no
spike and no NaN is lost.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from fleet.model import limits
from fleet.model.metrics import by_name
from fleet.store.documents import Document

AXES = ("step", "global_step", "training_iteration", "epoch")
"""A metric's x axis is the first of these that is reported with it, for as long as that keeps increasing."""

_BOOKKEEPING = frozenset(
    {*AXES, "timestamp", "pid", "time_total_s", "time_this_iter_s", "time_since_restore", "iterations_since_restore"}
)

_Position = tuple[float, int]
"""A value's position: on its metric's axis, and by the count of reports or of that metric's logs."""


@dataclass(slots=True)
class _Bucket:
    attempt: int
    report: int
    """The report of the bucket's first value. A restart from an earlier report supersedes the bucket."""
    position: _Position
    time: float
    count: int
    finite: int
    mean: float
    low: float
    high: float
    peak: _Position
    superseded: bool = False

    def extend(self, later: "_Bucket") -> None:
        if later.finite and not self.finite:
            self.mean, self.low, self.high, self.peak = later.mean, later.low, later.high, later.peak
        elif later.finite:
            share = later.finite / (self.finite + later.finite)
            self.mean, self.low = self.mean * (1 - share) + later.mean * share, min(self.low, later.low)
            if later.high > self.high:
                self.high, self.peak = later.high, later.peak
        self.position, self.time = later.position, later.time
        self.count += later.count
        self.finite += later.finite

    def point(self, by: int) -> list[float | None]:
        values = [self.mean, self.low, self.high, self.peak[by]] if self.finite else [None] * 4
        return [self.position[by], self.time, *values, self.count - self.finite]


@dataclass(slots=True)
class _Series:
    rank: int
    kind: str
    axis: str | None
    buckets: list[_Bucket]
    width: int = 1
    count: int = 0
    repeats: int = 0
    last: float = 0

    def add(self, bucket: _Bucket, value: float, limit: int) -> None:
        before = self.buckets[-1] if self.buckets and self.buckets[-1].attempt == bucket.attempt else None
        if before and self.axis and bucket.position[0] <= before.position[0]:
            self.repeats += 1
            if bucket.position[0] < before.position[0] or self.repeats > max(2, self.count / 4):
                self.axis = None
        self.count, self.last = self.count + 1, value
        if before and before.count < self.width:
            before.extend(bucket)
            return
        if len(self.buckets) >= limit:
            self._downsample(limit)
        self.buckets.append(bucket)

    def _downsample(self, limit: int) -> None:
        """Double the buckets' width. No bucket spans attempts, so of very many attempts the oldest are dropped."""
        while len(self.buckets) > limit * 7 // 8:
            merged: list[_Bucket] = []
            for bucket in self.buckets:
                if merged and _line(merged[-1]) == _line(bucket) and merged[-1].count + bucket.count <= 2 * self.width:
                    merged[-1].extend(bucket)
                else:
                    merged.append(bucket)
            if len(merged) < len(self.buckets):
                self.buckets, self.width = merged, 2 * self.width
            else:
                self.buckets = merged[-(limit * 7 // 8) :]


class Curves:
    def __init__(self, stored: Document | None = None) -> None:
        stored = stored or {"series": {}, "serials": {}, "reports_before": {}}
        self._serials: dict[str, int] = stored["serials"]
        self._reports_before: dict[str, int] = stored["reports_before"]
        self._series = {
            name: _Series(**{**series, "buckets": [_Bucket(*bucket) for bucket in series["buckets"]]})
            for name, series in stored["series"].items()
        }

    def stored(self) -> Document:
        series = {
            name: {**_fields(each), "buckets": [list(_fields(bucket).values()) for bucket in each.buckets]}
            for name, each in self._series.items()
        }
        return {"series": series, "serials": self._serials, "reports_before": self._reports_before}

    def add(self, row: Document) -> None:
        """Take in any row of a results feed."""
        if row["kind"] == "started":
            self._restart(row)
        elif row["kind"] in ("report", "log") and row["serial"] > self._serials.get(str(row["rank"]), 0):
            self._serials[str(row["rank"])] = row["serial"]  # A failover of Redis can repeat rows.
            for name, value in _numbers(row["metrics"]):
                series = self._series.get(name)
                if row["rank"] < series.rank if series else len(self._series) < limits.CURVES:
                    axis = next((axis for axis in AXES if _axis_value(row, axis) is not None), None)
                    series = self._series[name] = _Series(row["rank"], row["kind"], axis, [])
                if series and series.rank == row["rank"]:
                    limit = min(limits.CURVE_POINTS, limits.ALL_CURVES_POINTS // len(self._series))
                    series.add(self._bucket(series, row, value), value, limit)

    def view(self) -> list[Document]:
        return [
            {
                "name": name,
                "rank": series.rank,
                "axis": series.axis or series.kind,
                "last": series.last if math.isfinite(series.last) else json.dumps(series.last),
                "lines": [
                    {"attempt": attempt, "superseded": lost, "points": [b.point(not series.axis) for b in buckets]}
                    for (attempt, lost), buckets in groupby(series.buckets, _line)
                ],
            }
            for name, series in self._series.items()
        ]

    def _bucket(self, series: _Series, row: Document, value: float) -> _Bucket:
        reports = self._reports_before.get(str(row["attempt"]), 0) + row["index"]
        given = _axis_value(row, series.axis) if series.axis else 0
        position = (
            series.buckets[-1].position[0] if given is None else given,
            reports if series.kind == "report" else series.count + 1,
        )
        report = row["index"] + (row["kind"] == "log")  # A log's index is the number of reports before it.
        return _Bucket(
            row["attempt"], report, position, row["time"], 1, math.isfinite(value), value, value, value, position
        )

    def _restart(self, row: Document) -> None:
        origin, before = row["resume_from"], self._reports_before
        point = (origin["attempt"], origin["index"]) if origin and origin["job_id"] == row["job_id"] else (0, 0)
        start, recent = before.get(str(point[0]), 0), dict(list(before.items())[-limits.ATTEMPTS_KEPT :])
        self._reports_before = {str(point[0]): start, **recent, str(row["attempt"]): start + point[1]}
        self._serials = {}
        for series in self._series.values():
            for bucket in series.buckets:
                if not bucket.superseded and (bucket.attempt, bucket.report) > point:
                    bucket.superseded = True
                    series.count -= bucket.count


def _line(bucket: _Bucket) -> tuple[int, bool]:
    return bucket.attempt, bucket.superseded


def _fields(value: Any) -> Document:
    return {name: getattr(value, name) for name in value.__slots__}


def _numbers(metrics: Document) -> Iterator[tuple[str, float]]:
    return ((name, value) for name, value in by_name(metrics).items() if name not in _BOOKKEEPING and _is_number(value))


def _is_number(value: Any) -> bool:
    return type(value) is float or (type(value) is int and value.bit_length() < 1000)


def _axis_value(row: Document, axis: str) -> float | None:
    value: float = row["metrics"].get(axis)
    return value if _is_number(value) and math.isfinite(value) else None
