"""The source of finished jobs that ran in their submitter's folder, which is kept so that they can be run again."""

import contextlib
import marshal
from pathlib import Path

from fleet.model import layout, limits
from fleet.system import files


class KeptSources:
    """The files that `source_snapshot` writes. They stay private, since no ignore rule has been applied to them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def keep(self, job_id: str, snapshot: Path) -> None:
        """Take over a job's snapshot, and delete the oldest ones that are then beyond the limits."""
        files.make_private_folder(self._folder)
        with contextlib.suppress(FileNotFoundError):
            snapshot.rename(self._path(job_id))
        kept = sorted(((path.stat(), path) for path in self._folder.iterdir()), key=lambda each: -each[0].st_mtime)
        size = 0
        for count, (status, path) in enumerate(kept, 1):
            size += status.st_size
            if count > limits.KEPT_SOURCES or size > limits.KEPT_SOURCES_BYTES:
                path.unlink(missing_ok=True)

    def read(self, job_id: str, snapshot: Path) -> dict[str, bytes] | None:
        """Each file's contents by its real path, or None if they are gone. Until `keep`, they are in `snapshot`."""
        for path in (snapshot, self._path(job_id)):
            with contextlib.suppress(OSError, EOFError, ValueError), path.open("rb") as stored:
                index = marshal.loads(stored.read(int.from_bytes(stored.read(8))))
                contents = stored.read()
                return {name: contents[offset : offset + size] for name, (_, offset, size, _) in index.items()}
        return None

    def forget(self, job_id: str) -> None:
        self._path(job_id).unlink(missing_ok=True)

    def _path(self, job_id: str) -> Path:
        return self._folder / layout.segment(job_id)
