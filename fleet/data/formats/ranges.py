"""A file object that downloads chosen byte ranges a little ahead of its reader."""

import bisect
import io
from collections.abc import Iterable
from concurrent.futures import Future, wait

from fleet.data.formats.cache import Data
from fleet.data.formats.files import THREADS, File, thread_pool
from fleet.model.limits import KIB, MIB

REQUEST_BYTES = 4 * MIB
_WINDOW_BYTES = 16 * MIB
_CACHING_WAIT_S = 2.0


class RangeReader(io.RawIOBase):
    """Expects each span to be read from front to back, in any interleaving, as a Parquet file's columns are.

    The requests depend on the spans alone, so that ranks which read the same block share them in the cache.
    """

    def __init__(self, file: File, spans: Iterable[tuple[int, int]], *, scanning: bool = False) -> None:
        self._file, self._scanning, self._position = file, scanning, 0
        self._downloads: dict[int, Future[Data]] = {}
        self._caching: set[Future[None]] = set()
        """For each range that has been downloaded and is still being written to the cache."""
        self._spans: list[range] = []  # Each range holds the offsets at which the span's requests start.
        self._pool = thread_pool(file.url)
        wanted = sorted(spans)
        step = min(REQUEST_BYTES, max(_WINDOW_BYTES // max(len(wanted), 1), 256 * KIB))
        for start, stop in wanted:
            # Small neighbours share a request, even across the few bytes that some writers put between columns.
            if self._spans and start - self._spans[-1].stop <= KIB and stop - self._spans[-1].start <= REQUEST_BYTES:
                start = self._spans.pop().start
            self._spans.append(range(start, stop, step if stop - start > REQUEST_BYTES else REQUEST_BYTES))
        for span in self._spans:
            self._download(span, span.start, 1)

    def read(self, size: int = -1, /) -> bytes:
        stop, parts = self._file.size if size < 0 else min(self._position + size, self._file.size), []
        while self._position < stop:
            parts.append(self._read_part(stop))
            self._position += len(parts[-1])
        return b"".join(parts)

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        if hasattr(self, "_pool"):
            self._pool.shutdown(wait=False, cancel_futures=True)
        self._downloads.clear()
        if self._caching:
            wait(self._caching.copy(), _CACHING_WAIT_S)
        super().close()

    def _read_part(self, stop: int) -> Data:
        number = bisect.bisect_right(self._spans, self._position, key=lambda span: span.start) - 1
        if number < 0 or self._position >= (span := self._spans[number]).stop:
            return self._file.read(self._position, stop, scanning=self._scanning)
        start = self._position - (self._position - span.start) % span.step
        if start > span.start:
            self._downloads.pop(start - span.step, None)
        self._download(span, start, 1 + max(1, THREADS // 2 // len(self._spans)))
        return self._downloads[start].result()[self._position - start : stop - start]

    def _download(self, span: range, first: int, requests: int) -> None:
        for start in range(first, span.stop, span.step)[:requests]:
            if start not in self._downloads:
                stop = min(start + span.step, span.stop)
                self._downloads[start] = Future()
                self._pool.submit(self._fetch, start, stop, self._downloads[start])

    def _fetch(self, start: int, stop: int, download: Future[Data]) -> None:
        """The reader gets the bytes before the cache does, so it decodes them while they are being written."""
        caching = Future[None]()

        def hand_over(data: Data) -> None:
            self._caching.add(caching)
            download.set_result(data)

        try:
            data = self._file.view(start, stop, scanning=self._scanning, on_download=hand_over)
            if not download.done():
                download.set_result(data)
        except BaseException as error:
            if not download.done():
                download.set_exception(error)
        finally:
            caching.set_result(None)
            self._caching.discard(caching)
