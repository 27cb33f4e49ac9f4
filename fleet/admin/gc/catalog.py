"""Looks up the jobs that a deletion concerns, and the unfinished jobs that may need their files."""

import functools
import re
from collections.abc import Iterable
from typing import Any

from fleet.model import layout
from fleet.model.errors import FleetError, FormatError, JobNotFoundError, SpecError
from fleet.store import documents
from fleet.store.checkpoints import deletion_notices
from fleet.store.documents import Document
from fleet.store.jobs import names, unfinished
from fleet.store.jobs.history import FINISHED, History, is_sweep, is_trial, redis_records, stored_record
from fleet.store.objects.storage import Storage, open_storage
from fleet.store.objects.transfers import in_parallel

_SWEEP = re.compile(r"sweep-[0-9a-f]{10}")


class JobCatalog:
    """The jobs of every fleet that shares the storage. With no Redis, it reads a stopped local fleet."""

    def __init__(self, redis: Any | None, storage: Storage) -> None:
        self.redis, self.storage = redis, storage
        self.history = History(redis, lambda: storage)
        self.unreadable: list[str] = []

    def named(self, given: Iterable[str], owner: str | None = None) -> list[Document]:
        """The jobs' records. Each text must be a finished job's id, or a name that only one job has ever had.

        If any of `owner`'s jobs has the name, only those count.
        """
        found: dict[str, Document] = {}
        for text in given:
            record = self.record(text)
            if record is None:
                matches = [each for each in self.jobs if names.of(each) == text]
                matches = matches or [each for each in self.folders.values() if each and names.of(each) == text]
                matches = [each for each in matches if owner and each.get("owner") == owner] or matches
                if not matches:
                    raise JobNotFoundError(f"there is no job {text!r}, so nothing was removed")
                if len(matches) > 1:
                    ids = ", ".join(each["id"] for each in matches[-10:])
                    raise SpecError(f"{len(matches)} jobs are named {text!r} ({ids}); give their ids")
                record = matches[0]
            sweep = self.record(record["spec"]["trial"]["sweep"]) if is_trial(record) else None
            for each in filter(None, [record, sweep]):
                if each["state"] not in FINISHED:
                    raise FleetError(f"job {each['id']} is {each['state']}, so nothing was removed; cancel it first")
            found[record["id"]] = record
        return list(found.values())

    def ended_before(self, moment: float) -> list[Document]:
        return [record for record in self.jobs if record["state"] in FINISHED and record["finished_at"] < moment]

    def why_foreign(self, record: Document) -> str:
        """Why a job's files may not be deleted from here, or "". A copied storage's records point to the original."""
        ours = deletion_notices.location(record["storage"]) == deletion_notices.location(self.storage.url)
        return "" if ours else f"it was stored in {record['storage']}, where its record still points"

    def record(self, job_id: str) -> Document | None:
        return unfinished.current(self.history, job_id)

    @functools.cached_property
    def folders(self) -> dict[str, Document | None]:
        """Every name under jobs/, trials' too, and the record that is there."""
        return self.read(self.storage.children("jobs"))

    @functools.cached_property
    def jobs(self) -> list[Document]:
        """Every job's record, oldest first and without trials."""
        found = {record["id"]: record for record in self.folders.values() if record and not is_trial(record)}
        found |= self._in_redis([each["id"].encode() for each in found.values() if each["state"] not in FINISHED])
        return sorted(found.values(), key=lambda record: record["submitted_at"])

    def read(self, folders: Iterable[str]) -> dict[str, Document | None]:
        def stored(name: str) -> Document | None:
            try:
                return stored_record(self.storage, name)
            except FormatError as error:
                self.unreadable.append(str(error))
                return None

        folders = list(folders)
        return dict(zip(folders, in_parallel(stored, folders), strict=True))

    def unfinished(self, related: Iterable[Document] = ()) -> list[Document]:
        """The jobs that are unfinished now, and other fleets' jobs that continue the named runs of `related`."""
        homes = {each["home"] for each in related if each["home"] == each["root"] and not is_sweep(each)}
        return unfinished.records(self.history, homes)

    @functools.cached_property
    def restorers(self) -> dict[str, list[str]]:
        """For each sweep that has been restored, the sweeps whose journals follow its own."""
        found: dict[str, list[str]] = {}
        for record in self.read(filter(_SWEEP.fullmatch, self.storage.children("jobs"))).values():
            for earlier in record["spec"]["sweep"]["earlier"] if record and is_sweep(record) else ():
                found.setdefault(earlier, []).append(record["id"] if record else "")
        return found

    def lost_trials(self, sweep: Document, known: dict[str, str]) -> dict[str, str]:
        """The sweep's trials that have a folder, although a failover lost them from its journal, and their roots."""
        trial_id = re.compile(rf"{re.escape(sweep['id'])}(-r\d+)*-(?P<number>\d+)")
        folders = {name for url in {sweep["home"], self.storage.url} for name in open_storage(url).children("jobs")}
        # A restored trial saves in the folder that an earlier run made for it.
        inherited = {job.rpartition("-")[2]: root for job, root in known.items() if not root.endswith(f"/{job}")}
        return {
            name: inherited.get(match["number"], layout.join(sweep["home"], layout.job(name)))
            for name in sorted(folders - known.keys())
            if (match := trial_id.fullmatch(name)) and ((record := self.record(name)) is None or is_trial(record))
        }

    def _in_redis(self, ids: Iterable[bytes]) -> dict[str, Document]:
        found = redis_records(self.redis, ids) if self.redis else ()
        return {record["id"]: record for record in (documents.parse(data, "a job's record") for data in found)}
