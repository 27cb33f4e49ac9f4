"""Turning `start_from` into one checkpoint's path. It may name a job, a model, a run's folder or a checkpoint."""

import contextlib
import json
import re
from typing import Any, Literal
from urllib.parse import unquote

from fleet.model import layout, model_names
from fleet.model.errors import FleetError, JobNotFoundError, MissingObjectError, SpecError, StorageError
from fleet.store.checkpoints import manifests, selection
from fleet.store.documents import DamagedError, Document
from fleet.store.feeds import journal
from fleet.store.jobs import lookup
from fleet.store.jobs.history import History, is_sweep, runs_of
from fleet.store.models import versions
from fleet.store.objects.storage import Storage, open_storage
from fleet.store.redis import keys

_READS = 5
_KEYS_SAMPLED = 100
_RUNS_OWN_KEY = re.compile(
    rf"(^|/)(checkpoints/{layout.CHECKPOINT_ID.pattern}/|jobs/[^/]+/(submitted|record|live)\.json$)"
)


def resolve(redis: Any, storage: Storage, given: str) -> str:
    """The path of the checkpoint that `given` names."""
    history = History(redis, lambda: storage)
    source, which = layout.split_start(given)
    try:
        if "://" in source or source.startswith("/"):
            found = _at_path(redis, source, which)
            if isinstance(found, str):
                return found
        elif path := versions.path_of(storage, given) or _by_checkpoint_id(history, given):
            return path
        else:
            found = _of_job(history, source)
        return _choose(redis, found, which)
    except (SpecError, StorageError):
        raise
    except FleetError as error:
        raise SpecError(f"there is no checkpoint to start from at {given}: {error}") from None


def uncommitted(redis: Any, given: str) -> Literal["pending", "unheard of", "lost"] | None:
    """If `given` is the place of a checkpoint that has no manifest, what its job's record says of it.

    It is unheard of if its attempt is running, and the coordinator has not been told of it yet, or has dropped it.
    """
    root, _, checkpoint_id = given.rpartition("/checkpoints/")
    if not (root and (match := layout.CHECKPOINT_ID.fullmatch(checkpoint_id))):
        return None
    # The record is read before the manifest, since the commit may land between the two.
    record = json.loads(redis.get(keys.record(unquote(match[1]))) or "{}")
    if open_storage(root).exists(layout.manifest(checkpoint_id)):
        return None
    for attempt in record.get("attempts", ()):
        if attempt["number"] == int(match[2]) and attempt["ended_at"] is None:
            return "pending" if any(each["id"] == checkpoint_id for each in attempt["pending"]) else "unheard of"
    return "lost"


def postponed(redis: Any, storage: Storage, given: str) -> str | None:
    """What to resolve later, for a job that waits for others. None if `given` is one checkpoint that exists now.

    A job's name is replaced with its id, since a newer job may take the name in the meantime.
    """
    source, which = layout.split_start(given)
    if "://" in source or source.startswith("/"):
        return None if not which and manifests.locate(source) and manifests.exists(source) else given
    if layout.maker(given) or versions.path_of(storage, given):
        return None
    try:
        record = _of_job(History(redis, lambda: storage), source)
        if which == "best":
            selection.best(record, [])  # Fail now, and not after the wait, if it ranks no checkpoints.
    except StorageError:
        raise
    except FleetError as error:
        raise SpecError(f"there is no checkpoint to start from at {given}: {error}") from None
    return f"{record['id']}:{which}" if which else str(record["id"])


def _of_job(history: History, name: str) -> Document:
    try:
        record = history.record(lookup.find(history, name))
    except JobNotFoundError:
        if model_names.match(name):
            raise JobNotFoundError(
                "no job has that name, and no model has that name and version; `fleet models list` shows them"
            ) from None
        raise JobNotFoundError(
            "no job has that id or name, and no folder was found there (on the queue, a folder must be an absolute "
            "path); `fleet jobs --all` lists the jobs, and a model is given as NAME@VERSION"
        ) from None
    if record["spec"] is None:
        raise FleetError(f"job {record['id']} was rejected, and never ran")
    return record


def _by_checkpoint_id(history: History, given: str) -> str | None:
    if maker := layout.maker(given):
        with contextlib.suppress(JobNotFoundError):
            record = history.record(unquote(maker))
            chosen = selection.choose(record, selection.read(record, [record["root"]]), given)
            return chosen["path"] if chosen else None
    return None


def _at_path(redis: Any, path: str, which: str | None) -> Document | str:
    """The path itself if it is a checkpoint, and otherwise the record of the job whose checkpoints are there."""
    if not which and manifests.locate(path):
        return path
    parent, _, leaf = path.rpartition("/")
    if leaf == "checkpoints" and parent and manifests.ids(open_storage(parent)):
        path = parent
    folder = open_storage(path)
    names = folder.children("")
    if record := _run_at(redis, path, names):
        return record
    if not names:
        raise FleetError("nothing is stored there; `fleet checkpoints` has paths")
    if which:
        raise SpecError(f"start_from: :{which} chooses among a job's or a run's checkpoints, and {path} is neither")
    if parent.endswith("/checkpoints") and layout.maker(leaf):
        with contextlib.suppress(MissingObjectError):
            return str(manifests.read(open_storage(parent.removesuffix("/checkpoints") or "/"), leaf)["path"])
    manifests.require_committed(path)
    if any(map(_RUNS_OWN_KEY.search, folder.keys_after("", "", _KEYS_SAMPLED))):
        raise SpecError(f"start_from: {path} holds whole runs; give one run's folder, or a job's id or name")
    return path


def _run_at(redis: Any, path: str, names: list[str]) -> Document | None:
    """The newest job of the run or sweep in this folder, which may have been moved or copied since."""
    if layout.SWEEP_INDEX in names:
        with contextlib.suppress(DamagedError, KeyError):
            home, runs = journal.read_index(path)
            return {**History(redis, lambda: open_storage(home)).record(runs[-1]), "home": home}
    parent, separator, leaf = path.rpartition("/jobs/")
    if separator and "/" not in leaf:
        with contextlib.suppress(JobNotFoundError, DamagedError):
            record = History(redis, lambda: open_storage(parent or "/")).record(unquote(leaf))
            if record["spec"]:
                return {**record, "root": path, "finished_at": None} if "manifests" in names else record
    if "jobs" in names and not {"blobs", layout.OWNERS, layout.HISTORY} & set(names):
        with contextlib.suppress(DamagedError):
            if records := History(None, lambda: open_storage(path)).records(everything=True):
                return {**records[-1], "root": path, "finished_at": None}
    if "manifests" in names and any(map(layout.maker, manifests.ids(open_storage(path)))):
        return {"id": path, "spec": {}, "root": path, "finished_at": None}
    return None


def _choose(redis: Any, record: Document, which: str | None) -> str:
    roots = [record["root"]]
    if is_sweep(record):
        history = History(redis, lambda: open_storage(record["home"]))
        roots = sorted(set(history.trial_roots(record, runs_of(record)).values()))
    # Which of a sweep's trials saved last is a matter of chance.
    which = which or ("best" if is_sweep(record) else "latest")
    for _ in range(_READS):  # Retention may replace a running job's checkpoints between the listing and the reading.
        listed = not is_sweep(record) and manifests.ids(open_storage(record["root"]))
        kept = selection.read(record, roots)
        if any(kept) or not listed:
            break
    if chosen := selection.choose(record, kept, which):
        return str(chosen["path"])
    raise FleetError(f"job {record['id']} has no checkpoints")
