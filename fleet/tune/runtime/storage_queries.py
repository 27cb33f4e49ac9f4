"""What a live step of the policy must find out from storage. The answers go on its tape, so a replay asks nothing."""

from typing import Any, Protocol

from fleet.model import layout, references
from fleet.model.events import Lent
from fleet.model.jobs import Job
from fleet.store.checkpoints import manifests
from fleet.store.jobs import inbox
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from fleet.tune.runtime.retries import persistently

_RESERVE_TRIES = 3


class StorageQueries(Protocol):
    def is_taken(self, job_id: str) -> bool:
        """Whether a job of this id has left files, although the journal knows of no such job."""

    def has_checkpoint(self, path: str) -> bool: ...

    def reserve(self, path: str) -> str | None:
        """Keep retention from deleting a checkpoint that is about to be lent.

        Returns that path or, if retention has just replaced the checkpoint, its successor's. None if it is gone.
        """


class LiveStorageQueries:
    def __init__(self, client: Any, sweep: Job) -> None:
        self._redis, self._sweep_id = client, sweep.id
        self._storages = [open_storage(url) for url in dict.fromkeys((sweep.home, sweep.storage))]
        self.may_have_lost_trials = False
        """Redis may have lost the steps that made some trials. Until then, a launch costs no request to storage."""

    def is_taken(self, job_id: str) -> bool:
        return self.may_have_lost_trials and persistently(
            lambda: any(storage.keys_after(layout.job(job_id), "", 1) for storage in self._storages)
        )

    def has_checkpoint(self, path: str) -> bool:
        root, _, checkpoint_id, _ = path.rsplit("/", 3)
        return persistently(lambda: open_storage(root).exists(layout.manifest(checkpoint_id)))

    def reserve(self, path: str) -> str | None:
        return persistently(lambda: self._reserve(path))

    def _reserve(self, path: str) -> str | None:
        for _ in range(_RESERVE_TRIES):
            # Retention marks a checkpoint, and reads its whole inbox before it deletes it. So one that has no mark
            # after the loan has been sent is safe.
            ids = sorted(references.in_texts([path]))
            inbox.send(self._redis, Lent(self._sweep_id, ids, additional=True))
            if not any(self._redis.exists(keys.deletion_mark(each)) for each in ids):
                return path if self.has_checkpoint(path) else None
            if kept := manifests.read_all(open_storage(path.rsplit("/", 3)[0])):
                path = kept[-1]["path"]
        return None
