"""Writing a dataset's rows as files, in a folder or on S3."""

import contextlib
import datetime
import itertools
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy
import pyarrow

from fleet.data import batching, columns
from fleet.data.blocks import Columns
from fleet.model import limits
from fleet.model.errors import DataError
from fleet.store.objects.storage import open_storage
from fleet.system.settings import absolute

Writer = Callable[[Iterator[Columns], Path], Iterator[None]]
"""Writes the pieces to the path, and yields each time that a whole file is there. It may need several."""

_ROW_GROUP_BYTES = 32 * limits.MIB
_MODES = ("append", "overwrite", "error", "ignore")
_OURS = re.compile(r"part-\d{14,}-[0-9a-f]{8}-\d{6,}\.\w+")


def write(
    pieces: Iterable[Columns],
    sizes: Sequence[int],
    path: str | os.PathLike[str],
    ending: str,
    writer: Writer,
    mode: Any,
) -> None:
    """Write files of these numbers of rows. After a failure, the folder is left as it was."""
    if (mode := getattr(mode, "value", mode)) not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}")
    storage = open_storage(absolute(os.fspath(path).removeprefix("local://")))
    before = [] if mode == "append" else storage.keys("")
    if before and mode == "ignore":
        return
    if before and mode == "error":
        raise DataError(f"{storage.url} already holds files, such as {before[0]}; pass mode='append' or 'overwrite'")
    replaced = [key for key in before if key.endswith(f".{ending}")]
    if foreign := [key for key in replaced if not _OURS.fullmatch(key)]:
        raise DataError(
            f"{storage.url} holds {foreign[0]}, which no dataset wrote, so it is not overwritten; remove it"
        )
    prefix, written = f"part-{time.time_ns()}-{os.urandom(4).hex()}", list[str]()
    try:
        with tempfile.TemporaryDirectory(prefix="fleet-data-") as folder:
            file = Path(folder, f"part.{ending}")
            for _, group in itertools.groupby(_numbered(pieces, sizes), key=lambda item: item[0]):
                for _ in writer((piece for _, piece in group), file):
                    written.append(f"{prefix}-{len(written):06d}.{ending}")
                    storage.put_file(written[-1], file)
                    file.unlink(missing_ok=True)
    except BaseException:
        with contextlib.suppress(Exception):
            for key in written:
                storage.delete(key)
        raise
    for key in replaced:  # Only now, since the dataset may have been reading these very files.
        storage.delete(key)


def _numbered(pieces: Iterable[Columns], sizes: Sequence[int]) -> Iterator[tuple[int, Columns]]:
    """The pieces, cut where a file ends, each with its file's number."""
    number, used = 0, 0
    for piece in pieces:
        start, count = 0, columns.length(piece)
        while start < count:
            taken = min(count - start, sizes[number] - used)
            yield number, columns.cut(piece, start, start + taken)
            start, used = start + taken, used + taken
            if used == sizes[number]:
                number, used = number + 1, 0


def _tables(open_writer: Callable[[Path, Any], Any], what: str) -> Writer:
    def write_tables(pieces: Iterator[Columns], file: Path) -> Iterator[None]:
        tables = (columns.to_batch(piece, "pyarrow") for piece in batching.gather(pieces, _ROW_GROUP_BYTES))
        # A file has one schema, and a transform may return other types for some rows.
        for schema, group in itertools.groupby(tables, key=lambda table: table.schema):
            try:
                with open_writer(file, schema) as writer:
                    for table in group:
                        writer.write_table(table)
            except (pyarrow.ArrowInvalid, pyarrow.ArrowNotImplementedError) as error:
                raise DataError(f"{what} cannot hold these rows ({error}); use another format") from None
            yield

    return write_tables


def parquet(options: dict[str, Any]) -> Writer:
    from pyarrow.parquet import ParquetWriter

    return _tables(lambda file, schema: ParquetWriter(file, schema, **options), "Parquet")


def csv() -> Writer:
    from pyarrow.csv import CSVWriter

    return _tables(lambda file, schema: CSVWriter(str(file), schema), "CSV")


def json_lines(pieces: Iterator[Columns], file: Path) -> Iterator[None]:
    with file.open("w") as opened:
        for piece in pieces:
            opened.writelines(map(_json_line, columns.to_rows(piece)))
    yield


def _json_line(row: dict[str, Any]) -> str:
    """NaN is a gap, and is written as null, since JSON has no NaN."""
    text = json.dumps(row, default=_for_json)
    if "NaN" in text:
        text = json.dumps(json.loads(text, parse_constant=lambda word: None if word == "NaN" else float(word)))
    return text + "\n"


def arrays(column: str) -> Writer:
    def write_array(pieces: Iterator[Columns], file: Path) -> Iterator[None]:
        whole = columns.concat([columns.select(piece, [column]) for piece in pieces])
        if (array := columns.to_batch(whole, "numpy")[column]).dtype.hasobject:
            raise DataError(f"column {column!r} does not hold numbers of one shape; use write_parquet")
        numpy.save(file, array)
        yield

    return write_array


def images(column: str) -> Writer:
    from PIL import Image

    def write_images(pieces: Iterator[Columns], file: Path) -> Iterator[None]:
        for piece in pieces:
            for image in columns.to_batch(columns.select(piece, [column]), "numpy")[column]:
                Image.fromarray(image).save(file)
                yield

    return write_images


def _for_json(value: Any) -> Any:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, numpy.datetime64):
        return str(value)
    if isinstance(value, numpy.ndarray | numpy.generic):
        return value.tolist()
    raise DataError(f"JSON cannot hold a {type(value).__name__}; convert that column, or use write_parquet")
