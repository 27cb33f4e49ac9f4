"""Code archives: zip files of regular files only, the same bytes for the same contents."""

import io
import os
import shutil
import stat
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from fleet.model import limits
from fleet.system import files

_UNPACKED_TIME = 946_684_800
"""2000-01-01. Any write by the job then shows as a change, however soon it comes."""


def pack(entries: Mapping[str, Path]) -> bytes:
    """`entries` maps names in the archive to files, or to folders that are to exist even if empty."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, path in sorted(entries.items()):
            if path.is_dir():
                archive.writestr(zipfile.ZipInfo(f"{name}/"), b"")
            else:
                entry = zipfile.ZipInfo(name)
                entry.external_attr = (stat.S_IFREG | (0o755 if path.stat().st_mode & 0o100 else 0o644)) << 16
                archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()


def unpack(source: Path, target: Path) -> None:
    """Raises ValueError for an archive that is damaged, too large, or names a path outside `target`."""
    try:
        with zipfile.ZipFile(source) as archive:
            entries = archive.infolist()
            if len(entries) > limits.CODE_FILES or sum(entry.file_size for entry in entries) > limits.CODE_BYTES:
                raise ValueError(f"it is over {limits.CODE_FILES} files or {limits.size(limits.CODE_BYTES)}")
            paths = [files.inside(target, entry.filename) for entry in entries]
            target.mkdir(parents=True, exist_ok=True)
            for entry, path in zip(entries, paths, strict=True):
                (path if entry.is_dir() else path.parent).mkdir(parents=True, exist_ok=True)
                if not entry.is_dir():
                    # Written as a regular file whatever the entry claims to be, so no link can lead outside.
                    with archive.open(entry) as packed, path.open("wb") as unpacked:
                        shutil.copyfileobj(packed, unpacked)
                    path.chmod(0o755 if entry.external_attr >> 16 & 0o100 else 0o644)
                    os.utime(path, (_UNPACKED_TIME, _UNPACKED_TIME))
    except (zipfile.BadZipFile, zlib.error, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise ValueError(str(error)) from None
