"""Deletes finished jobs, or only their checkpoints. It first makes a `Plan`, which changes nothing until executed."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import cast

from fleet.admin.gc.catalog import JobCatalog
from fleet.client import connection
from fleet.client.trials import TrialTable
from fleet.model import layout, metric_names
from fleet.model.errors import FleetError, JobNotFoundError, SpecError, StorageError
from fleet.model.records import JobRecord
from fleet.store.checkpoints import deletion_notices, late_scores, selection
from fleet.store.documents import Document
from fleet.store.feeds import journal
from fleet.store.jobs import job_files
from fleet.store.jobs.history import FINAL_RECORD, is_sweep, is_trial, runs_of
from fleet.store.jobs.job_files import StoredCheckpoint
from fleet.store.models import holds
from fleet.store.objects.storage import open_storage
from fleet.store.objects.transfers import in_parallel
from fleet.store.redis import keys
from fleet.system.polling import wait_until

_ARCHIVE_WAIT_S = 15.0
_DELIVERY_WAIT_S = 1.0


@dataclass(eq=False)
class Item:
    """Something that is removed or left as a whole."""

    kind: str
    job: str | None
    path: str
    size: int = 0
    places: list[str] = field(default_factory=list)
    """The item is left if an unfinished job needs any of these."""
    steps: list[Callable[[], None]] = field(default_factory=list)
    last: list[Callable[[], None]] = field(default_factory=list)
    """These run after every item's steps, so that an interrupted command can be repeated."""
    after: list["Item"] = field(default_factory=list)
    """The item is left unless these items, which are handled first, are removed."""
    outcome: str = "removed"
    reason: str = ""

    def leave(self, outcome: str, reason: str) -> None:
        self.outcome, self.reason = outcome, reason

    def view(self) -> Document:
        shown = {"kind": self.kind, "job": self.job, "path": self.path, "bytes": self.size}
        return {**shown, "outcome": self.outcome, "reason": self.reason}


@dataclass
class Plan:
    catalog: JobCatalog
    items: list[Item]
    records: list[Document]
    """The records of the jobs that the items belong to."""
    blob_users: Callable[[], dict[str, str]] = dict

    def __post_init__(self) -> None:
        self._skip_needed()

    @property
    def to_remove(self) -> list[Item]:
        return [item for item in self.items if item.outcome == "removed"]

    def execute(self) -> None:
        """An item that fails does not stop the others."""
        with contextlib.ExitStack() as stack:
            check = self._post_notice(stack)
            chained = [item for item in self.to_remove if item.after]
            for batch in ([item for item in self.to_remove if not item.after], *([item] for item in chained)):
                in_parallel(lambda item: _run_steps(item, item.steps, check), batch)
            for item in self.to_remove:
                _run_steps(item, item.last, check)

    def _post_notice(self, stack: contextlib.ExitStack) -> Callable[[], None]:
        """Post the deletion notice. Full storage accepts no job either, so items are removed until it fits."""
        while item := next((item for item in self.to_remove if item.steps), None):
            places = {place for each in self.to_remove for place in each.places}
            try:
                check = stack.enter_context(deletion_notices.announce(self.catalog.storage, places))
            except StorageError as error:
                if not (error.transient or "quota" in str(error).lower()):
                    raise
                self._skip_needed()
                _run_steps(item, item.steps, lambda: None)
            else:
                self._skip_needed()
                return check
        return lambda: None

    def _skip_needed(self) -> None:
        """Skip the items that a job needs at this moment."""
        ids = {item.job for item in self.to_remove}
        unfinished = self.catalog.unfinished(record for record in self.records if record["id"] in ids) if ids else []
        needed = deletion_notices.LocationOwners([*deletion_notices.needed_by(unfinished), *self.blob_users().items()])
        is_held = holds.held(self.catalog.storage)
        for item in self.to_remove:
            if item.steps and (user := next(filter(None, map(needed.owner, item.places)), None)):
                unfinished_note = "" if item.kind == "blob" else ", and has not finished"
                item.leave("skipped", f"job {user} needs it{unfinished_note}")
            elif item.steps and any(map(is_held, item.places)):
                item.leave("skipped", "a model is being copied from it")
            _skip_if_blocked(item)


def _run_steps(item: Item, steps: list[Callable[[], None]], check: Callable[[], None]) -> None:
    _skip_if_blocked(item)
    with _unless_storage_fails(item):
        for step in steps if item.outcome == "removed" else ():
            check()
            step()
        steps.clear()


def checkpoints(catalog: JobCatalog, records: list[Document], keep: Collection[str] = ()) -> Plan:
    """Plan the removal of the jobs' checkpoints. A sweep's are its trials', including those from before a restore."""
    items: dict[str, Item] = {}

    def survey(record: Document) -> list[StoredCheckpoint]:
        try:
            if is_sweep(record):
                return _stored_checkpoints(catalog.history.trial_roots(record, runs_of(record)))
            return _stored_checkpoints({record["id"]: record["root"]})
        except StorageError as error:
            items[record["id"]] = Item("checkpoint", record["id"], record["root"], outcome="failed", reason=str(error))
            return []

    for record, found in zip(records, in_parallel(survey, records), strict=True):
        try:
            kept, trouble = _kept(catalog, record, found, keep), catalog.why_foreign(record)
        except FleetError as error:
            kept, trouble = {}, f"--keep best: {str(error).partition(';')[0]}"
        # A sweep that is being restored needs its trials' checkpoints before any of those trials is a job again.
        # So does a job whose `start_from` names this one, and is yet to be resolved.
        owners = [record["id"], *runs_of(record), *([record["spec"]["trial"]["sweep"]] if is_trial(record) else [])]
        for saved in found:
            places = [saved.location, deletion_notices.checkpoint_location(saved.id), *map(layout.job, owners)]
            kind = "checkpoint" if saved.committed else "uncommitted"
            item = items.setdefault(saved.url, Item(kind, record["id"], saved.url, saved.size, places, [saved.delete]))
            if trouble or saved.id in kept:
                item.leave("skipped" if trouble else "kept", trouble or kept[saved.id])
    return Plan(catalog, list(items.values()), records)


def jobs(catalog: JobCatalog, records: list[Document]) -> Plan:
    """Plan the removal of the jobs with their checkpoints, and of each sweep with its trials."""
    ids = {record["id"] for record in records}
    for record in filter(is_trial, records):
        if (sweep := record["spec"]["trial"]["sweep"]) not in ids and catalog.record(sweep):
            raise SpecError(f"job {record['id']} is a trial, which goes with its sweep: `fleet rm {sweep}`")
    records = [each for each in records if not (is_trial(each) and each["spec"]["trial"]["sweep"] in ids)]
    records.sort(key=lambda record: -len(runs_of(record)))
    owed = _undelivered(catalog, {record["id"] for record in records if record.get("task")})
    items = {item.job: item for item in in_parallel(functools.partial(_job, catalog, owed), records)}
    for record in filter(is_sweep, records):
        for later in catalog.restorers.get(record["id"], ()):
            if later in items:
                items[record["id"]].after.append(items[later])
            else:
                items[record["id"]].leave("skipped", f"job {later} restored it, and reads its journal; name both")
    return Plan(catalog, list(items.values()), records)


def discard(catalog: JobCatalog, record: Document) -> None:
    """Remove a finished job without a plan. Only for a job that the caller made, and that no other job can need."""
    _wait_for_archiver(catalog, [record["id"]])
    job_files.delete_files(catalog.redis, catalog.storage, record)
    job_files.delete_record(catalog.storage, record)


def _job(catalog: JobCatalog, owed: Collection[str], record: Document) -> Item:
    redis, storage = catalog.redis, catalog.storage
    item = Item("job", record["id"], record["root"])
    if reason := catalog.why_foreign(record):
        item.leave("skipped", reason)
        return item
    if record["id"] in owed:
        item.leave("skipped", "its Celery task does not have its result yet; `fleet doctor` says why")
        return item
    with _unless_storage_fails(item):
        trials = catalog.history.trial_roots(record, [record["id"]]) if is_sweep(record) else {}
        trials |= catalog.lost_trials(record, trials) if is_sweep(record) else {}
        saves = _stored_checkpoints({record["id"]: record["root"], **trials})
        # A trial that Redis lost before it was archived has files, and no record.
        stand_in = {**record, "spec": None}
        members = [*in_parallel(lambda job_id: catalog.record(job_id) or {**stand_in, "id": job_id}, trials), record]
        stored = in_parallel(functools.partial(job_files.files, storage), members)
        item.size = sum(saved.size for saved in saves)
        item.size += sum(sum(sizes.values()) for each in stored for _, sizes in each)
        item.size += sum(len(_compact(member)) * len(each) for member, each in zip(members, stored, strict=True))
        item.places = [layout.job(record["id"]), *(saved.location for saved in saves)]
        item.places += [deletion_notices.checkpoint_location(saved.id) for saved in saves]
        item.places += [
            deletion_notices.location(record["home"], layout.job(member["id"], "outputs")) for member in members
        ]
        item.steps = [functools.partial(_wait_for_archiver, catalog, [member["id"] for member in members])]
        item.steps += [saved.delete for saved in saves]
        for member in members[:-1]:
            item.steps += [functools.partial(job_files.delete_files, redis, storage, member)]
            item.steps += [functools.partial(job_files.delete_record, storage, member)]
        if is_sweep(record):
            item.steps.append(functools.partial(_unlist, record))
        item.steps += [functools.partial(job_files.delete_files, redis, storage, record)]
        item.last = [functools.partial(job_files.delete_record, storage, record)]
    return item


def _undelivered(catalog: JobCatalog, ids: set[str]) -> set[str]:
    """Those whose Celery tasks lack their results. Jobs that have only just ended share a moment to deliver them."""

    def owed() -> set[str]:
        return ids.intersection(map(bytes.decode, catalog.redis.hkeys(keys.OUTBOX))) if catalog.redis else set()

    wait_until(lambda: not owed(), _DELIVERY_WAIT_S)
    return owed()


def _wait_for_archiver(catalog: JobCatalog, ids: list[str]) -> None:
    """The archiver would write again what has been deleted. With no leader, it is not running."""
    redis, deadline = catalog.redis, time.monotonic() + _ARCHIVE_WAIT_S
    assert redis is not None
    while any(redis.hmget(keys.UNARCHIVED, ids)) and redis.exists(keys.LEADER):
        # With storage full the archiver may never finish, and removing jobs is then the cure.
        if time.monotonic() > deadline:
            if catalog.storage.exists(layout.job(ids[-1], FINAL_RECORD)):
                return
            raise StorageError("the coordinator has yet to finish storing it; run the command again")
        time.sleep(0.02)


def _unlist(sweep: Document) -> None:
    with contextlib.suppress(JobNotFoundError):
        if sweep["id"] in (runs := journal.read_index(sweep["root"])[1]):
            if earlier := runs[: runs.index(sweep["id"])]:
                journal.write_index(sweep["root"], earlier)
            else:
                open_storage(sweep["root"]).delete(layout.SWEEP_INDEX)


def _stored_checkpoints(roots: dict[str, str]) -> list[StoredCheckpoint]:
    makers: dict[str, list[str]] = {}
    for job_id, root in roots.items():
        makers.setdefault(root, []).append(job_id)
    by_root = in_parallel(lambda root: job_files.checkpoints(root, makers[root]), makers)
    return [each for found in by_root for each in found]


def _kept(
    catalog: JobCatalog, record: Document, saves: list[StoredCheckpoint], keep: Collection[str]
) -> dict[str, str]:
    """The checkpoints that `--keep` keeps: the reason for each, by its id."""
    whole = [(saved.root.url, saved.manifest) for saved in saves if saved.committed and saved.manifest]
    whole.sort(key=lambda pair: (pair[1]["number"], pair[1]["time"]))
    kept: dict[str, str] = {}
    if "latest" in keep:
        ends = {(url, manifest.get("lineage", "")): manifest for url, manifest in whole}
        kept = {manifest["id"]: "it is the latest from before the job started again" for manifest in ends.values()}
        kept |= {manifest["id"]: "it is the latest" for manifest in dict(whole).values()}
    if keep and whole:
        candidates = [{**each, "metrics": late_scores.metrics_of(open_storage(url), each)} for url, each in whole]
        try:
            kept |= {best["id"]: "it is the best" for best in _best_checkpoints(record, candidates) if best}
        except FleetError:
            if "best" in keep:
                raise
        # `status` and get_best_result() rank trials by their last results, and may name another.
        leader = TrialTable.read(connection.current(), cast(JobRecord, record)).best() if is_sweep(record) else None
        if leader and (last := dict(whole).get(leader.path or "")):
            kept.setdefault(last["id"], "it is the best trial's last")
    return kept


def _best_checkpoints(record: Document, candidates: list[Document]) -> list[Document | None]:
    """The first release stored a loss that had no order as "max", so of such a job the lowest is kept too."""
    found, spec = [selection.best(record, candidates)], record["spec"]
    if spec["checkpoint_score"] and metric_names.direction(spec["checkpoint_score"]) == "min":
        found.append(selection.best({**record, "spec": {**spec, "checkpoint_order": "min"}}, candidates))
    return found


def _skip_if_blocked(item: Item) -> None:
    if item.outcome == "removed" and (later := next((each for each in item.after if each.outcome != "removed"), None)):
        item.leave("skipped", f"job {later.job} restored it, and stays")


def _compact(record: Document) -> bytes:
    """The record's bytes as they are stored."""
    return json.dumps(record, separators=(",", ":"), ensure_ascii=False).encode()


@contextlib.contextmanager
def _unless_storage_fails(item: Item) -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        item.leave("failed", str(error))
