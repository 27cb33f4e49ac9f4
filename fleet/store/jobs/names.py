"""Jobs' display names, and the index in storage that finds a finished job by its name."""

from collections.abc import Iterator

from fleet.model import layout
from fleet.store.documents import Document
from fleet.store.objects.storage import Storage

_PAGE = 16


def of_spec(spec: Document) -> str:
    """A trial's own name, a job's, or else that of its script or program."""
    if name := (spec.get("trial") or spec).get("name"):
        return str(name)
    command = spec.get("command") or ["sweep" if spec.get("sweep") else "function" if spec else "rejected"]
    return str(next((word for word in command[:3] if word.endswith(".py")), command[0])).rpartition("/")[2][:60]


def of(record: Document) -> str:
    return of_spec(record["spec"] or {})


def entry(record: Document) -> str:
    """The key of a finished job's empty object in the index."""
    index = layout.TRIAL_NAMES if (record["spec"] or {}).get("trial") else layout.JOB_NAMES
    return layout.join(index, layout.name_entry(of(record), record["id"], record["submitted_at"]))


def indexed(storage: Storage, index: str, name: str) -> Iterator[str]:
    """The folders of the jobs that have had this name, newest first."""
    shard, _, prefix = layout.name_prefix(name).partition("/")
    after = prefix
    while keys := [key for key in storage.keys_after(f"{index}/{shard}", after, _PAGE) if key.startswith(prefix)]:
        yield from map(folder, keys)
        after = keys[-1]


def unindexed(storage: Storage) -> list[str]:
    """The folders of finished jobs that are not in the index, such as the first release's, newest first."""
    known = set(map(folder, storage.keys(layout.JOB_NAMES)))
    return [each for each in map(folder, storage.keys(layout.HISTORY)) if each not in known]


def folder(key: str) -> str:
    """The folder under `jobs/` that a key in an index, or in the list of finished jobs, stands for."""
    return key.partition(".")[2]
