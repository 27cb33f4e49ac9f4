"""JSON files: an object on each line, an array of objects, or objects one after another."""

import contextlib
import functools
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.json as arrow_json

from fleet.data.blocks import Block, Columns, Paths
from fleet.data.formats import json_types
from fleet.data.formats.columns import check_path_is_free
from fleet.data.formats.files import File, for_each
from fleet.data.formats.json_types import Finding
from fleet.data.formats.listing import Extensions, Kind, find
from fleet.data.formats.text import (
    ROW_BYTES,
    Chunk,
    Cut,
    Cutter,
    Text,
    arrow_input,
    blocks,
    contents,
    count_lines,
    last_line_end,
)
from fleet.model import limits
from fleet.model.errors import DataError

_KIND = Kind("JSON", ("json", "jsonl", "ndjson"))
_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*")
_OTHER_VALUE = re.compile(rb"[\r\n]\s*+[^{]")


@dataclass(frozen=True)
class _Parser:
    lines: bool
    types: tuple[tuple[str, pa.DataType], ...]

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.types]

    def parse(self, data: bytes, names: Sequence[str]) -> Columns:
        types = {name: kind for name, kind in self.types if name in names}
        if self.lines and (table := _by_arrow(data, pa.schema(types))) is not None:
            return {name: table[name].combine_chunks() for name in types}
        rows = [row for row, _, _ in _objects(data.decode())]
        return {name: json_types.array([row.get(name) for row in rows], kind) for name, kind in types.items()}


@dataclass
class _Survey:
    text: Text
    lines: bool = False
    cuts: list[Cut] = field(default_factory=list)
    findings: dict[Finding, tuple[Cut, int]] = field(default_factory=dict)
    """With the cut that first showed each, and that cut's first line."""


def scan(
    paths: Paths, *, lines: bool | None = None, include_paths: bool = False, file_extensions: Extensions = None
) -> list[Block]:
    surveys = for_each(functools.partial(_survey, lines=lines), [f for f, _ in find(paths, _KIND, file_extensions)])
    surveys = [survey for survey in surveys if any(cut.rows for cut in survey.cuts)]
    if not surveys:
        return []
    first: dict[Finding, _Survey] = {}
    for survey in surveys:
        for finding in survey.findings:
            first.setdefault(finding, survey)
    types = json_types.agree(first, lambda finding: _locate(first[finding], finding))
    url = surveys[0].text.file.url
    if not types:
        raise DataError(f"{url}: its objects have no keys, so there are no columns; check the file")
    if include_paths:
        check_path_is_free(types, url)
    alone = len(surveys) == 1 and sum(cut.rows for cut in surveys[0].cuts) == 1
    if alone and lines is None and any(map(pa.types.is_nested, types.values())):
        message = f"{url} holds one object, so it is one row; if the rows are inside it, save them as JSON lines"
        warnings.warn(message, stacklevel=2)
    parsers = {form: _Parser(form, tuple(types.items())) for form in (False, True)}
    return [block for each in surveys for block in blocks(each.text, each.cuts, parsers[each.lines], include_paths)]


def _survey(file: File, lines: bool | None) -> _Survey:
    survey = _Survey(Text.open(file, None, "save it as UTF-8"))
    with contextlib.closing(Cutter(survey.text)) as cutter:
        head = cutter.head().lstrip()
        array, last = head.startswith(b"["), b""
        if lines and array:
            raise DataError(f"{file.url} starts with an array, not with an object on a line; leave out lines=True")
        survey.lines = _starts_with_a_line(head) if lines is None else lines
        for chunk in cutter.chunks(last_line_end if survey.lines else _last_object_end, lambda c: _stuck(file, c)):
            table = _by_arrow(chunk.data, None) if survey.lines else None
            findings = None if table is None else json_types.in_table(table)
            if table is None or findings is None:
                rows, findings = _by_python(file, chunk)
            else:
                rows = table.num_rows
            survey.cuts.append(Cut(chunk.offset, chunk.offset + len(chunk.data), rows))
            for finding in findings:
                survey.findings.setdefault(finding, (survey.cuts[-1], chunk.line))
            last = chunk.data.rstrip()[-1:] or last
        if array and last != b"]":
            raise DataError(f"{file.url}, line {cutter.line}: the array never ends, so it was cut short; copy it again")
    return survey


def _starts_with_a_line(head: bytes) -> bool:
    try:
        return head.startswith(b"{") and isinstance(json.loads(re.split(rb"[\r\n]", head, maxsplit=1)[0]), dict)
    except (ValueError, RecursionError):
        return False


def _by_arrow(data: bytes, schema: pa.Schema | None) -> pa.Table | None:
    """The fast way. What it refuses is left to Python's parser, which either reads it or says where it is wrong."""
    if not data.lstrip().startswith(b"{") or _OTHER_VALUE.search(data.rstrip()):
        return None
    reading = arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    others = "infer" if schema is None else "ignore"
    parsing = arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others)
    try:
        table = arrow_json.read_json(arrow_input(data), reading, parsing)
        table.validate(full=True)  # It can build broken arrays from lists that begin with null.
    except pa.ArrowException:
        return None
    return table


def _by_python(file: File, chunk: Chunk) -> tuple[int, dict[Finding, None]]:
    rows = 0
    findings: dict[Finding, None] = {}
    for _, own in _examine(file, chunk):
        findings.update(own)
        rows += 1
    return rows, findings


def _objects(text: str) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Each row, with its start and end. An error's position is that of the cause."""
    decoder, end = json.JSONDecoder(object_pairs_hook=_distinct), 0
    while (gap := _BETWEEN.match(text, end)) and (start := gap.end()) < len(text):
        if text[start] != "{":
            raise json.JSONDecodeError("each row should be an object in braces", text, start)
        try:
            row, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A line that was cut short is only noticed on the next one.
            position = start + len(text[start : error.pos].rstrip())
            noticed_late = text[error.pos - 1 : error.pos + 1].lstrip("\r\n") in ("{", "")
            raise json.JSONDecodeError(error.msg, text, position if noticed_late else error.pos) from None
        except (ValueError, RecursionError) as error:
            raise json.JSONDecodeError(str(error), text, start) from None
        yield row, start, end


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"an object has the key {max(row, key=keys.count)!r} twice")
    return row


def _last_object_end(data: bytes) -> int:
    text, last = data.decode(errors="surrogateescape"), 0
    with contextlib.suppress(json.JSONDecodeError):
        for _, _, end in _objects(text):
            last = end
    return len(text[:last].encode(errors="surrogateescape"))


def _examine(file: File, chunk: Chunk) -> Iterator[tuple[int, dict[Finding, None]]]:
    """Each row's line and findings."""
    text, line, position = chunk.data.decode(errors="replace"), chunk.line, 0
    try:
        for row, start, _ in _objects(text):
            line, position = line + count_lines(text[position:start].encode()), start
            yield line, json_types.in_row(row)
    except json.JSONDecodeError as error:
        line += count_lines(text[position : error.pos].encode())
        raise DataError(
            f"{file.url}, line {line}: not valid as JSON rows ({error.msg.removesuffix(' at')}, near "
            f"{text[max(error.pos - 20, 0) : error.pos + 20]!r}); correct it, or copy the file again if it was cut"
        ) from None
    except (UnicodeEncodeError, RecursionError):
        raise DataError(f"{file.url}, line {line}: half of a \\u pair, or nesting too deep; correct it") from None


def _stuck(file: File, chunk: Chunk) -> DataError:
    try:
        next(_objects(chunk.data.decode(errors="replace")), None)
    except json.JSONDecodeError as error:
        if error.pos < len(error.doc) // 2 and not error.msg.startswith("Unterminated"):
            _by_python(file, chunk)  # It is damaged, not large, and this says where.
    limit = limits.size(ROW_BYTES)
    return DataError(f"{file.url}, line {chunk.line}: one row is over {limit}; save the rows as JSON lines")


def _locate(survey: _Survey, finding: Finding) -> str:
    """Lines are only worked out for a message, since Arrow does not tell them."""
    (cut, first), file = survey.findings[finding], survey.text.file
    [(_, data)] = contents(survey.text, [cut], scanning=True)
    line = next((line for line, own in _examine(file, Chunk(data, cut.start, first)) if finding in own), first)
    return f"{file.url}, line {line}"
