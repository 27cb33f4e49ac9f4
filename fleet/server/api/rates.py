"""Limits how often each user, or each address, may ask."""

import time

_MOST_REMEMBERED = 10_000


class RateLimit:
    """A token bucket for each key. It is used from the event loop alone."""

    def __init__(self, per_s: int, burst: int, what: str) -> None:
        self._per_s, self._burst = per_s, burst
        self._full_at: dict[str, float] = {}
        self.refusal = f"the limit is {per_s} {what} a second, after the first {burst:,}; try again shortly"

    def allows(self, key: str) -> bool:
        now = time.monotonic()
        full_at = max(self._full_at.get(key, now), now) + 1 / self._per_s
        if full_at - now > self._burst / self._per_s:
            return False
        self._full_at.pop(key, None)
        self._full_at[key] = full_at
        if len(self._full_at) > _MOST_REMEMBERED:
            del self._full_at[next(iter(self._full_at))]
        return True
