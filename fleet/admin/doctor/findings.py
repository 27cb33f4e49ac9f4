"""The result of a check, and running a check with a timeout."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Literal, TypeVar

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


def run_with_timeout(timeout_s: float, action: Callable[[], T], stop: threading.Event | None = None) -> T:
    """On a timeout, raises TimeoutError and leaves the action running: nothing can interrupt a call on a dead mount.

    On Ctrl-C, `stop` is set, and the action is given time to clean up.
    """
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        if wait([outcome], timeout_s).not_done:
            raise TimeoutError(f"no answer in {timeout_s:g} s")
    except KeyboardInterrupt:
        if stop:
            stop.set()
            wait([outcome], timeout_s)
        raise
    return outcome.result()
