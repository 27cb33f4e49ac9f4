"""Redis's clock, carried forward by ours, so that deadlines and budgets mean the same to every leader and driver."""

import time
from collections.abc import Callable
from typing import Any


def shared_clock(redis: Any) -> Callable[[], float]:
    seconds, microseconds = redis.time()
    epoch: float = seconds + microseconds / 1e6 - time.monotonic()
    return lambda: epoch + time.monotonic()
