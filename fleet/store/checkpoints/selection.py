"""Choosing the latest, the best or a named checkpoint of a job, or of a sweep's trials."""

from collections.abc import Mapping
from typing import Any, TypeVar

from fleet.model import metric_names
from fleet.model.errors import FleetError
from fleet.model.metrics import score
from fleet.store.checkpoints import manifests
from fleet.store.documents import Document
from fleet.store.objects.storage import open_storage
from fleet.store.objects.transfers import in_parallel

T = TypeVar("T")


def read(record: Mapping[str, Any], roots: list[str]) -> list[list[Document]]:
    """The job's manifests at each root, oldest first."""
    runs = in_parallel(lambda root: manifests.read_all(open_storage(root)), roots)
    return [[manifest for manifest in run if not _is_of_later_job(record, manifest)] for run in runs]


def _is_of_later_job(record: Mapping[str, Any], manifest: Document) -> bool:
    """Whether a later job of the same named run saved this checkpoint. They all share one folder."""
    spec = record.get("spec") or {}
    if not record.get("finished_at") or spec.get("sweep") or spec.get("trial"):
        return False
    return bool(manifest["job_id"] != record["id"] and manifest["time"] > record["finished_at"])


def choose(record: Mapping[str, Any], runs: list[list[Document]], which: str) -> Document | None:
    """Choose a manifest from `runs`, the result of `read`. `which` is "latest", "best" or a checkpoint's id."""
    kept = [manifest for run in runs for manifest in run]
    if which == "latest":
        # Within a run the order is the commits', whatever the clocks said.
        return max((run[-1] for run in runs if run), key=lambda manifest: manifest["time"], default=None)
    if which == "best":
        return best(record, kept)
    if chosen := next((manifest for manifest in kept if manifest["id"] == which), None):
        return chosen
    raise FleetError(f"job {record['id']} has no checkpoint {which!r}; `fleet checkpoints` lists them")


def best(record: Mapping[str, Any], kept: list[Document]) -> Document | None:
    spec = record["spec"] or {}
    metric, mode = spec.get("checkpoint_score"), spec.get("checkpoint_order")
    if not metric and spec.get("sweep"):
        metric, mode = spec["sweep"]["metric"], spec["sweep"]["mode"]
    if not metric:
        raise FleetError(f"job {record['id']} has no checkpoint score, so none is best; choose one by its id")
    if not (mode := mode or metric_names.direction(metric)):
        raise FleetError(f"sweep {record['id']} has no mode for {metric!r}, so none is best; choose one by its id")
    if not kept:
        return None
    chosen, metrics = ranked([(each, each["metrics"]) for each in kept], metric, mode)[-1]
    if score(metrics, metric) is None:
        raise FleetError(f"no checkpoint of job {record['id']} has a number for {metric!r}")
    return chosen


def ranked(kept: list[tuple[T, Document]], metric: str | None, mode: str) -> list[tuple[T, Document]]:
    """Checkpoints with their metrics, the best last. Those with no score come first, and the later wins a tie."""

    def merit(item: tuple[T, Document]) -> tuple[bool, float]:
        value = score(item[1], metric, mode)
        return value is not None, value or 0

    return sorted(kept, key=merit)
