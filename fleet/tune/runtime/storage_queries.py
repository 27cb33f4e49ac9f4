"""The questions that a live step of the policy asks of storage. Its commands record the answers, for replays."""

from fleet.client.driver_backend import DriverBackend, persistently
from fleet.model import layout, references
from fleet.model.jobs import Job
from fleet.store.checkpoints import manifests
from fleet.store.objects.storage import open_storage

_RESERVE_TRIES = 3


class StorageQueries:
    def __init__(self, backend: DriverBackend, sweep: Job) -> None:
        self._backend = backend
        self._storages = [open_storage(url) for url in dict.fromkeys((sweep.home, sweep.storage))]
        self.may_have_lost_trials = False
        """Whether Redis may have lost steps that launched trials. If not, a launch costs no request to storage."""

    def is_taken(self, job_id: str) -> bool:
        """Whether a job of this id has left files, although the journal knows of no such job."""
        return self.may_have_lost_trials and persistently(
            lambda: any(storage.keys_after(layout.job(job_id), "", 1) for storage in self._storages)
        )

    def has_checkpoint(self, path: str) -> bool:
        root, _, checkpoint_id, _ = path.rsplit("/", 3)
        return persistently(lambda: open_storage(root).exists(layout.manifest(checkpoint_id)))

    def reserve(self, path: str) -> str | None:
        """Keep retention from deleting a checkpoint that is about to be lent.

        Returns that path or, if retention has just replaced the checkpoint, its successor's. None if it is gone.
        """
        return persistently(lambda: self._reserve(path))

    def _reserve(self, path: str) -> str | None:
        for _ in range(_RESERVE_TRIES):
            if self._backend.lend(sorted(references.in_texts([path]))):
                return path if self.has_checkpoint(path) else None
            if kept := manifests.read_all(open_storage(path.rsplit("/", 3)[0])):
                path = kept[-1]["path"]
        return None
