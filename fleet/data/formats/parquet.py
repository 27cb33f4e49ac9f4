"""Parquet files: one block for each row group."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from fleet.data.blocks import Block, Columns, Paths
from fleet.data.formats import schemas, slices
from fleet.data.formats.columns import PATH, check_path_is_free, check_unique, partition_values, select
from fleet.data.formats.files import File, is_remote, map_files, refuse_non_data
from fleet.data.formats.listing import Extensions, FileFormat, find
from fleet.data.formats.pandas_metadata import UNNAMED_INDEX, period_columns, period_starts, range_index
from fleet.data.formats.ranges import RangeReader
from fleet.model.errors import DataError
from fleet.model.limits import KIB, MIB

_FORMAT = FileFormat("Parquet", ("parquet", "parq", "pq"))
_PIECE_BYTES = 4 * MIB
_PIECE_ROWS = 65_536


@dataclass(frozen=True)
class RowGroup:
    file: File
    number: int
    rows: int
    size: int
    schema: pa.Schema
    constants: tuple[tuple[str, Any], ...]
    """The columns that come from the file's path."""
    index: tuple[str, range] | None = None
    """The name and values of a pandas index that is stored only as a range."""
    periods: tuple[tuple[str, str], ...] = ()
    """The name and frequency of each column of pandas Periods, which are stored as counts since 1970."""

    @property
    def identity(self) -> str:
        types = [(field.name, str(field.type)) for field in self.schema]
        return slices.fingerprint("parquet", self.file, self.number, types, self.constants)

    def read(self, start: int, stop: int, names: Sequence[str] | None) -> Iterator[Columns]:
        names = select(names, self.schema.names, self.file.url)
        constants = {n: pa.scalar(value, self.schema.field(n).type) for n, value in self.constants if n in names}
        return slices.read(self, self.file, start, stop, names, constants)

    def decode(self, start: int, names: Sequence[str]) -> Iterator[slices.Piece]:
        self.file.check_unchanged()
        types, position = {name: self.schema.field(name).type for name in names}, 0
        with _parquet_errors(self.file), contextlib.ExitStack() as stack:
            footer = _cached_footer(self.file)
            leaves = _leaves(_reader(footer), names)
            spans = map(_span, map(footer.row_group(self.number).column, leaves))
            remote = is_remote(self.file.url)
            source = stack.enter_context(RangeReader(self.file, spans) if remote else pa.OSFile(self.file.url))
            size = slices.piece_bytes(_PIECE_BYTES, len(self.schema))
            rows = max(1, min(size * self.rows // max(self.size, 1), _PIECE_ROWS))
            for batch in _reader(footer, source).iter_batches(rows, [self.number], leaves, use_threads=False):
                first, position = position, position + batch.num_rows
                if position > start:
                    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                    if self.index and self.index[0] in types:
                        columns[self.index[0]] = pa.array(self.index[1][first:position], pa.int64())
                    for name, frequency in self.periods:
                        if name in types:
                            columns[name] = period_starts(self.file, columns[name], frequency)
                    yield slices.Piece(first, position, {n: schemas.conform(columns[n], types[n]) for n in names})
            if position < self.rows:
                raise pa.ArrowInvalid(f"row group {self.number} ends after {position} of its {self.rows} rows")


def scan(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    include_paths: bool = False,
    file_extensions: Extensions = None,
) -> list[Block]:
    found = find(paths, _FORMAT, file_extensions)
    if columns is not None and not (columns := [columns] if isinstance(columns, str) else list(columns)):
        raise DataError("columns is empty; name at least one, or pass None for all")
    scans = map_files(functools.partial(_scan_file, columns=columns), [file for file, _ in found])
    types, first = _unify([each for each in scans if each.groups] or scans[:1], columns), scans[0]
    constants = partition_values(dict(found), types)
    types |= {name: value.type for name, value in constants[first.file].items()}
    if columns:
        wanted = [name for name in columns if name != PATH or not include_paths or PATH in types]
        select(wanted, list(first.types | types), first.file.url)
        types = {name: types[name] for name in wanted if name in types}
    if include_paths:
        check_path_is_free(types, first.file.url)
        types[PATH] = pa.string()
        constants = {file: {**values, PATH: pa.scalar(file.url)} for file, values in constants.items()}
    schema, blocks = pa.schema(types), list[Block]()
    for each in scans:
        values = tuple((name, value.as_py()) for name, value in constants[each.file].items())
        blocks += [replace(group, schema=schema, constants=values) for group in each.groups]
    return blocks


class _FileScan(NamedTuple):
    """All that a scan keeps of a footer, since thousands of footers might not fit in memory."""

    file: File
    types: dict[str, pa.DataType]
    groups: list[RowGroup]
    """The row groups that have rows. Their schema is not known until all files have been scanned."""


def _scan_file(file: File, columns: Sequence[str] | None) -> _FileScan:
    with _parquet_errors(file):
        footer = _footer(file, scanning=True)
        schema = (reader := _reader(footer)).schema_arrow
    check_unique(schema.names, file.url, "write the file again with distinct names")
    kept = [field for field in schema if not UNNAMED_INDEX.fullmatch(field.name) or field.name in (columns or ())]
    types = {field.name: schemas.unencoded(field.type) for field in kept}
    groups, leaves = [], _leaves(reader, columns or list(types))
    index, labels = range_index(schema, footer.num_rows)
    if labels:
        types[index] = pa.int64()
    periods = period_columns(schema, columns or types)
    types |= {name: period_starts(file, pa.nulls(0), frequency).type for name, frequency in periods}
    for number, group in enumerate(map(footer.row_group, range(footer.num_row_groups))):
        if rows := group.num_rows:
            size = sum(map(_decoded_size, map(group.column, leaves)))
            own_index, labels = (index, labels[:rows]) if labels else None, labels[rows:]
            groups.append(RowGroup(file, number, rows, size, None, (), own_index, periods))
    return _FileScan(file, types, groups)


def _unify(scans: list[_FileScan], columns: Sequence[str] | None) -> dict[str, pa.DataType]:
    """The type of each requested column that holds its values in all files."""
    advice = "write them again alike, or leave the column out with columns=[...]"
    wanted, beyond_float64, types = set(columns or ()), functools.cache(_beyond_float64), {}
    for name in dict.fromkeys(name for each in scans for name in each.types if not wanted or name in wanted):
        widest = next(each for each in scans if name in each.types)
        kind = widest.types[name]
        for each in scans:
            if name not in each.types:
                raise DataError(f"{widest.file.url} has a column {name!r} that {each.file.url} lacks; {advice}")
            if (wider := schemas.common_type(kind, each.types[name])) is None:
                raise DataError(
                    f"column {name!r} is {widest.types[name]} in {widest.file.url}, "
                    f"but {each.types[name]} in {each.file.url}; {advice}"
                )
            if wider != kind:
                kind, widest = wider, each
        types[name] = kind
        if not pa.types.is_floating(kind):
            continue
        for each in scans:
            if each.types[name] in (pa.int64(), pa.uint64()) and name in beyond_float64(each.file):
                other = next(other for other in scans if pa.types.is_floating(other.types[name]))
                raise DataError(
                    f"column {name!r} is {other.types[name]} in {other.file.url}, "
                    f"but has integers too large for that in {each.file.url}; {advice}"
                )
    return types


def _beyond_float64(file: File) -> set[str]:
    """The columns with integers that float64 cannot hold. If the file has no statistics, reading fails instead."""
    footer = _footer(file, scanning=True)
    reader, groups = _reader(footer), [footer.row_group(number) for number in range(footer.num_row_groups)]
    names = [field.name for field in reader.schema_arrow if field.type in (pa.int64(), pa.uint64())]
    return {
        name
        for name, leaf in zip(names, _leaves(reader, names), strict=True)
        for each in (group.column(leaf).statistics for group in groups)
        if each is not None and each.has_min_max and max(each.max, -each.min) > 2**53
    }


def _footer(file: File, *, scanning: bool) -> pq.FileMetaData:
    tail = file.read(max(file.size - 16 * KIB, 0), file.size, scanning=scanning)
    if not tail.endswith(b"PAR1"):
        if not (head := file.read(0, KIB, scanning=scanning)).startswith(b"PAR1"):
            refuse_non_data(file.url, head)
        raise pa.ArrowInvalid("it has no footer, so it was cut short, is encrypted or is not Parquet")
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if len(tail) < length <= file.size:
        tail = file.read(file.size - length, file.size, scanning=scanning)
    return pq.read_metadata(pa.BufferReader(tail))


@functools.lru_cache(maxsize=128)
def _cached_footer(file: File) -> pq.FileMetaData:
    return _footer(file, scanning=False)


def _reader(footer: pq.FileMetaData, source: Any = None) -> pq.ParquetReader:
    return pq.ParquetFile(
        pa.BufferReader(b"") if source is None else source,
        metadata=footer,
        # With a buffer and no pre-buffering, Arrow reads page by page, and only from the calling thread.
        buffer_size=64 * KIB,
        pre_buffer=False,
        page_checksum_verification=True,
        # Spark's and Hive's INT96 times would wrap around in nanoseconds, which reach only from 1677 to 2262.
        coerce_int96_timestamp_unit="us",
    ).reader


def _leaves(reader: pq.ParquetReader, names: Sequence[str]) -> list[int]:
    """The numbers of the stored columns that make up `names`. By name, `a.b` would also mean the field `b` of `a`."""
    wanted = set(names)
    return [number for number, path in enumerate(reader.column_paths) if path[0] in wanted]


def _span(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def _decoded_size(chunk: pq.ColumnChunkMetaData) -> int:
    """The footer's sizes are of encoded values, which for repeated ones is next to nothing."""
    width = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8}.get(chunk.physical_type)
    return int(chunk.num_values * width if width else max(chunk.total_uncompressed_size, chunk.num_values * 16))


@contextlib.contextmanager
def _parquet_errors(file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        file.check_unchanged()
        cause = " ".join(str(error).split())
        raise DataError(f"cannot read {file.url} as Parquet: {cause}; write or copy the file again") from None
