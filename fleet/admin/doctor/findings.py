"""The result of a check, and running a check with a timeout."""

import threading
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Literal, TypeVar

from fleet.model.errors import SpecError
from fleet.store.objects.transfers import in_background

T = TypeVar("T")


@dataclass(frozen=True)
class Finding:
    check: str
    state: Literal["ok", "warning", "failed", "not checked"]
    detail: str
    fix: str | None = None
    runbook: str | None = None


def ok(check: str, detail: str) -> Finding:
    return Finding(check, "ok", detail)


def unchecked(check: str, why: str) -> Finding:
    return Finding(check, "not checked", why)


def warning(check: str, detail: str, fix: str, runbook: str | None = None) -> Finding:
    return Finding(check, "warning", detail, fix, runbook and f"docs/runbooks/{runbook}.md")


def failed(check: str, detail: str, fix: str, runbook: str | None = None) -> Finding:
    return Finding(check, "failed", detail, fix, runbook and f"docs/runbooks/{runbook}.md")


def check_timeout(timeout_s: float) -> None:
    if not 1 <= timeout_s <= 3600:
        raise SpecError(f"--timeout takes 1 to 3600 seconds (got {timeout_s:g})")


def run_with_timeout(timeout_s: float, action: Callable[[], T], stop: threading.Event | None = None) -> T:
    """On a timeout, raises TimeoutError and leaves the action running.

    On Ctrl-C, `stop` is set, and the action is given time to clean up.
    """
    outcome = in_background(action)
    try:
        if wait([outcome], timeout_s).not_done:
            raise TimeoutError(f"no answer in {timeout_s:g} s")
    except KeyboardInterrupt:
        if stop:
            stop.set()
            wait([outcome], timeout_s)
        raise
    return outcome.result()
