"""Restarts the coordinator's threads when they fail, and reports those that keep failing."""

import contextlib
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

import structlog

log = structlog.get_logger()

_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.1, 5.0
_DEATHS, _WINDOW_S = 3, 60.0
"""A thread that dies this many times within this long is reported as one that keeps dying."""


@contextlib.contextmanager
def suppress_and_log(what: str) -> Iterator[None]:
    """For work that must never stop its caller, such as counting metrics."""
    try:
        yield
    except Exception:
        log.exception(f"{what} failed")


class Supervisor:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._deaths: dict[str, deque[tuple[float, str]]] = defaultdict(lambda: deque(maxlen=_DEATHS))
        self._gone: dict[str, str] = {}
        self.notice = ""
        """A problem that an operator should know of, and that a restart would not fix."""

    def start(
        self, name: str, target: Callable[[], None], term_ended: threading.Event | None = None
    ) -> threading.Thread:
        """Run `target` on a thread, and again whenever it raises, until it returns or `term_ended` is set."""
        thread = threading.Thread(target=self._run, args=[name, target, term_ended or threading.Event()], name=name)
        thread.daemon = True
        thread.start()
        return thread

    def record_death(self, what: str, error: BaseException) -> None:
        with self._lock:
            self._deaths[what].append((time.monotonic(), _describe(error)))
        log.error(f"{what} has died, and will be restarted", exc_info=error)

    def health_problem(self) -> str:
        """Describes the threads that are gone or keep dying. Empty if there are none."""
        with self._lock:
            found = {what: f"{what} is gone ({cause})" for what, cause in self._gone.items()}
            for what, deaths in self._deaths.items():
                if len(deaths) == _DEATHS and time.monotonic() - deaths[0][0] < _WINDOW_S:
                    found[what] = f"{what} keeps dying ({deaths[-1][1]})"
        return "; ".join(found.values())

    def problem(self) -> str:
        return "; ".join(filter(None, (self.health_problem(), self.notice)))

    def _run(self, name: str, target: Callable[[], None], term_ended: threading.Event) -> None:
        what, delay_s = f"the {name} thread", _FIRST_DELAY_S
        while not term_ended.is_set():
            began = time.monotonic()
            try:
                target()
                return
            except BaseException as error:
                with self._lock:
                    self._gone[what] = _describe(error)
                self.record_death(what, error)
            if time.monotonic() - began > _WINDOW_S:
                delay_s = _FIRST_DELAY_S
            term_ended.wait(delay_s)
            delay_s = min(2 * delay_s, _LONGEST_DELAY_S)
            with self._lock:
                self._gone.pop(what, None)


def _describe(error: BaseException) -> str:
    """An error's text may quote a credential, and only the log removes those."""
    return f"{type(error).__name__}; the log has the traceback"
