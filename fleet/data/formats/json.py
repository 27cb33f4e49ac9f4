"""JSON files: an object on each line, an array of objects, or objects one after another.

Python's parser reads them, as Arrow's would need a second one beside it. Arrow reads no arrays and no values of mixed
shape, and makes a column of every key, even where the keys are data. Depending on its version, it also refuses `NaN`
and long integers, breaks lists that start with null, or crashes on a line that says `null`.
"""

import contextlib
import functools
import json
import re
import warnings
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from fleet.data.blocks import Block, Columns, Paths
from fleet.data.formats import json_types, text
from fleet.data.formats.columns import partition_values
from fleet.data.formats.files import File, map_files
from fleet.data.formats.json_types import ROWS, Feature, Row
from fleet.data.formats.listing import Extensions, FileFormat, find
from fleet.model import limits
from fleet.model.errors import DataError

_FORMAT = FileFormat("JSON", ("json", "jsonl", "ndjson"))
_BATCH_CHARACTERS = 32 * limits.KIB
_BETWEEN_ROWS = re.compile(r"[\s,\[\]\ufeff]*+")
_WHOLE_CHARACTERS = re.compile(rb"(?si)(?>[^\\]++|\\ud[89ab]..\\ud[c-f]..|\\(?!ud[89a-f]).?)*+")


@dataclass(frozen=True)
class _Parser:
    lines: bool
    """Parsing does not need this, but it is part of the identity of stored blocks."""
    types: tuple[tuple[str, pa.DataType | None], ...]
    """A type of None means a column of Python values, which no Arrow type fits."""
    frame: bool = field(default=False, repr=False)
    """Whether the file is one object that holds a whole DataFrame."""

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.types]

    def parse(self, data: bytes, names: Sequence[str], rows: int) -> Columns:
        batches, types = _batches(data.decode(), json.JSONDecoder()), dict(self.types)
        if self.frame:
            batches = iter([_dataframe_rows(next(batches)[0])])
        return json_types.to_columns(batches, {name: types[name] for name in names})


@dataclass
class _FileScan:
    contents: text.Text
    lines: bool
    frame: bool = False
    cuts: list[text.Cut] = field(default_factory=list)
    counts: Counter[Feature] = field(default_factory=Counter)
    first_seen: dict[Feature, tuple[text.Cut, int]] = field(default_factory=dict)
    """For each feature, the first chunk that has it, and that chunk's first line."""


def scan(
    paths: Paths, *, lines: bool | None = None, include_paths: bool = False, file_extensions: Extensions = None
) -> list[Block]:
    found = find(paths, _FORMAT, file_extensions)
    scans = [each for each in map_files(functools.partial(_scan_file, lines=lines), [f for f, _ in found]) if each.cuts]
    if not scans:
        return []
    counts: Counter[Feature] = Counter()
    for each in scans:
        counts.update(each.counts)
    types, url = json_types.infer(counts, functools.partial(_locate, scans)), scans[0].contents.file.url
    if not types:
        raise DataError(f"{url}: its objects have no keys, so there are no columns; check the file")
    nested = any(kind is None or pa.types.is_nested(kind) for kind in types.values())
    if counts[ROWS] == 1 and lines is None and (nested or all(map(str.isdigit, types))):
        message = f"{url} holds one object, so it is one row; if the rows are inside it, save them as JSON lines"
        warnings.warn(message, stacklevel=2)
    partitions, columns, blocks = partition_values(dict(found), types), tuple(types.items()), []
    for each in scans:
        parser = _Parser(each.lines, columns, each.frame)
        blocks += text.make_blocks(each.contents, each.cuts, parser, include_paths, partitions[each.contents.file])
    return blocks


def _scan_file(file: File, lines: bool | None) -> _FileScan:
    with text.ChunkReader.open(file, None, "save it as UTF-8") as reader:
        first_line = re.split(rb"[\r\n]", reader.peek().lstrip(), maxsplit=1)[0]
        array = unclosed = first_line.startswith(b"[")
        if lines and array:
            raise DataError(f"{file.url} starts with an array, not with an object on a line; leave out lines=True")
        first_row, end = ({}, 0) if array else _last_row(first_line)
        result = _FileScan(reader.text, end > 0 if lines is None else lines)
        may_be_frame = lines is None and not array and not re.search(r"(?i)\.(jsonl|ndjson)(\.\w+)?$", file.url)
        rows_end = text.last_line_end if result.lines else lambda data: _last_row(data)[1]
        # Parsing outweighs each column's fixed cost sooner than in CSV, so chunks need only half the room.
        for chunk in reader.chunks(rows_end, len(first_row) // 2):
            counts = json_types.observe(_checked_batches(file, chunk))
            only_row = counts[ROWS] == 1 and not (result.cuts or reader.peek().strip())
            if may_be_frame and only_row and (rows := _dataframe_rows(_last_row(chunk.data)[0])):
                result.frame, counts = True, json_types.observe([rows])
            if counts[ROWS]:
                result.cuts.append(text.Cut(chunk.offset, reader.offset, counts[ROWS]))
                result.counts.update(counts)
                result.first_seen = dict.fromkeys(counts, (result.cuts[-1], chunk.line)) | result.first_seen
            if array and not chunk.data.isspace():
                unclosed = not chunk.data.rstrip().endswith(b"]")
        if unclosed:
            raise DataError(f"{file.url}, line {reader.line}: the array never ends, so it was cut short; copy it again")
    return result


def _batches(source: str, decoder: json.JSONDecoder) -> Iterator[list[Row]]:
    """Yield the rows, few enough at a time that their values stay in the processor's cache."""
    start = 0
    while start < len(source):
        limit, rows = start + _BATCH_CHARACTERS, []
        stop = source.rfind("\n", start, limit) + 1 or start
        lines = list(filter(str.strip, source[start:stop].split("\n")))
        with contextlib.suppress(ValueError, RecursionError):
            rows = decoder.decode("[" + ",\n".join(lines) + "]")  # A call for each short line costs twice as much.
        if len(rows) != len(lines) or set(map(type, rows)) != {dict}:
            rows, stop = [], len(source)
            for row, end in _rows(source, decoder, start):
                rows.append(row)
                if end >= limit:
                    stop = end
                    break
        yield rows
        start = stop


def _rows(source: str, decoder: json.JSONDecoder, end: int = 0) -> Iterator[tuple[Row, int]]:
    """Yield each row after position `end`, and where it ends. An error's position is that of its cause."""
    while (gap := _BETWEEN_ROWS.match(source, end)) and (start := gap.end()) < len(source):
        if source[start] != "{":
            raise json.JSONDecodeError("each row should be an object in braces", source, start)
        try:
            row, end = decoder.raw_decode(source, start)
        except json.JSONDecodeError as error:
            if source[error.pos - 1 : error.pos + 1].lstrip("\r\n") in ("{", ""):
                error.pos = len(source[: error.pos].rstrip())  # A line that was cut short is noticed on the next one.
            raise
        except (ValueError, RecursionError) as error:
            raise json.JSONDecodeError(str(error), source, start) from None
        yield row, end


def _last_row(data: bytes) -> tuple[Row, int]:
    """The last of the leading rows that are whole, and the byte at which it ends."""
    source, last = data.decode(errors="surrogateescape"), (Row(), 0)
    with contextlib.suppress(json.JSONDecodeError):
        for row in _rows(source, json.JSONDecoder()):
            last = row
    return last[0], len(source[: last[1]].encode(errors="surrogateescape"))


def _checked_batches(file: File, chunk: text.Chunk) -> Iterator[list[Row]]:
    """Also refuse what Python's parser accepts: a repeated key, and an escape that is no character."""
    if (valid := _WHOLE_CHARACTERS.match(chunk.data)) and valid.end() < len(chunk.data):
        raise DataError(f"{file.url}, line {chunk.line_at(valid.end())}: half of a \\u pair is not text; correct it")
    source, strict, keys = chunk.data.decode(), json.JSONDecoder(object_pairs_hook=_distinct_keys), 0
    # Checking each object nearly doubles the cost. Flat rows need no check if they have a key for every colon.
    flat = source.count("{") <= source.count("\n") + 1
    try:
        for batch in _batches(source, json.JSONDecoder() if flat else strict):
            keys += sum(map(len, batch))
            yield batch
        if flat and source.count(":") > keys:
            deque(_batches(source, strict), maxlen=0)
    except json.JSONDecodeError as error:
        limit = f". A row cannot be over {limits.size(text.ROW_BYTES)}" if len(chunk.data) > text.ROW_BYTES // 2 else ""
        raise DataError(
            f"{file.url}, line {chunk.line_at(len(source[: error.pos].encode()))}: not valid as JSON rows "
            f"({error.msg.removesuffix(' at')}, near {source[max(error.pos - 20, 0) : error.pos + 20]!r}); "
            f"correct it, or copy the file again if it was cut short{limit}"
        ) from None


def _distinct_keys(pairs: list[tuple[str, Any]]) -> Row:
    if len(row := dict(pairs)) < len(pairs):
        raise ValueError(f"an object has the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice")
    return row


def _dataframe_rows(whole: Row) -> list[Row]:
    """The rows of a DataFrame that pandas wrote by columns, by index, split or as a table. Other objects have none."""
    index: Any = None
    rows, parts = list[Row](), list(whole.values())
    match whole:
        case {"schema": {"pandas_version": _}, "data": list(records)}:
            return records if all(isinstance(record, dict) for record in records) else []
        case {"columns": list(names), "data": list(lists)} if whole.keys() <= {"columns", "index", "data"}:
            if all(isinstance(row, list) and len(row) == len(names) for row in lists):
                index, rows = whole.get("index"), [dict(zip(map(str, names), row, strict=True)) for row in lists]
        case _ if parts and all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
            if all(map(str.isdigit, parts[0])):
                index, rows = list(parts[0]), [{name: whole[name][key] for name in whole} for key in parts[0]]
            elif all(map(str.isdigit, whole)):
                index, rows = list(whole), parts
    if isinstance(index, list) and len(index) == len(rows) and any(str(key) != str(n) for n, key in enumerate(index)):
        return [{"index": key, **row} for key, row in zip(index, rows, strict=True)]
    return rows


def _locate(scans: list[_FileScan], feature: Feature) -> str:
    """The file and line of the first row with this feature, for a message."""
    first = next(each for each in scans if feature in each.first_seen)
    cut, line = first.first_seen[feature]
    source = next(text.read_cuts(first.contents, [cut]))[1].decode()
    end = next((end for row, end in _rows(source, json.JSONDecoder()) if feature in json_types.observe([[row]])), 0)
    return f"{first.contents.file.url}, line {line + text.count_lines(source[:end].encode())}"
