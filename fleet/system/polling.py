"""Polling for a condition, where there is no event to wait on."""

import time
from collections.abc import Callable


def wait_until(condition: Callable[[], object], timeout_s: float | None) -> bool:
    """Returns whether the condition came true in time. The checks get rarer as the wait gets longer."""
    began = time.monotonic()
    while not condition():
        if timeout_s is not None and time.monotonic() - began >= timeout_s:
            return False
        time.sleep(min(0.25, 0.005 + (time.monotonic() - began) / 10))
    return True
