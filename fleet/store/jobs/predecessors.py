"""Finding the jobs that a new job names in `after`, `after_any`, `after_failure` and `input`."""

from typing import Any, NamedTuple

from fleet.model import layout
from fleet.model.errors import JobNotFoundError, SpecError
from fleet.model.spec import JobSpec
from fleet.store.documents import Document
from fleet.store.jobs import lookup
from fleet.store.jobs.history import History, is_sweep
from fleet.store.objects.storage import Storage


class Found(NamedTuple):
    spec: JobSpec
    """It has ids in place of names wherever the core or a node reads them, since a newer job may take a name."""
    awaited: list[str]


def look_up(redis: Any, storage: Storage, spec: JobSpec) -> Found:
    """Raises if a predecessor does not exist.

    One that has already failed is awaited like any other, so a failure passes down a pipeline however soon it comes.
    """
    if not spec.predecessors:
        return Found(spec, [])
    history = History(redis, lambda: storage)

    def record(key: str, name: str) -> Document:
        try:
            return history.record(lookup.find(history, name))
        except JobNotFoundError as error:
            raise SpecError(f"{key}: {error}") from None

    inputs = [(record("input", name), path) for name, path in spec.inputs]
    for source, path in inputs:
        _check_input(spec, source, path)
    needed = [*(record("after", name) for name in spec.after), *(source for source, _ in inputs)]
    others = {
        key: list(dict.fromkeys(record(key, name)["id"] for name in getattr(spec, key)))
        for key in ("after_any", "after_failure")
    }
    ends, fails = others.values()
    if twice := {each["id"] for each in needed} & {*ends, *fails} | set(ends) & set(fails):
        raise SpecError(
            f"job {min(twice)} is named for two different endings; choose after, after_any or after_failure"
        )
    awaited = [*(each["id"] for each in needed if each["state"] != "succeeded"), *ends, *fails]
    pinned = spec.model_copy(update={**others, "input": [f"{source['id']}:{path}" for source, path in inputs]})
    return Found(pinned, list(dict.fromkeys(awaited)))


def folder_of(record: Document) -> str | None:
    """The folder in which a job runs in place, and so leaves its files. None if it has a copy, and stored outputs."""
    spec = record["spec"]
    return None if spec.get("code") or spec.get("trial") else spec.get("working_dir")


def _check_input(spec: JobSpec, source: Document, path: str) -> None:
    if source["spec"] is None:
        return
    if is_sweep(source):
        raise SpecError(f"input: {source['id']} is a sweep; name one of its trials, or use start_from")
    if spec.working_dir and not (spec.code or layout.is_archive(spec.working_dir)):
        raise SpecError(
            f"input: this job would run in {spec.working_dir} itself, which other jobs may share; give a working_dir "
            "from `fleet pack`, or none"
        )
    if (folder := folder_of(source)) and not path.strip("./"):
        raise SpecError(
            f"input: job {source['id']} runs in {folder} itself, so its files can only be linked; give a path such as "
            "data, or submit that job with --working-dir"
        )
