"""Limits how fast a rank's output enters its log. Excess lines are dropped, since training matters more."""

import re
import time

from fleet.model import limits

_BURST_S = 48.0
_FULL_RATE_RANKS = 8
"""The ranks of a larger job share the rate that this many ranks would get."""
_LINE_BYTES = 64
"""The cost of a line beyond its text, so that empty lines count too."""
_KEPT_BYTES = 16 * limits.KIB
_LINE_END = re.compile(rb"\r?\n|\r")


class RateLimit:
    def __init__(self, bytes_per_s: float, ranks: int) -> None:
        self.rate = bytes_per_s * min(1.0, _FULL_RATE_RANKS / ranks)
        self._tokens = self._capacity = _BURST_S * max(self.rate, bytes_per_s / 64)
        self._at = time.monotonic()
        self._open = True

    @property
    def is_depleted(self) -> bool:
        return self._tokens < self._capacity - self.rate

    def admits(self, data: bytes) -> bool:
        """A token bucket. Once empty, it refills for a second, so that the log has unbroken stretches of output."""
        now = time.monotonic()
        self._tokens, self._at = min(self._capacity, self._tokens + (now - self._at) * self.rate), now
        self._open = self._tokens > (0 if self._open else self.rate)
        if self._open:
            self.spend(data)
        return self._open

    def spend(self, data: bytes) -> None:
        self._tokens -= len(data) + _LINE_BYTES * data.count(b"\n")


class DroppedOutput:
    """Output that is being dropped. Its end is kept, since a rank's last lines say why it died."""

    def __init__(self) -> None:
        self._end = b""
        self._lines = 0

    def add(self, data: bytes) -> None:
        self._lines += data.count(b"\n")
        self._end = (self._end + data)[-_KEPT_BYTES:]

    @property
    def can_close(self) -> bool:
        """Dropping may stop only at the end of a line, since part of a line may be part of a secret."""
        return _LINE_END.search(self._end) is not None

    def close(self) -> tuple[int, bytes]:
        """Return the number of lost lines, and the output that follows them."""
        kept = _LINE_END.split(self._end, 1)[1] if self.can_close else b""
        return max(1, self._lines - kept.count(b"\n")), kept
