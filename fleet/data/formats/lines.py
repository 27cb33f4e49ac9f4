"""Plain text, in which each line is a row."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from fleet.data.blocks import Block, Columns, Paths
from fleet.data.formats import text
from fleet.data.formats.columns import partition_values
from fleet.data.formats.files import File, map_files
from fleet.data.formats.listing import Extensions, FileFormat, find

_FORMAT = FileFormat("text", ("txt",), bare_names=".*")
_COLUMN = "text"


@dataclass(frozen=True)
class _Parser:
    drop_empty_lines: bool

    @property
    def names(self) -> list[str]:
        return [_COLUMN]

    def lines(self, data: bytes) -> list[bytes]:
        return [line for line in data.splitlines() if not self.drop_empty_lines or line.strip()]

    def parse(self, data: bytes, names: Sequence[str], rows: int) -> Columns:
        return dict.fromkeys(names, pa.array(self.lines(data), pa.string()))


def scan(
    paths: Paths, *, encoding: str | None, drop_empty_lines: bool, include_paths: bool, file_extensions: Extensions
) -> list[Block]:
    found, parser = find(paths, _FORMAT, file_extensions), _Parser(drop_empty_lines)
    scans = map_files(functools.partial(_scan_file, encoding=encoding, parser=parser), [file for file, _ in found])
    partitions = partition_values(dict(found), parser.names)
    return [
        block
        for contents, cuts in scans
        for block in text.make_blocks(contents, cuts, parser, include_paths, partitions[contents.file])
    ]


def _scan_file(file: File, encoding: str | None, parser: _Parser) -> tuple[text.Text, list[text.Cut]]:
    with text.ChunkReader.open(file, encoding, "pass its encoding") as reader:
        chunks = reader.chunks(text.last_line_end, 1)
        cuts = [text.Cut(chunk.offset, reader.offset, len(parser.lines(chunk.data))) for chunk in chunks]
        return reader.text, [cut for cut in cuts if cut.rows]
