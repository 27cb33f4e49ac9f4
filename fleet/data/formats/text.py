"""Text files as UTF-8, cut between rows, and the block that reads those cuts again."""

import codecs
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import pyarrow as pa

from fleet.data.blocks import Block, Columns
from fleet.data.formats import compression, slices
from fleet.data.formats.columns import PATH, Constants, fingerprint, pick
from fleet.data.formats.files import File, impostor
from fleet.model import limits
from fleet.model.errors import DataError
from fleet.system.files import text_encoding

BLOCK_BYTES = 4 * limits.MIB
ROW_BYTES = 64 * limits.MIB
_HEAD_BYTES = 256 * limits.KIB


@dataclass(frozen=True)
class Text:
    """A file's contents, decompressed and as UTF-8. Offsets count those bytes."""

    file: File
    packed: bool
    encoding: str
    fix: str
    """What to do about bytes that are not in the encoding."""

    @property
    def seekable(self) -> bool:
        return not self.packed and self.encoding == "utf-8"


class Chunk(NamedTuple):
    """Whole rows."""

    data: bytes
    offset: int
    line: int


class Cutter:
    """One pass over a file, from its start. If `text` has no encoding, `self.text` has the one that was found."""

    def __init__(self, text: Text, *, scanning: bool = True) -> None:
        self._source = compression.stream(text.file, text.packed, scanning=scanning)
        first = next(self._source, b"")
        if what := impostor(first):
            raise DataError(f"{text.file.url} is {what}")
        encoding = text_encoding(first, text.encoding or None).removesuffix("-sig")
        self.text = replace(text, encoding=encoding)
        self._pieces: Iterator[bytes] = itertools.chain([first], self._source)
        if encoding != "utf-8":
            self._pieces = map(str.encode, codecs.iterdecode(self._pieces, encoding))
        self._buffer, self.offset, self.line, self.ended = b"", 0, 1, False
        while self.head().startswith(codecs.BOM_UTF8):
            self.take(len(codecs.BOM_UTF8))

    @classmethod
    def scan(cls, file: File, encoding: str | None, fix: str) -> "contextlib.closing[Cutter]":
        return contextlib.closing(cls(Text(file, compression.is_compressed(file.url), encoding or "", fix)))

    def head(self) -> bytes:
        """What comes next, in whole lines: the rest of the file, or a few hundred KiB of it."""
        self._fill(_HEAD_BYTES)
        while not self.ended and not last_line_end(self._buffer) and len(self._buffer) < ROW_BYTES:
            self._fill(2 * len(self._buffer))
        return self._buffer if self.ended else self._buffer[: last_line_end(self._buffer) or None]

    def take(self, size: int) -> Chunk:
        self._fill(size)
        chunk = Chunk(self._buffer[:size], self.offset, self.line)
        self._buffer = self._buffer[size:]
        self.offset += len(chunk.data)
        self.line += count_lines(chunk.data)
        return chunk

    def skip_to(self, line: int) -> None:
        while self.line < line and (head := self.head()):
            self.take(len(first_lines(head, line - self.line)))

    def chunks(self, boundary: Callable[[bytes], int], columns: int = 1) -> Iterator[Chunk]:
        """`boundary` finds the end of the last whole row, or 0.

        A row that never ends is given to the caller too, whose parser may find a better cause than its size.
        """
        size = usual = slices.piece_bytes(BLOCK_BYTES, columns)
        while self._fill(size + 1):
            end = len(self._buffer) if len(self._buffer) <= size else boundary(self._buffer[:size])
            if not end and size < ROW_BYTES:
                size *= 2
                continue
            chunk, size = self.take(end or last_line_end(self._buffer[:size])), usual
            self.check_encoding(chunk.data, chunk.line)
            yield chunk
            if not end:
                limit = limits.size(ROW_BYTES)
                raise DataError(f"{self.text.file.url}, line {chunk.line}: a row is over {limit}; check the file")

    def check_encoding(self, data: bytes, line: int) -> None:
        try:
            data.isascii() or data.decode()
        except UnicodeDecodeError as error:
            raise self._misencoded(f", line {line + count_lines(data[: error.start])}") from None

    def close(self) -> None:
        self._source.close()

    def _fill(self, size: int) -> bool:
        parts, held = [self._buffer], len(self._buffer)
        while held < size and not self.ended:
            try:
                parts.append(next(self._pieces, b""))
            except UnicodeError:
                raise self._misencoded("") from None
            self.ended, held = not parts[-1], held + len(parts[-1])
        self._buffer = b"".join(parts)
        return held > 0

    def _misencoded(self, place: str) -> DataError:
        return DataError(f"{self.text.file.url}{place}: this is not {self.text.encoding.upper()} text; {self.text.fix}")


class Cut(NamedTuple):
    start: int
    stop: int
    rows: int


class Parser(Protocol):
    """Its repr is part of a block's identity."""

    @property
    def names(self) -> Sequence[str]: ...

    def parse(self, data: bytes, names: Sequence[str]) -> Columns: ...


@dataclass(frozen=True)
class TextBlock:
    text: Text
    cuts: tuple[Cut, ...]
    parser: Parser
    include_paths: bool
    partitions: Constants = ()

    @property
    def rows(self) -> int:
        return sum(cut.rows for cut in self.cuts)

    @property
    def size(self) -> int:
        return sum(cut.stop - cut.start for cut in self.cuts)

    @property
    def identity(self) -> str:
        return fingerprint(self.text.file, self.text.encoding, self.cuts, self.parser, self.include_paths)

    def read(self, start: int, stop: int, names: Sequence[str] | None) -> Iterator[Columns]:
        url, constants = self.text.file.url, dict(self.partitions)
        if self.include_paths:
            constants[PATH] = pa.scalar(url)
        return slices.read(
            self, self.text.file, start, stop, pick(names, [*self.parser.names, *constants], url), constants
        )

    def decode(self, start: int, names: Sequence[str]) -> Iterator[slices.Piece]:
        ends = itertools.accumulate(cut.rows for cut in self.cuts)
        wanted = {cut: end for cut, end in zip(self.cuts, ends, strict=True) if end > start}
        for cut, data in contents(self.text, wanted, scanning=False):
            columns = self.parser.parse(data, names)
            if any(len(values) != cut.rows for values in columns.values()):
                raise DataError(f"{self.text.file.url} has changed since the dataset was created; create it again")
            yield slices.Piece(wanted[cut] - cut.rows, wanted[cut], columns)


def blocks(text: Text, cuts: Sequence[Cut], parser: Parser, include_paths: bool, partitions: Constants) -> list[Block]:
    """A file that can only be read from its start is one block, or each would decompress all that is before it."""
    filled = tuple(cut for cut in cuts if cut.rows)
    groups = [(cut,) for cut in filled] if text.seekable else [filled]
    return [TextBlock(text, group, parser, include_paths, partitions) for group in groups if group]


def contents(text: Text, cuts: Iterable[Cut], *, scanning: bool) -> Iterator[tuple[Cut, bytes]]:
    if text.seekable:
        yield from ((cut, text.file.read(cut.start, cut.stop, scanning=scanning)) for cut in cuts)
        return
    with contextlib.closing(Cutter(text, scanning=scanning)) as cutter:
        for cut in cuts:
            while cutter.offset < cut.start and cutter.take(min(cut.start - cutter.offset, _HEAD_BYTES)).data:
                pass
            yield cut, cutter.take(cut.stop - cut.start).data


def count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def first_lines(data: bytes, count: int) -> bytes:
    return b"".join(data.splitlines(keepends=True)[:count])


def last_line_end(data: bytes) -> int:
    """A carriage return at the very end does not count, since its line feed may follow."""
    return max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
