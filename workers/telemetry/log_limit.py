"""The limit on how fast a rank's output enters its log. Beyond it lines are dropped, since training matters more."""

import re
import time

from fleet.model import limits

_BURST_S = 48.0
_FULL_RATE_RANKS = 8
"""A larger job's ranks share what this many may write."""
_LINE_BYTES = 64
"""What a line costs beyond its text, so that a flood of empty ones is a flood too."""
_KEPT_BYTES = 16 * limits.KIB
_LINE_END = re.compile(rb"\r?\n|\r")


class Allowance:
    def __init__(self, bytes_per_s: float, ranks: int) -> None:
        self.rate = bytes_per_s * min(1.0, _FULL_RATE_RANKS / ranks)
        self._left = self._most = _BURST_S * max(self.rate, bytes_per_s / 64)
        self._at = time.monotonic()
        self._open = True

    @property
    def strained(self) -> bool:
        return self._left < self._most - self.rate

    def admits(self, data: bytes) -> bool:
        """Once spent it stays shut for a second's worth, so that the log has stretches of whole output."""
        now = time.monotonic()
        self._left, self._at = min(self._most, self._left + (now - self._at) * self.rate), now
        self._open = self._left > (0 if self._open else self.rate)
        if self._open:
            self.spend(data)
        return self._open

    def spend(self, data: bytes) -> None:
        self._left -= len(data) + _LINE_BYTES * data.count(b"\n")


class Gap:
    """Output that is being dropped. Its end is kept, since a rank's last words say why it died."""

    def __init__(self) -> None:
        self._end = b""
        self._lines = 0

    def add(self, data: bytes) -> None:
        self._lines += data.count(b"\n")
        self._end = (self._end + data)[-_KEPT_BYTES:]

    @property
    def can_close(self) -> bool:
        """Only where a line ends, since part of a line may be part of a secret."""
        return _LINE_END.search(self._end) is not None

    def close(self) -> tuple[int, bytes]:
        """How many lines are lost, and what follows them."""
        kept = _LINE_END.split(self._end, 1)[1] if self.can_close else b""
        return max(1, self._lines - kept.count(b"\n")), kept
