"""JSON files: an object on each line, an array of objects, or objects one after another.

Python's parser reads them. Arrow's reads no arrays and no values of mixed shape, rounds long integers, and makes a
column of every key that it meets, even where the keys are data.
"""

import contextlib
import functools
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from fleet.data.blocks import Block, Columns, Paths
from fleet.data.formats import json_types
from fleet.data.formats.columns import check_path_is_free, partitions
from fleet.data.formats.files import File, for_each
from fleet.data.formats.json_types import Finding
from fleet.data.formats.listing import Extensions, Kind, find
from fleet.data.formats.text import ROW_BYTES, Chunk, Cut, Cutter, Text, blocks, contents, count_lines, last_line_end
from fleet.model import limits
from fleet.model.errors import DataError

_KIND = Kind("JSON", ("json", "jsonl", "ndjson"))
_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*+")


@dataclass(frozen=True)
class _Parser:
    lines: bool
    """Whether each object is on a line of its own."""
    types: tuple[tuple[str, pa.DataType | None], ...]
    """None for a column of Python values, which no Arrow type fits."""
    frame: bool = field(default=False, repr=False)
    """Whether the file is one object that holds a whole DataFrame."""

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.types]

    def parse(self, data: bytes, names: Sequence[str]) -> Columns:
        objects, types = (row for row, _ in _objects(data.decode())), dict(self.types)
        rows = _frame_rows(next(objects)) if self.frame else objects
        return json_types.columns(rows, {name: types[name] for name in names})


@dataclass
class _Survey:
    """What the scan found in one file."""

    text: Text
    lines: bool
    frame: bool = False
    cuts: list[Cut] = field(default_factory=list)
    counts: Counter[Finding] = field(default_factory=Counter)
    first: dict[Finding, tuple[Cut, int]] = field(default_factory=dict)
    """The cut that first showed each finding, and that cut's first line."""


def scan(
    paths: Paths, *, lines: bool | None = None, include_paths: bool = False, file_extensions: Extensions = None
) -> list[Block]:
    roots = find(paths, _KIND, file_extensions)
    surveys = for_each(functools.partial(_survey, lines=lines), [file for file, _ in roots])
    surveys = [survey for survey in surveys if survey.cuts]
    if not surveys:
        return []
    counts: Counter[Finding] = Counter()
    for survey in surveys:
        counts.update(survey.counts)
    types, url = json_types.agree(counts, functools.partial(_locate, surveys)), surveys[0].text.file.url
    if not types:
        raise DataError(f"{url}: its objects have no keys, so there are no columns; check the file")
    constants = partitions(roots, types)
    if include_paths:
        check_path_is_free([*types, *dict(constants[url])], url)
    alone = len(surveys) == 1 and sum(cut.rows for cut in surveys[0].cuts) == 1
    nested = any(kind is None or pa.types.is_nested(kind) for kind in types.values())
    if alone and lines is None and (nested or all(map(str.isdigit, types))):
        message = f"{url} holds one object, so it is one row; if the rows are inside it, save them as JSON lines"
        warnings.warn(message, stacklevel=2)
    columns, found = tuple(types.items()), []
    for each in surveys:
        parser = _Parser(each.lines, columns, each.frame)
        found += blocks(each.text, each.cuts, parser, include_paths, constants[each.text.file.url])
    return found


def _survey(file: File, lines: bool | None) -> _Survey:
    with Cutter.scan(file, None, "save it as UTF-8") as cutter:
        head, last = cutter.head().lstrip(), b""
        array = head.startswith(b"[")
        if lines and array:
            raise DataError(f"{file.url} starts with an array, not with an object on a line; leave out lines=True")
        first_line = re.split(rb"[\r\n]", head, maxsplit=1)[0]
        survey = _Survey(cutter.text, not array and _last_object_end(first_line) > 0 if lines is None else lines)
        columns = len(next(_objects(first_line.decode(errors="replace")))[0]) if lines is None and survey.lines else 1
        may_be_frame = lines is None and not re.search(r"(?i)\.(jsonl|ndjson)(\.\w+)?$", file.url)
        # Parsing outweighs each column's fixed cost sooner than in CSV, so chunks need only half the room.
        for chunk in cutter.chunks(last_line_end if survey.lines else _last_object_end, columns // 2):
            found = json_types.findings(_rows(file, chunk))
            alone = found[json_types.ROWS] == 1 and not (array or survey.cuts or cutter.head().strip())
            if alone and may_be_frame and (inside := _frame_rows(next(_rows(file, chunk)))):
                survey.frame, found = True, json_types.findings(inside)
            if rows := found[json_types.ROWS]:
                survey.cuts.append(Cut(chunk.offset, chunk.offset + len(chunk.data), rows))
                survey.counts.update(found)
                survey.first = dict.fromkeys(found, (survey.cuts[-1], chunk.line)) | survey.first
            last = chunk.data.rstrip()[-1:] or last
        if array and last != b"]":
            raise DataError(f"{file.url}, line {cutter.line}: the array never ends, so it was cut short; copy it again")
    return survey


def _objects(text: str, *, strict: bool = False) -> Iterator[tuple[dict[str, Any], int]]:
    """Each row, and where it ends. An error's position is that of the cause. `strict` refuses a repeated key."""
    end = keys = 0

    def counted(each: dict[str, Any]) -> dict[str, Any]:
        nonlocal keys
        keys += len(each)
        return each

    decode = json.JSONDecoder(object_hook=counted if strict else None).raw_decode
    while (gap := _BETWEEN.match(text, end)) and (start := gap.end()) < len(text):
        if text[start] != "{":
            raise json.JSONDecodeError("each row should be an object in braces", text, start)
        try:
            keys = 0
            row, end = decode(text, start)
            # Looking at every pair is slow, and is needed only if the text may have more keys than the row.
            if strict and text.count('":', start, end) + text.count(" :", start, end) > keys:
                json.JSONDecoder(object_pairs_hook=_check_distinct).raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A line that was cut short is only noticed on the next one.
            position = start + len(text[start : error.pos].rstrip())
            noticed_late = text[error.pos - 1 : error.pos + 1].lstrip("\r\n") in ("{", "")
            raise json.JSONDecodeError(error.msg, text, position if noticed_late else error.pos) from None
        except (ValueError, RecursionError) as error:
            raise json.JSONDecodeError(str(error), text, start) from None
        yield row, end


def _check_distinct(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"an object has the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice")


def _last_object_end(data: bytes) -> int:
    text, last = data.decode(errors="surrogateescape"), 0
    with contextlib.suppress(json.JSONDecodeError):
        for _, end in _objects(text):
            last = end
    return len(text[:last].encode(errors="surrogateescape"))


def _rows(file: File, chunk: Chunk) -> Iterator[dict[str, Any]]:
    text = chunk.data.decode()
    try:
        yield from (row for row, _ in _objects(text, strict=True))
    except json.JSONDecodeError as error:
        too_long = f". A row cannot be over {limits.size(ROW_BYTES)}" if len(chunk.data) > ROW_BYTES // 2 else ""
        raise DataError(
            f"{file.url}, line {chunk.line + count_lines(text[: error.pos].encode())}: not valid as JSON rows "
            f"({error.msg.removesuffix(' at')}, near {text[max(error.pos - 20, 0) : error.pos + 20]!r}); correct it, "
            f"or copy the file again if it was cut short{too_long}"
        ) from None


def _frame_rows(whole: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of a DataFrame as pandas writes it by columns, by index, split or as a table. Otherwise none."""
    index: Any = None
    rows, parts = list[dict[str, Any]](), list(whole.values())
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


def _locate(surveys: list[_Survey], finding: Finding) -> str:
    """The file and line of the first row with this finding. It is only worked out for a message."""
    survey = next(survey for survey in surveys if finding in survey.first)
    cut, line = survey.first[finding]
    [(_, data)] = contents(survey.text, [cut], scanning=True)
    text = data.decode()
    end = next((end for row, end in _objects(text) if finding in json_types.findings([row])), 0)
    return f"{survey.text.file.url}, line {line + count_lines(text[:end].encode())}"
