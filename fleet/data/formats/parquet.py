"""Parquet files: one block for each row group."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fleet.data.blocks import Block, Columns, Paths
from fleet.data.formats import slices
from fleet.data.formats.columns import PATH, check_path_is_free, check_unique, fingerprint, partitions, pick
from fleet.data.formats.files import File, for_each, impostor
from fleet.data.formats.listing import Extensions, Kind, find
from fleet.data.formats.ranges import Ranges, Span
from fleet.data.formats.schemas import conform, plain, widest
from fleet.model.errors import DataError
from fleet.model.limits import KIB, MIB

_KIND = Kind("Parquet", ("parquet", "parq", "pq"))
_PIECE_BYTES = 4 * MIB
_PIECE_ROWS = 65_536
_PANDAS_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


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

    @property
    def identity(self) -> str:
        types = [(field.name, str(field.type)) for field in self.schema]
        return fingerprint("parquet", self.file, self.number, types, self.constants)

    def read(self, start: int, stop: int, names: Sequence[str] | None) -> Iterator[Columns]:
        names = pick(names, self.schema.names, self.file.url)
        constants = {
            name: pa.scalar(one, self.schema.field(name).type) for name, one in self.constants if name in names
        }
        return slices.read(self, self.file, start, stop, names, constants)

    def decode(self, start: int, names: Sequence[str]) -> Iterator[slices.Piece]:
        self.file.check()
        types, position = {name: self.schema.field(name).type for name in names}, 0
        with _explained(self.file), contextlib.ExitStack() as stack:
            footer = _remembered_footer(self.file)
            leaves = _leaves(_reader(footer), names)
            if self.file.remote:
                spans = map(_span, map(footer.row_group(self.number).column, leaves))
                source = stack.enter_context(Ranges(self.file, spans))
            else:
                source = stack.enter_context(pa.OSFile(self.file.url))
            size = slices.piece_bytes(_PIECE_BYTES, len(self.schema))
            rows = max(1, min(size * self.rows // max(self.size, 1), _PIECE_ROWS))
            for batch in _reader(footer, source).iter_batches(rows, [self.number], leaves, use_threads=False):
                first, position = position, position + batch.num_rows
                if position > start:
                    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                    if self.index and self.index[0] in types:
                        columns[self.index[0]] = pa.array(self.index[1][first:position], pa.int64())
                    yield slices.Piece(first, position, {name: conform(columns[name], types[name]) for name in names})
            if position < self.rows:
                raise pa.ArrowInvalid(f"row group {self.number} ends after {position} of its {self.rows} rows")


def scan(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    include_paths: bool = False,
    file_extensions: Extensions = None,
) -> list[Block]:
    found = find(paths, _KIND, file_extensions)
    files = [file for file, _ in found]
    if columns is not None:
        columns = [columns] if isinstance(columns, str) else list(columns)
        if not columns:
            raise DataError("columns is empty; name at least one, or pass None for all")
    summaries = for_each(functools.partial(_summarize, columns=columns), files)
    types = _agree([summary for summary in summaries if summary.groups] or summaries[:1], columns)
    folders = partitions(found, types)
    types.update({name: value.type for name, value in folders[files[0].url]})
    constants = [{name: value.as_py() for name, value in folders[file.url]} for file in files]
    everything = list(dict.fromkeys([*summaries[0].types, *types]))
    wanted = [name for name in columns if name != PATH or not include_paths or PATH in types] if columns else None
    pick(wanted, everything, files[0].url)
    types = types if wanted is None else {name: types[name] for name in wanted if name in types}
    if include_paths:
        check_path_is_free(types, files[0].url)
        types[PATH] = pa.string()
        for own, file in zip(constants, files, strict=True):
            own[PATH] = file.url
    schema = pa.schema(types)
    return [
        RowGroup(summary.file, number, rows, size, schema, tuple(own.items()), index)
        for summary, own in zip(summaries, constants, strict=True)
        for number, rows, size, index in summary.groups
    ]


@dataclass(frozen=True)
class _Summary:
    """All that a scan keeps of a footer, as thousands of them might not fit in memory."""

    file: File
    types: dict[str, pa.DataType]
    groups: list[tuple[int, int, int, tuple[str, range] | None]]
    """The number, rows, size and pandas index of each row group that has rows."""


def _summarize(file: File, columns: Sequence[str] | None) -> _Summary:
    with _explained(file):
        footer = _footer(file, scanning=True)
        reader = _reader(footer)
        schema = reader.schema_arrow
    check_unique(schema.names, file.url, "write the file again with distinct names")
    types = {
        field.name: plain(field.type)
        for field in schema
        if not _PANDAS_INDEX.fullmatch(field.name) or field.name in (columns or ())
    }
    groups, leaves = [], _leaves(reader, columns or list(types))
    name, labels = _range_index(schema, footer.num_rows)
    if labels:
        types[name] = pa.int64()
    for number in range(footer.num_row_groups):
        group = footer.row_group(number)
        if rows := group.num_rows:
            size = sum(map(_decoded_size, map(group.column, leaves)))
            groups.append((number, rows, size, (name, labels[:rows]) if labels else None))
            labels = labels[rows:]
    return _Summary(file, types, groups)


def _range_index(schema: pa.Schema, rows: int) -> tuple[str, range]:
    """pandas stores no column for an index of evenly spaced integers. A range of another length is out of date."""
    match schema.pandas_metadata:
        case {"index_columns": [{"name": str(name), "start": start, "stop": stop, "step": step}]}:
            labels = range(start, stop, step)
            if len(labels) == rows and name not in schema.names and not _PANDAS_INDEX.fullmatch(name):
                return name, labels
    return "", range(0)


def _agree(summaries: list[_Summary], columns: Sequence[str] | None) -> dict[str, pa.DataType]:
    owners: dict[str, _Summary] = {}
    wanted, beyond_float64 = set(columns or ()), functools.cache(_beyond_float64)
    for summary in summaries:
        for name in summary.types:
            if columns is None or name in wanted:
                owners.setdefault(name, summary)
    fix = "write them again alike, or leave the column out with columns=[...]"
    types = {}
    for name, owner in owners.items():
        kind = owner.types[name]
        for summary in summaries:
            if name not in summary.types:
                raise DataError(f"{owner.file.url} has a column {name!r} that {summary.file.url} lacks; {fix}")
            wider = widest(kind, summary.types[name])
            if wider is None:
                raise DataError(
                    f"column {name!r} is {owner.types[name]} in {owner.file.url}, "
                    f"but {summary.types[name]} in {summary.file.url}; {fix}"
                )
            if wider != kind:
                kind, owner = wider, summary
        for summary in summaries if pa.types.is_floating(kind) else ():
            if summary.types[name] in (pa.int64(), pa.uint64()) and name in beyond_float64(summary.file):
                other = next(other for other in summaries if pa.types.is_floating(other.types[name]))
                raise DataError(
                    f"column {name!r} is {other.types[name]} in {other.file.url}, "
                    f"but has integers too large for that in {summary.file.url}; {fix}"
                )
        types[name] = kind
    return types


def _beyond_float64(file: File) -> set[str]:
    """Its columns with such integers. Without statistics this cannot tell, and the cast fails at reading instead."""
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
        if not (start := file.read(0, KIB, scanning=scanning)).startswith(b"PAR1") and (what := impostor(start)):
            raise DataError(f"{file.url} is {what}")
        raise pa.ArrowInvalid("it has no footer, so it was cut short, is encrypted or is not Parquet")
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if len(tail) < length <= file.size:
        tail = file.read(file.size - length, file.size, scanning=scanning)
    return pq.read_metadata(pa.BufferReader(tail))


@functools.lru_cache(maxsize=128)
def _remembered_footer(file: File) -> pq.FileMetaData:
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
    """The numbers of the stored columns that make up these. By name, `a.b` would also mean the field `b` of `a`."""
    wanted = set(names)
    return [number for number, path in enumerate(reader.column_paths) if path[0] in wanted]


def _span(chunk: pq.ColumnChunkMetaData) -> Span:
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def _decoded_size(chunk: pq.ColumnChunkMetaData) -> int:
    """The footer's sizes are of encoded values, which for repeated ones is next to nothing."""
    width = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8}.get(chunk.physical_type)
    return int(chunk.num_values * width if width else max(chunk.total_uncompressed_size, chunk.num_values * 16))


@contextlib.contextmanager
def _explained(file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        file.check()
        cause = " ".join(str(error).split())
        raise DataError(f"cannot read {file.url} as Parquet: {cause}; write or copy the file again") from None
