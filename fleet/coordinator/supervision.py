"""Restarting the coordinator's threads, and knowing what is wrong with it."""

import contextlib
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

import structlog

log = structlog.get_logger()

_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.1, 5.0
_DEATHS, _WINDOW_S = 3, 60.0
"""Whatever has died this many times within this long keeps dying."""


@contextlib.contextmanager
def shielded(what: str) -> Iterator[None]:
    """For work that only watches. No error of its own, not even a log that cannot be written, reaches the caller."""
    try:
        yield
    except Exception:
        with contextlib.suppress(Exception):
            log.exception(f"{what} failed")


class Supervisor:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._deaths: dict[str, deque[tuple[float, str]]] = defaultdict(lambda: deque(maxlen=_DEATHS))
        self._gone: dict[str, str] = {}
        self.notice = ""
        """What an operator should know, and a restart would not mend."""

    def start(self, name: str, target: Callable[[], None], over: threading.Event | None = None) -> threading.Thread:
        """Run `target` on a thread, and again whenever it raises, until it returns or `over` is set."""
        thread = threading.Thread(target=self._run, args=[name, target, over or threading.Event()], name=name)
        thread.daemon = True
        thread.start()
        return thread

    def record_death(self, what: str, error: BaseException) -> None:
        with self._lock:
            self._deaths[what].append((time.monotonic(), _describe(error)))
        with contextlib.suppress(Exception):
            log.error(f"{what} has died, and will be restarted", exc_info=error)

    def illness(self) -> str:
        """What is gone or keeps dying, if anything."""
        with self._lock:
            found = {what: f"{what} is gone ({cause})" for what, cause in self._gone.items()}
            for what, deaths in self._deaths.items():
                if len(deaths) == _DEATHS and time.monotonic() - deaths[0][0] < _WINDOW_S:
                    found[what] = f"{what} keeps dying ({deaths[-1][1]})"
        return "; ".join(found.values())

    def problem(self) -> str:
        return "; ".join(filter(None, (self.illness(), self.notice)))

    def _run(self, name: str, target: Callable[[], None], over: threading.Event) -> None:
        what, delay_s = f"the {name} thread", _FIRST_DELAY_S
        while not over.is_set():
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
            over.wait(delay_s)
            delay_s = min(2 * delay_s, _LONGEST_DELAY_S)
            with self._lock:
                self._gone.pop(what, None)


def _describe(error: BaseException) -> str:
    """An error's text may quote a credential, and only the log removes those."""
    return f"{type(error).__name__}; the log has the traceback"
