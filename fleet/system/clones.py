"""Copying a file with a reflink where the file system has them. It is as cheap as a hard link, and safe to write to."""

import contextlib
import fcntl
import shutil
import sys
from pathlib import Path

_FICLONE = 0x40049409


def copy(source: str | Path, target: str | Path) -> None:
    """On XFS, Btrfs and ZFS the two files share their blocks until either is written."""
    if sys.platform == "linux":
        with open(source, "rb") as original, open(target, "wb") as clone, contextlib.suppress(OSError):
            fcntl.ioctl(clone, _FICLONE, original.fileno())
            return
    shutil.copyfile(source, target)
