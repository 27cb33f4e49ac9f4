"""The training session: what `report` and its kin talk to, on a rank or in the caller's own process."""

import contextlib
import inspect
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from fleet.client.checkpoint import Checkpoint
from fleet.model.errors import StorageError
from fleet.system import files
from fleet.train import failures, link, metrics, staging
from fleet.train.collector import Collector, Report
from fleet.train.context import TrainContext
from fleet.train.progress import Progress

_current: "Session | None" = None
_lock = threading.RLock()
_started_here = threading.local()


def current() -> "Session | None":
    """This process's session. On a rank, and in a rank's child processes, it is made on first use."""
    global _current
    # A function that outlives its session stays with it, so that its late reports reach no other.
    own: Session | None = getattr(_started_here, "session", None)
    if own:
        return own
    if _current is None and link.SOCKET_VARIABLE in os.environ:
        with _lock, contextlib.suppress(FileNotFoundError, ConnectionError):
            if _current is None:
                session = Session(None)
                session._attach(threading.main_thread())
                session.link.watch()
                _current = session
    return _current


def takes_config(function: Callable[..., Any]) -> bool:
    if not callable(function):
        raise TypeError(f"the training function must be callable, not {type(function).__name__}")
    signature = inspect.signature(function)
    for count in (1, 0):
        with contextlib.suppress(TypeError):
            signature.bind(*[None] * count)
            return count == 1
    raise ValueError(f"the training function must take no argument or one (its config), not {signature}")


class Session:
    """Runs a training function in this process, for unit tests and debuggers.

    `start()` runs it in a thread while you take its results; `run()` runs it in yours. At most
    `max_pending` results wait to be taken. With `lockstep`, each `report` waits until its own has been.
    """

    def __init__(
        self,
        train_func: Callable[..., Any] | None,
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
        self.datasets = dict(datasets or {})
        self.stamp: Callable[[Path], None] | None = None
        """Adds the datasets' positions to a staged checkpoint."""
        self.accelerator: Any = None
        self._collector: Collector | None = None
        self._thread: threading.Thread | None = None
        self._environment: dict[str, str | None] = {}
        self._finished = False
        self._value: Any = None
        self._error: BaseException | None = None
        self._staged: Path | None = None
        self._checkpoint: Checkpoint | None = None

    # For whoever runs the function.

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
            if result is None and self._finished:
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
        """Raise KeyboardInterrupt in the function, from the report that it is in or makes next."""
        self._started().release(interrupt=True)

    def shutdown(self) -> None:
        """End the session, so that another can start. Its checkpoints are deleted."""
        global _current
        with _lock:
            if _current is self and self._collector:
                self._finished = True
                for name, value in self._environment.items():
                    os.environ.pop(name) if value is None else os.environ.update({name: value})
                _current = None
                self.link.close()
                self._collector.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    # For the function, through fleet.train.

    @property
    def finished(self) -> bool:
        return self._finished

    @property
    def simulated(self) -> bool:
        """There is no worker, and there are no other ranks, whatever the context says."""
        return "acknowledged" in self.link.greeting

    @property
    def in_helper(self) -> bool:
        """The caller is a thread or a child process of the training function."""
        return threading.get_ident() != self._owner.ident or os.getpid() != self.link.owner

    @property
    def has_checkpointed(self) -> bool:
        return self._staged is not None

    def call(self, function: Callable[..., Any], config: Mapping[str, Any] | None) -> Any:
        return function({} if config is None else config) if takes_config(function) else function()

    def emit(
        self,
        values: object,
        draft: staging.Draft | None = None,
        *,
        report: bool,
        name: str | None = None,
        complete: bool = False,
        wait: bool = False,
    ) -> None:
        """A report or a log. A draft that comes without a report adds a checkpoint to the last result."""
        if self._finished:
            return
        own, acknowledged = not self.in_helper, self.simulated
        progress = self.progress if report and own else None
        text = metrics.encode(progress.stamp(values) if progress else values)
        try:
            staged = staging.stage(self.link, draft) if draft else None
            if progress:
                progress.announce(text)
            if draft is None or staged is None:
                line = f"{'R' if report and own else 'L'}{text}\n".encode()
                answer = (self.link.exchange if acknowledged else self.link.send)(line)
            else:
                if self.stamp and own and (complete or self.context.get_world_rank() == 0):
                    self.stamp(staged)
                if own:
                    self._staged, self._checkpoint = staged, None
                answer = (self.link.ask if wait or acknowledged else self.link.tell)(
                    "checkpoint", staged=str(staged), size=draft.size, metrics=text, name=name, complete=complete,
                    report=report and own, row=report, wait=wait, disjoint=draft.disjoint,
                )  # fmt: skip
        except (ConnectionError, FileNotFoundError):
            if (own or draft) and not self._finished and self.link.folder.exists():
                raise
            return  # A helper has outlived its rank.
        if isinstance(answer, str):
            raise StorageError(answer)
        if answer and own:
            raise KeyboardInterrupt
        if progress:
            progress.await_verdict()

    def latest_checkpoint(self) -> Checkpoint | None:
        if self._checkpoint is None and self._staged:
            # The worker deletes a staged checkpoint once there is a newer one; these links outlast that.
            held = Path(tempfile.mkdtemp(prefix="held-", dir=self.link.folder))
            shutil.copytree(self._staged, held, copy_function=files.link_or_copy, dirs_exist_ok=True)
            self._checkpoint = Checkpoint(held)
            weakref.finalize(self._checkpoint, _remove, held, os.getpid())
        elif self._checkpoint is None and (offered := self.link.greeting["checkpoint"]):
            self._checkpoint = Checkpoint(offered)
            self.link.tell("resumed")
        return self._checkpoint

    def _begin(self, owner: threading.Thread) -> Collector:
        global _current
        if self._function is None:
            raise TypeError("a Session needs a training function")
        takes_config(self._function)
        with _lock:
            if _current is not None or self._collector:
                raise ValueError("a process has one session at a time, and each starts once; shut it down first")
            self._collector = Collector(self._greeting, lockstep=self._lockstep, max_pending=self._max_pending)
            ours = {link.SOCKET_VARIABLE: self._collector.address, link.OWNER_VARIABLE: str(os.getpid())}
            self._environment = {name: os.environ.get(name) for name in ours}
            os.environ.update(ours)
            self._attach(owner)
            _current = self
        return self._collector

    def _attach(self, owner: threading.Thread) -> None:
        self.link, self._owner = link.connect(), owner
        fields = ("world_rank", "world_size", "local_rank", "local_world_size", "node_rank", "name")
        self.context = TrainContext(*(self.link.greeting[field] for field in fields))
        self.progress = Progress(self.link) if self.link.greeting.get("trial") else None

    def _main_in_thread(self) -> None:
        _started_here.session = self
        self._main()

    def _main(self) -> None:
        assert self._function
        try:
            self._value = self.call(self._function, self._config)
        except BaseException as error:
            self._error = error
        finally:
            self._finished = True
            self._started().release(end=True)

    def _outcome(self) -> Any:
        if self._error:
            raise self._error
        return self._value

    def _started(self) -> Collector:
        if self._collector is None:
            raise RuntimeError("the session has not started; call start() or run() first")
        return self._collector


def _remove(folder: Path, creator: int) -> None:
    if os.getpid() == creator:
        shutil.rmtree(folder, ignore_errors=True)
