"""Running a training function in the caller's own process, with no fleet."""

import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

from fleet.client.checkpoint import Checkpoint
from fleet.train import failures, link, session
from fleet.train.in_process_worker import InProcessWorker, Report


class Session:
    """Runs a training function in this process, for unit tests and debuggers.

    `start()` runs it in a thread while you take its results; `run()` runs it in yours. At most
    `max_pending` results wait to be taken. With `lockstep`, each `report` waits until its result is taken.
    """

    def __init__(
        self,
        train_func: Callable[..., Any],
        config: Mapping[str, Any] | None = None,
        *,
        world_rank: int = 0,
        world_size: int = 1,
        local_rank: int = 0,
        local_world_size: int = 1,
        node_rank: int = 0,
        checkpoint: Checkpoint | None = None,
        datasets: Mapping[str, Any] | None = None,
        lockstep: bool = False,
        max_pending: int = 10_000,
    ) -> None:
        if max_pending < 1:
            raise ValueError("max_pending must be at least 1")
        self._function, self._config = train_func, config
        self._lockstep, self._max_pending = lockstep, max_pending
        self._greeting = {
            "world_rank": world_rank,
            "world_size": world_size,
            "local_rank": local_rank,
            "local_world_size": local_world_size,
            "node_rank": node_rank,
            "name": "session",
            "gpus": None,
            "checkpoint": checkpoint and checkpoint.path,
        }
        self._datasets = dict(datasets or {})
        self._worker: InProcessWorker | None = None
        self._thread: threading.Thread | None = None
        self._environment: dict[str, str | None] = {}
        self._value: Any = None
        self._error: BaseException | None = None

    def start(self) -> Self:
        """Start the function in a thread."""
        thread = threading.Thread(target=self._main_in_thread, name="fleet-train", daemon=True)
        self._begin(thread)
        self._thread = thread
        thread.start()
        return self

    def run(self) -> Any:
        """Run the function in this thread, so that a debugger can step into it. Returns its value."""
        if self._lockstep:
            raise ValueError("in lockstep someone must take the results, so use start() instead of run()")
        self._begin(threading.current_thread()).release()
        self._main()
        try:
            return self._outcome()
        except BaseException as error:
            failures.strip_frames(error)
            raise

    def get_next(self, timeout: float | None = None) -> Report | None:
        """The next result. None if `timeout` passes, or the function has returned; its error if it raised."""
        result = self._started().take(timeout)
        try:
            if result is None and self._rank.finished:
                self._outcome()
        except BaseException as error:
            failures.strip_frames(error)
            raise  # A bare raise adds no frame of ours.
        return result

    def poll(self) -> Report | None:
        """The next result if one is waiting, else None."""
        return self._started().take(0)

    def finish(self) -> Any:
        """Let the function run to its end, and return its value or raise its error."""
        self._started().release()
        if self._thread:
            self._thread.join()
        try:
            return self._outcome()
        except BaseException as error:
            failures.strip_frames(error)
            raise

    def interrupt(self) -> None:
        """Raise KeyboardInterrupt in the function, from its current or next `report`."""
        self._started().release(interrupt=True)

    def shutdown(self) -> None:
        """End the session, so that another can start. Its checkpoints are deleted."""
        with session.lock:
            if self._worker and session.process_session is self._rank:
                self._rank.finished = True
                for name, value in self._environment.items():
                    os.environ.pop(name) if value is None else os.environ.update({name: value})
                session.process_session = None
                self._rank.link.close()
                self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _begin(self, owner: threading.Thread) -> InProcessWorker:
        session.takes_config(self._function)
        with session.lock:
            if session.process_session is not None or self._worker:
                raise ValueError("a process has one session at a time, and each starts once; shut it down first")
            self._worker = InProcessWorker(self._greeting, lockstep=self._lockstep, max_pending=self._max_pending)
            ours = {link.SOCKET_VARIABLE: self._worker.address, link.OWNER_VARIABLE: str(os.getpid())}
            self._environment = {name: os.environ.get(name) for name in ours}
            os.environ.update(ours)
            self._rank = session.process_session = session.RankSession(owner, self._datasets)
        return self._worker

    def _main_in_thread(self) -> None:
        session.thread_session.session = self._rank
        self._main()

    def _main(self) -> None:
        try:
            self._value = session.call(self._function, self._config)
        except BaseException as error:
            self._error = error
        finally:
            self._rank.finished = True
            self._started().release(end=True)

    def _outcome(self) -> Any:
        if self._error:
            raise self._error
        return self._value

    def _started(self) -> InProcessWorker:
        if self._worker is None:
            raise RuntimeError("the session has not started; call start() or run() first")
        return self._worker
