"""Records which jobs have recently saved in which of the user's own folders, as small files in Fleet's home."""

import contextlib
import json
import os
import time
from pathlib import Path

from fleet.model import layout
from fleet.system import files

_FORGOTTEN_AFTER_S = 30 * 86_400


class FolderClaim:
    """One job's record, whose modification time is when the job last saw its folder change. The methods block."""

    def __init__(self, home: Path, job_id: str, folder: Path) -> None:
        self._file = home / "checkpoint-folders" / f"{layout.segment(job_id)}.json"
        self._job_id, self._folder = job_id, folder

    def make(self) -> None:
        if not self._file.exists():
            self._file.parent.mkdir(parents=True, exist_ok=True)
            claim = {"job": self._job_id, "folder": os.path.realpath(self._folder), "since": time.time()}
            with files.replacing(self._file) as temporary:
                temporary.write_text(json.dumps(claim))
        self.renew()

    def renew(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._file)

    def other_jobs(self) -> list[str]:
        """Return the other jobs that have used this folder, a parent or a subfolder since this job first did."""
        own, found = json.loads(self._file.read_text()), []
        for file in sorted(self._file.parent.glob("*.json")):
            with contextlib.suppress(OSError, ValueError):
                other, renewed_at = json.loads(file.read_text()), file.stat().st_mtime
                overlaps = os.path.commonpath([own["folder"], other["folder"]]) in (own["folder"], other["folder"])
                if file != self._file and overlaps and renewed_at >= own["since"]:
                    found.append(other["job"])
                elif time.time() - renewed_at > _FORGOTTEN_AFTER_S:
                    file.unlink()
        return found
