"""Parquet files: one block for each row group."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from fleet.data.blocks import Block, Columns, Paths
from fleet.data.formats.columns import PATH, check_path_is_free, check_unique, fingerprint, pick
from fleet.data.formats.files import File, for_each
from fleet.data.formats.listing import Extensions, Kind, find
from fleet.data.formats.ranges import Ranges, Span
from fleet.data.formats.schemas import conform, plain, widest
from fleet.model.errors import DataError
from fleet.model.limits import KIB, MIB

_KIND = Kind("Parquet", ("parquet", "parq", "pq"))
_PIECE_BYTES = 4 * MIB
_PIECE_ROWS = 65_536
_PANDAS_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_PARTITION = re.compile(r"([^=]+)=(.*)")


@dataclass(frozen=True)
class RowGroup:
    file: File
    number: int
    rows: int
    size: int
    schema: pa.Schema
    constants: tuple[tuple[str, Any], ...]
    """The columns that come from the file's path."""

    @property
    def identity(self) -> str:
        types = [(field.name, str(field.type)) for field in self.schema]
        return fingerprint("parquet", self.file, self.number, types, self.constants)

    def read(self, start: int, stop: int, names: Sequence[str] | None) -> Iterator[Columns]:
        types = {name: self.schema.field(name).type for name in pick(names, self.schema.names, self.file.url)}
        constants, stop, position = dict(self.constants), min(stop, self.rows), 0
        if start >= stop:
            return
        with _explained(self.file), self._batches([name for name in types if name not in constants]) as batches:
            for batch in batches:
                first, position = position, position + batch.num_rows
                if position > start:
                    self.file.check()
                    piece = batch.slice(max(start - first, 0), min(stop, position) - max(start, first))
                    yield {
                        name: pa.repeat(pa.scalar(constants[name], kind), piece.num_rows)
                        if name in constants
                        else conform(piece.column(name), kind)
                        for name, kind in types.items()
                    }
                if position >= stop:
                    return
            raise pa.ArrowInvalid(f"row group {self.number} ends after {position} of its {self.rows} rows")

    @contextlib.contextmanager
    def _batches(self, names: list[str]) -> Iterator[Iterator[pa.RecordBatch]]:
        self.file.check()
        footer = _remembered_footer(self.file)
        group = footer.row_group(self.number)
        with contextlib.ExitStack() as stack:
            if self.file.remote:
                source = stack.enter_context(Ranges(self.file, map(_span, _chunks(group, names))))
            else:
                source = stack.enter_context(pa.OSFile(self.file.url))
            # With a buffer and no pre-buffering, Arrow reads page by page, and only from the calling thread.
            reader = pq.ParquetFile(
                source, metadata=footer, buffer_size=64 * KIB, pre_buffer=False, page_checksum_verification=True
            )
            rows = max(1, min(_PIECE_BYTES * self.rows // max(self.size, 1), _PIECE_ROWS))
            yield reader.iter_batches(rows, [self.number], names, use_threads=False)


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
    folders = [_partitions(file, root) for file, root in found]
    constants: list[dict[str, Any]] = [{} for _ in files]
    for name in dict.fromkeys(name for folder in folders for name in folder if name not in types):
        values = _partition_values([folder.get(name) for folder in folders])
        types[name] = values.type
        for own, value in zip(constants, values.to_pylist(), strict=True):
            own[name] = value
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
        RowGroup(summary.file, number, rows, size, schema, tuple(own.items()))
        for summary, own in zip(summaries, constants, strict=True)
        for number, rows, size in summary.groups
    ]


@dataclass(frozen=True)
class _Summary:
    """All that a scan keeps of a footer, as thousands of them might not fit in memory."""

    file: File
    types: dict[str, pa.DataType]
    groups: list[tuple[int, int, int]]
    """The number, rows and size of each row group that has rows."""


def _summarize(file: File, columns: Sequence[str] | None) -> _Summary:
    with _explained(file):
        footer = _footer(file, scanning=True)
        schema = pq.ParquetFile(pa.BufferReader(b""), metadata=footer).schema_arrow
    check_unique(schema.names, file.url, "write the file again with distinct names")
    types = {
        field.name: plain(field.type)
        for field in schema
        if not _PANDAS_INDEX.fullmatch(field.name) or field.name in (columns or ())
    }
    groups = []
    for number in range(footer.num_row_groups):
        group = footer.row_group(number)
        if group.num_rows:
            groups.append((number, group.num_rows, sum(map(_decoded_size, _chunks(group, columns or list(types))))))
    return _Summary(file, types, groups)


def _agree(summaries: list[_Summary], columns: Sequence[str] | None) -> dict[str, pa.DataType]:
    owners: dict[str, _Summary] = {}
    for summary in summaries:
        for name in summary.types:
            if columns is None or name in columns:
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
            if summary.types[name] in (pa.int64(), pa.uint64()) and _exceeds_float(summary.file, name):
                other = next(other for other in summaries if pa.types.is_floating(other.types[name]))
                raise DataError(
                    f"column {name!r} is {other.types[name]} in {other.file.url}, "
                    f"but has integers too large for that in {summary.file.url}; {fix}"
                )
        types[name] = kind
    return types


def _exceeds_float(file: File, name: str) -> bool:
    """Without statistics this cannot tell, and the cast fails at reading instead."""
    footer = _footer(file, scanning=True)
    groups = map(footer.row_group, range(footer.num_row_groups))
    statistics = [chunk.statistics for group in groups for chunk in _chunks(group, [name])]
    return any(each is not None and each.has_min_max and max(each.max, -each.min) > 2**53 for each in statistics)


def _partitions(file: File, root: str) -> dict[str, str]:
    """The `key=value` folders under `root`, and those that end it. One further up says nothing about the data."""
    folders, first = file.url.split("/")[:-1], len(root.split("/"))
    while first and _PARTITION.fullmatch(folders[first - 1]):
        first -= 1
    return {unquote(match[1]): unquote(match[2]) for match in map(_PARTITION.fullmatch, folders[first:]) if match}


def _partition_values(texts: list[str | None]) -> pa.Array:
    texts = [None if text == "__HIVE_DEFAULT_PARTITION__" else text for text in texts]
    whole = all(text is None or re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) for text in texts)
    return pa.array(texts, pa.string()).cast(pa.int64() if whole else pa.string())


def _footer(file: File, *, scanning: bool) -> pq.FileMetaData:
    tail = file.read(max(file.size - 16 * KIB, 0), file.size, scanning=scanning)
    if not tail.endswith(b"PAR1"):
        raise pa.ArrowInvalid("it has no footer, so it was cut short, is encrypted or is not Parquet")
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if len(tail) < length <= file.size:
        tail = file.read(file.size - length, file.size, scanning=scanning)
    return pq.read_metadata(pa.BufferReader(tail))


@functools.lru_cache(maxsize=128)
def _remembered_footer(file: File) -> pq.FileMetaData:
    return _footer(file, scanning=False)


def _chunks(group: pq.RowGroupMetaData, names: Sequence[str]) -> Iterator[pq.ColumnChunkMetaData]:
    exact, nested = set(names), tuple(f"{name}." for name in names)
    for chunk in map(group.column, range(group.num_columns)):
        if chunk.path_in_schema in exact or chunk.path_in_schema.startswith(nested):
            yield chunk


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
