"""Code archives: zip files of regular files only, the same bytes for the same contents."""

import io
import os
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from fleet.model import limits
from fleet.system import files

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, NotImplementedError)
"""The last is for a compression method that Python lacks."""

_ENCRYPTED = 0x1
UNPACKED_TIME = 946_684_800
"""Unpacked files are dated 2000-01-01, so that any write by the job changes their time, however soon it comes."""

Member = tuple[str, int, bytes]
"""A file's name, mode and contents."""


def pack(root: Path, names: Iterable[str]) -> bytes:
    """Zip the named files. A name that ends in a slash is a folder, which is created even if it is empty."""
    return zipped(read(root, names))


def read(root: Path, names: Iterable[str]) -> Iterator[Member]:
    folder = str(root)
    for name in sorted(names):
        if name.endswith("/"):
            yield name, 0, b""
            continue
        with io.FileIO(f"{folder}/{name}") as file:
            yield name, _mode(os.fstat(file.fileno()).st_mode), file.readall()


def zipped(members: Iterable[Member]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, mode, data in members:
            entry = zipfile.ZipInfo(name)
            if entry.is_dir():
                archive.writestr(entry, b"")
            else:
                entry.external_attr = (stat.S_IFREG | mode) << 16
                archive.writestr(entry, data, zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()


def check(archive: zipfile.ZipFile) -> None:
    """Raises ValueError for an archive that is too large, names a path outside itself, or is not plain files."""
    entries = archive.infolist()
    if len(entries) > limits.CODE_FILES or sum(entry.file_size for entry in entries) > limits.CODE_BYTES:
        raise ValueError(f"it is over {limits.CODE_FILES} files or {limits.size(limits.CODE_BYTES)}")
    for entry in entries:
        files.check_relative(entry.filename)
        if entry.flag_bits & _ENCRYPTED:
            raise ValueError(f"{entry.filename} is encrypted")
        if stat.S_ISLNK(entry.external_attr >> 16):
            raise ValueError(f"{entry.filename} is a symbolic link; zip the file itself, or use `fleet pack`")


def unpack(source: Path, target: Path) -> None:
    """Raises ValueError for an archive that is damaged, too large, or names a path outside `target`."""
    try:
        with zipfile.ZipFile(source) as archive:
            check(archive)
            entries = archive.infolist()
            for folder in sorted({"", *(entry.filename.rpartition("/")[0] for entry in entries)}):
                os.makedirs(f"{target}/{folder}", exist_ok=True)
            for entry in (entry for entry in entries if not entry.is_dir()):
                with archive.open(entry) as packed, open(f"{target}/{entry.filename}", "wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)
                    unpacked.flush()
                    os.chmod(unpacked.fileno(), _mode(entry.external_attr >> 16))
                    os.utime(unpacked.fileno(), (UNPACKED_TIME, UNPACKED_TIME))
    except (*ZIP_ERRORS, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise ValueError(str(error)) from None


def _mode(original: int) -> int:
    return 0o755 if original & 0o100 else 0o644
