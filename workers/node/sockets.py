"""Keeps the private temporary folder that holds the ranks' sockets, which a cleaner may remove at any time."""

import contextlib
import os
import shutil
import stat
from pathlib import Path

from fleet.system import files


class SocketFolder:
    def __init__(self) -> None:
        self._path = files.socket_folder()

    def ensure(self) -> Path:
        """Make the folder again if it has gone, under a new name if another user has taken the old one."""
        with contextlib.suppress(FileExistsError):
            self._path.mkdir(mode=0o700, parents=True)
        status = self._path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            self._path = files.socket_folder()
        return self._path

    def remove(self) -> None:
        shutil.rmtree(self._path, ignore_errors=True)
