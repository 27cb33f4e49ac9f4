"""Watching a job's checkpoints in storage, by a path that no fault touches."""

import contextlib
import tempfile
from pathlib import Path

from fleet.model.errors import DamagedCheckpointError, MissingObjectError
from fleet.store.checkpoints import manifests, restoring
from fleet.store.objects.storage import open_storage


class Audit:
    """Retention must keep the latest checkpoint, and the `keep` with the lowest `score` or else the newest."""

    def __init__(self, job, keep, score=None):
        self.job, self._keep, self._score = job, keep, score
        self._root = open_storage(job.status()["path"])
        self._seen = {}

    def newest_step(self):
        """Fails if storage now holds less than retention had to keep of all that it was ever seen to hold."""
        kept = self.kept()
        seen = self._seen.values()
        assert _newest(kept) >= _newest(seen), f"{self.job.id} lost step {_newest(seen)}, and has {_newest(kept)}"
        have, had = self._best(kept), self._best(seen)
        assert len(have) == len(had), f"{self.job.id} has only {len(have)} checkpoints"
        assert all(now <= then for now, then in zip(have, had, strict=True)), f"{self.job.id} lost one of {had}: {have}"
        return _newest(kept)

    def verify_files(self):
        """Of the latest and the best."""
        kept = self.kept()
        best = sorted(kept, key=lambda each: each["metrics"][self._score])[:1] if self._score else []
        for manifest in (*kept[-1:], *best):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    restoring.fetch(manifest["path"], Path(folder), committed=True)
                except DamagedCheckpointError:
                    if manifest["id"] in manifests.ids(self._root):  # Retention deletes the manifest first.
                        raise

    def kept(self):
        """Oldest first, as of one moment: a manifest that goes while we read has a successor that we missed."""
        while True:
            ids = manifests.ids(self._root)
            for each in set(ids) - self._seen.keys():
                with contextlib.suppress(MissingObjectError):
                    self._seen[each] = manifests.read(self._root, each)
            if self._seen.keys() >= set(ids):
                return sorted(map(self._seen.get, ids), key=lambda manifest: manifest["number"])

    def _best(self, found):
        steps = {each["metrics"]["step"]: each["metrics"] for each in found}  # A restart may save a step twice.
        return sorted(metrics[self._score] if self._score else -step for step, metrics in steps.items())[: self._keep]


def _newest(found):
    return max((manifest["metrics"]["step"] for manifest in found), default=0)
