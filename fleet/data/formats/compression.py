"""Decompressing a file as its extension says."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Generator
from functools import partial
from typing import IO, Any

import pyarrow as pa

from fleet.data.formats.files import File
from fleet.data.formats.ranges import RangeReader
from fleet.model.errors import DataError
from fleet.model.limits import KIB


def _open_zip(source: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(source)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise zipfile.BadZipFile(f"it holds {len(names)} files, and not one")
    return archive.open(names[0])


_OPENERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("gz", "gzip"), gzip.open),
    **dict.fromkeys(("zst", "zstd"), partial(pa.CompressedInputStream, compression="zstd")),
    "bz2": bz2.open,
    "xz": lzma.open,
    "zip": _open_zip,
    "lz4": partial(pa.CompressedInputStream, compression="lz4"),
    "deflate": partial(pa.CompressedInputStream, compression="gzip"),  # This codec reads Hadoop's zlib streams too.
}
EXTENSIONS = (*_OPENERS, "snappy", "lzo", "7z", "rar", "br", "tar", "tgz", "tar.gz")
"""Those with no opener are listed so that such a shard in a folder is refused, and not skipped."""


def is_compressed(url: str) -> bool:
    extension = url.rpartition(".")[2].lower()
    if (extension in EXTENSIONS and extension not in _OPENERS) or url.lower().endswith(f".tar.{extension}"):
        raise DataError(f"{url} is an archive, or is compressed in a way that cannot be read; unpack it, or use gzip")
    return extension in _OPENERS


def stream(file: File, compressed: bool, *, scanning: bool) -> Generator[bytes]:
    with RangeReader(file, [(0, file.size)], scanning=scanning) as raw:
        try:
            # The first release found gzip by its contents, so a plan that it stored may have any extension.
            source = _OPENERS.get(file.url.rpartition(".")[2].lower(), gzip.open)(raw) if compressed else raw
            while data := source.read(256 * KIB):
                yield data
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError) as error:
            raise DataError(
                f"{file.url} is cut short, or is not compressed as its name says ({error}); copy it again, or unpack it"
            ) from None
