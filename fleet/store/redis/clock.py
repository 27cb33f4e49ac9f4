"""A clock that reads Redis's time once and then runs locally, so that all leaders and drivers agree on deadlines."""

import time
from collections.abc import Callable
from typing import Any


def shared_clock(redis: Any) -> Callable[[], float]:
    seconds, microseconds = redis.time()
    epoch: float = seconds + microseconds / 1e6 - time.monotonic()
    return lambda: epoch + time.monotonic()
