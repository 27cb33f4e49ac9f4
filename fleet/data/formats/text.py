"""Text files as UTF-8, cut between rows, and the block that reads those cuts again."""

import codecs
import contextlib
import gzip
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import pyarrow as pa

from fleet.data.blocks import Block, Columns
from fleet.data.formats.columns import PATH, fingerprint, pick
from fleet.data.formats.files import File
from fleet.data.formats.ranges import Ranges
from fleet.model import limits
from fleet.model.errors import DataError

BLOCK_BYTES = 4 * limits.MIB
ROW_BYTES = 64 * limits.MIB
_HEAD_BYTES = 256 * limits.KIB

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"PAR1\x15": "a Parquet file; use read_parquet",
    b"BZh91AY": "compressed with bzip2; unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz; unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
}


@dataclass(frozen=True)
class Text:
    """A file's contents, unpacked and as UTF-8. Offsets count those bytes."""

    file: File
    packed: bool
    encoding: str
    fix: str
    """What to do about bytes that are not in the encoding."""

    @classmethod
    def open(cls, file: File, encoding: str | None, fix: str) -> "Text":
        first = file.read(0, 4 * limits.KIB, scanning=True)
        packed = first.startswith(b"\x1f\x8b")
        if packed:
            with contextlib.suppress(zlib.error):  # Reading the rest reports the damage.
                first = zlib.decompressobj(wbits=31).decompress(first, 8)
        for magic, what in _NOT_TEXT.items():
            if first.startswith(magic):
                raise DataError(f"{file.url} is {what}")
        marked = next((name for mark, name in _MARKS.items() if first.startswith(mark)), None)
        if not marked and not encoding and len(first) >= 4:
            marked = "utf-16-le" if first[1:4:2] == b"\0\0" else "utf-16-be" if first[0:4:2] == b"\0\0" else None
        return cls(file, packed, marked or encoding or "utf-8", fix)

    @property
    def seekable(self) -> bool:
        return not self.packed and self.encoding == "utf-8"

    def stream(self, *, scanning: bool) -> Generator[bytes]:
        if self.encoding == "utf-8":
            yield from self._unpacked(scanning)
            return
        decoder, line = codecs.getincrementaldecoder(self.encoding)(), 1
        try:
            for data in self._unpacked(scanning):
                yield (decoded := decoder.decode(data).encode())
                line += count_lines(decoded)
            yield decoder.decode(b"", True).encode()
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += count_lines(error.object[: error.start].decode(self.encoding, "ignore").encode())
            raise self._misencoded(line) from None

    def _unpacked(self, scanning: bool) -> Iterator[bytes]:
        with Ranges(self.file, [(0, self.file.size)], scanning=scanning) as raw:
            source = gzip.GzipFile(fileobj=raw, mode="rb") if self.packed else raw
            try:
                while data := source.read(_HEAD_BYTES):
                    yield data
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise DataError(f"{self.file.url}: the gzip is cut short or damaged ({error}); copy it again") from None

    def check(self, data: bytes, line: int) -> None:
        try:
            data.isascii() or data.decode()
        except UnicodeDecodeError as error:
            raise self._misencoded(line + count_lines(data[: error.start])) from None

    def _misencoded(self, line: int) -> DataError:
        return DataError(f"{self.file.url}, line {line}: this is not {self.encoding.upper()} text; {self.fix}")


class Chunk(NamedTuple):
    """Whole rows."""

    data: bytes
    offset: int
    line: int


class Cutter:
    """A scan's one pass over a file."""

    def __init__(self, text: Text) -> None:
        self._text, self._stream = text, text.stream(scanning=True)
        self._buffer, self._offset, self.line, self._ended = b"", 0, 1, False
        while self.head().startswith(codecs.BOM_UTF8):
            self.skip(len(codecs.BOM_UTF8))

    def head(self) -> bytes:
        """What comes next: the rest of the file, or at least a few hundred KiB that may end anywhere."""
        self._fill(_HEAD_BYTES)
        return self._buffer

    def lines(self) -> bytes:
        """The head, in whole lines."""
        self.head()
        while not self._ended and not last_line_end(self._buffer) and len(self._buffer) < ROW_BYTES:
            self._fill(2 * len(self._buffer))
        return self._buffer if self._ended else self._buffer[: last_line_end(self._buffer)]

    def skip(self, size: int) -> Chunk:
        chunk = Chunk(self._buffer[:size], self._offset, self.line)
        self._buffer = self._buffer[size:]
        self._offset += len(chunk.data)
        self.line += count_lines(chunk.data)
        return chunk

    def chunks(self, boundary: Callable[[bytes], int], stuck: Callable[[Chunk], DataError]) -> Iterator[Chunk]:
        """`boundary` finds the end of the last whole row, or 0. `stuck` explains a row that never ends."""
        size = BLOCK_BYTES
        while self._fill(size + 1):
            end = len(self._buffer) if len(self._buffer) <= size else boundary(self._buffer[:size])
            if end:
                chunk, size = self.skip(end), BLOCK_BYTES
                self._text.check(chunk.data, chunk.line)
                yield chunk
            elif size >= ROW_BYTES:
                raise stuck(Chunk(self._buffer, self._offset, self.line))
            else:
                size *= 2

    def close(self) -> None:
        self._stream.close()

    def _fill(self, size: int) -> bool:
        parts, held = [self._buffer], len(self._buffer)
        while held < size and not self._ended:
            data = next(self._stream, None)
            self._ended = data is None
            parts.append(data or b"")
            held += len(parts[-1])
        self._buffer = b"".join(parts)
        return held > 0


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
        url, extra = self.text.file.url, [PATH] if self.include_paths else []
        names = pick(names, [*self.parser.names, *extra], url)
        wanted, position = {}, 0
        for cut in self.cuts:
            first, last = max(start - position, 0), min(stop - position, cut.rows)
            if first < last:
                wanted[cut] = (first, last - first)
            position += cut.rows
        for cut, data in contents(self.text, wanted, scanning=False):
            columns = self.parser.parse(data, [name for name in names if name not in extra])
            if any(len(values) != cut.rows for values in columns.values()):
                raise DataError(f"{url} has changed since the dataset was created; create the dataset again")
            columns.update({name: pa.repeat(url, cut.rows) for name in extra if name in names})
            yield {name: columns[name].slice(*wanted[cut]) for name in names}


def blocks(text: Text, cuts: Sequence[Cut], parser: Parser, include_paths: bool) -> list[Block]:
    """A file that can only be read from its start is one block, or each would unpack all that is before it."""
    filled = tuple(cut for cut in cuts if cut.rows)
    groups = [(cut,) for cut in filled] if text.seekable else [filled]
    return [TextBlock(text, group, parser, include_paths) for group in groups if group]


def contents(text: Text, cuts: Iterable[Cut], *, scanning: bool) -> Iterator[tuple[Cut, bytes]]:
    if text.seekable:
        for cut in cuts:
            yield cut, text.file.read(cut.start, cut.stop, scanning=scanning)
        return
    with contextlib.closing(text.stream(scanning=scanning)) as stream:
        data, end = b"", 0
        for cut in cuts:
            parts = [data[max(cut.start - (end - len(data)), 0) : cut.stop - (end - len(data))]]
            while end < cut.stop and (more := next(stream, None)) is not None:
                parts.append(more[max(cut.start - end, 0) : cut.stop - end])
                data, end = more, end + len(more)
            yield cut, b"".join(parts)


def arrow_input(data: bytes) -> pa.BufferReader:
    """A copy that Arrow owns. Its threads would need the interpreter to release Python's, which crashes at exit."""
    buffer = pa.allocate_buffer(len(data))
    memoryview(buffer).cast("B")[:] = data
    return pa.BufferReader(buffer)


def count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def last_line_end(data: bytes, stop: int | None = None) -> int:
    """A carriage return at the very end does not count, since its line feed may follow."""
    stop = len(data) if stop is None else stop
    return max(data.rfind(b"\n", 0, stop), data.rfind(b"\r", 0, max(min(stop, len(data) - 1), 0))) + 1
