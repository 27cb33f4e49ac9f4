"""A rank's session: the state behind `report`, `get_checkpoint` and the other training functions."""

import collections
import contextlib
import inspect
import os
import shutil
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fleet.client import driver_backend, rank_view
from fleet.client.checkpoint import Checkpoint
from fleet.client.submission import start_from
from fleet.model.errors import StorageError
from fleet.system import files, worker_calls
from fleet.train import link, metrics, shared_buffers, staging
from fleet.train.context import TrainContext
from fleet.train.partial_checkpoint import PartialCheckpoint, location
from fleet.train.row_log import RowLog
from fleet.train.trial_progress import TrialProgress

_ONLY_LOGGED = (
    "this report comes from a thread or a child process of the trial, so it is logged, and the sweep does not see "
    "it. Report from the training function itself or, in a trial of one rank, with fleet.tune.report from any thread"
)


class _ThreadSession(threading.local):
    """A training function that outlives its session keeps it, so its late reports cannot reach a newer session."""

    session: "RankSession | None" = None


process_session: "RankSession | None" = None
thread_session = _ThreadSession()
lock = threading.RLock()


def current() -> "RankSession | None":
    """The caller's session. In a rank or one of its child processes, it is created on first use."""
    global process_session
    if process_session is None and thread_session.session is None and link.SOCKET_VARIABLE in os.environ:
        with lock, contextlib.suppress(FileNotFoundError, ConnectionError):
            if process_session is None:
                session = RankSession(threading.main_thread(), {})
                session.link.watch()
                process_session = session
    return thread_session.session or process_session


def end() -> None:
    """The process's trial has ended, and the process lives on. Whatever still holds its session reports nothing."""
    if process_session:
        process_session.finished = True
    shared_buffers.unmap_all()  # The worker lends them to other jobs next.
    driver_backend.connect.cache_clear()
    worker_calls.connect.cache_clear()
    if reports := sys.modules.get("fleet.train.reports"):
        reports.forget_trial()


def begin_next(worker: link.Link) -> None:
    """Begin the session of the trial whose variables the process now has."""
    global process_session
    worker.reconnect()
    process_session = RankSession(threading.main_thread(), {})


def call(function: Callable[..., Any], config: Mapping[str, Any] | None) -> Any:
    return function({} if config is None else config) if takes_config(function) else function()


def takes_config(function: Callable[..., Any]) -> bool:
    if not callable(function):
        raise TypeError(f"the training function must be callable, not {type(function).__name__}")
    signature = inspect.signature(function)
    for count in (1, 0):
        with contextlib.suppress(TypeError):
            signature.bind(*[None] * count)
            return count == 1
    raise ValueError(f"the training function must take no argument or one (its config), not {signature}")


class RankSession:
    def __init__(self, owner: threading.Thread, datasets: dict[str, Any]) -> None:
        self.link, self._owner, self.datasets = link.connect(), owner, datasets
        fields = ("world_rank", "world_size", "local_rank", "local_world_size", "node_rank", "name")
        self.context = TrainContext(*(self.link.greeting[field] for field in fields))
        if (offered := self.link.greeting["checkpoint"]) and rank_view.is_needed(offered):
            self.link.greeting["checkpoint"] = str(self._own_view(Path(offered)))
        self.progress = TrialProgress(self.link) if self.link.greeting.get("trial") else None
        self.simulated = "acknowledged" in self.link.greeting
        """There is no worker, and there are no other ranks, whatever the context says."""
        self.stamp: Callable[[Path], None] | None = None
        """Adds the datasets' positions to a staged checkpoint."""
        self.reports = self.collectives = 0
        """How many the training function has made. Datasets use the counts to tell training from evaluation."""
        self.stamp_loaders: Callable[[Path], None] | None = None
        """Adds the positions of rank 0's data loaders to a staged checkpoint."""
        self.has_resumed = False
        """The program has asked for the checkpoint that it was offered."""
        self.trainings: collections.Counter[str] = collections.Counter()
        """How many times the program has begun to train with each framework."""
        self.generation: int = self.link.greeting.get("generation", 0)
        """Counts the times that the gang has replaced ranks, as far as this one has taken part."""
        self.row_log = RowLog(muted=True) if self.generation and self.link.owner == link.pid else None
        """Set once the rank can be replaced."""
        self.accelerator: Any = None
        self.finished = False
        self._reporting_thread: int | None = None
        """Another thread, while it reports on behalf of the training function's own."""
        self._staged: Path | None = None
        self._checkpoint: Checkpoint | None = None
        self._source: Path | None = None
        self._is_snapshot = False
        start_from.reported_path = None if self.simulated else self._stored_path

    def _own_view(self, checkpoint: Path) -> Path:
        """The checkpoint with this rank's own files in place. The rank's child processes find the same folder."""
        view = self.link.folder / "resume"
        if not view.exists():
            made = Path(tempfile.mkdtemp(prefix="resume-", dir=self.link.folder))
            rank_view.link(checkpoint, self.context.get_world_rank(), made)
            try:
                made.rename(view)
            except OSError:
                if not view.exists():
                    raise
        return view

    @property
    def is_background_caller(self) -> bool:
        """The caller is a thread or a child process of the training function."""
        return link.pid != self.link.owner or threading.get_ident() not in (self._owner.ident, self._reporting_thread)

    @contextlib.contextmanager
    def reporting_for_trial(self, values: object) -> Iterator[None]:
        """Let any thread of a one-rank trial report a result.

        A trial of several ranks cannot allow this, since nothing would keep their threads' reports in the same order.
        """
        progress, is_background_caller = self.progress, self.is_background_caller
        is_possible = link.pid == self.link.owner and self.context.get_world_size() == 1
        if not (progress and is_possible) or (is_background_caller and not progress.looks_like_result(values)):
            yield
            return
        with progress.report_lock:
            self._reporting_thread = threading.get_ident() if is_background_caller else None
            try:
                yield
            finally:
                self._reporting_thread = None
            if is_background_caller and not self.finished:
                # Each thread has its own connection. An answer shows that the next result cannot overtake this one.
                with contextlib.suppress(ConnectionError):
                    self.link.greet()

    @property
    def has_checkpointed(self) -> bool:
        return self._staged is not None

    def emit(
        self,
        values: object,
        draft: staging.Draft | None = None,
        *,
        report: bool,
        name: str | None = None,
        complete: bool = False,
        wait: bool = False,
        snapshot: bool = False,
        is_lost: bool = False,
    ) -> None:
        """Send a report or a log to the worker. A draft without a report adds a checkpoint to the last result.

        With `is_lost`, the report had a checkpoint, which this rank's predecessor may not have handed over.
        """
        own, acknowledged, row_log = not self.is_background_caller, self.simulated, self.row_log
        if self.finished or (row_log and row_log.muted):
            return
        if row_log and row_log.held is not None and own:
            if draft:
                raise RuntimeError("a checkpoint cannot be saved inside Recoverable's run or call; save after it")
            row_log.held.append((metrics.encode(values), report))
            return
        self.reports += report and own
        progress = self.progress if report and own else None
        if report and not own and self.progress and self.progress.looks_like_result(values):
            warnings.warn(_ONLY_LOGGED, stacklevel=1)
        text = metrics.encode(
            progress.with_counters(values, by_owner=self._reporting_thread is None) if progress else values
        )
        try:
            staged = draft.staged if draft else None
            if draft and not staged:
                staged = staging.stage(self.link, draft, replaces=report and own, snapshot=snapshot)
            if row_log and (report or not draft):
                checkpoint = {"complete": complete, "snapshot": snapshot} if (draft and own) or is_lost else None
                row_log.add(text, report=report and own, checkpoint=checkpoint)
            if progress:
                progress.announce(text)
            if report and own and self.link.score_times:
                self.link.score_times.before_report(text)
            if is_lost:
                answer = None
                self.link.tell("lost_checkpoint", metrics=text, complete=complete, snapshot=snapshot)
            elif draft is None or staged is None:
                line = f"{'R' if report and own else 'L'}{text}\n".encode()
                answer = (self.link.exchange if acknowledged else self.link.send)(line)
            else:
                # Any rank may be the only one to give files, except to a disjoint draft, which rank 0 always has.
                if self.stamp and own and (complete or not draft.disjoint or self.context.get_world_rank() == 0):
                    self.stamp(staged)
                if self.stamp_loaders and own and self.context.get_world_rank() == 0:
                    self.stamp_loaders(staged)
                if own:
                    self._staged, self._checkpoint, self._source = staged, None, draft.source
                    self._is_snapshot = snapshot
                answer = (self.link.ask if wait or acknowledged else self.link.tell)(
                    "checkpoint", staged=str(staged), size=draft.size, metrics=text, name=name, complete=complete,
                    report=report and own, row=report, wait=wait, disjoint=draft.disjoint,
                    **({"snapshot": True} if snapshot else {}),
                )  # fmt: skip
            if own and self.link.greeting.get("drill"):
                self.link.ask("drill", point="report", saved=report and staged is not None and not snapshot)
        except (ConnectionError, FileNotFoundError):
            if (own or draft) and not self.finished and self.link.folder.exists():
                raise
            return  # A thread or child process has outlived its rank.
        if isinstance(answer, str):
            raise StorageError(answer)
        if answer and own:
            raise KeyboardInterrupt
        if progress:
            progress.await_verdict()

    def counters(self) -> tuple[Any, ...]:
        """What a step that is undone has to give back, and a replacement has to take over."""
        trial = self.progress and (self.progress.iteration, self.progress.time_total_s, self.progress.gate)
        return self.reports, self.collectives, self.link.counters.stop_checks, trial

    def set_counters(self, counters: tuple[Any, ...]) -> None:
        self.reports, self.collectives, stop_checks, trial = counters
        self.link.counters.set_stop_checks(stop_checks)
        if self.progress:
            self.progress.iteration, self.progress.time_total_s, self.progress.gate = trial

    def _stored_path(self, name: str) -> str | None:
        """Where the last checkpoint that this rank reported is being stored, if `name` is its folder or its job."""
        folders = {self._source, self._checkpoint and Path(location(self._checkpoint)).resolve()}
        folders = set() if self._is_snapshot else folders
        if self._staged and name and (name == self.link.greeting["job_id"] or Path(name).resolve() in folders):
            return str(self.link.ask("last_checkpoint"))
        return None

    def latest_checkpoint(self) -> Checkpoint | None:
        if self._checkpoint is None and self._staged:
            # The worker deletes a staged checkpoint once there is a newer one. Hard links would survive that, but
            # a write through one would change a file that is being uploaded.
            held = Path(tempfile.mkdtemp(prefix="held-", dir=self.link.folder))
            if not self.link.greeting.get("buffers"):  # There is no worker, or it is of the first release.
                shutil.copytree(self._staged, held, copy_function=files.clone, dirs_exist_ok=True)
            elif error := self.link.ask("copy_latest", target=str(held), snapshot=self._is_snapshot):
                raise StorageError(error)
            self._checkpoint = Checkpoint(held)
            weakref.finalize(self._checkpoint, _remove, held, os.getpid())
        elif self._checkpoint is None and (offered := self.link.greeting["checkpoint"]):
            is_partial, self.has_resumed = self.link.greeting.get("partial"), True
            self._checkpoint = PartialCheckpoint(offered, self.link) if is_partial else Checkpoint(offered)
            self.link.tell("resumed")
        return self._checkpoint

    def resume_from(self, checkpoint: Checkpoint) -> None:
        """In place of the one that the attempt was given."""
        self._checkpoint = checkpoint


def _remove(folder: Path, creator: int) -> None:
    if os.getpid() == creator:
        shutil.rmtree(folder, ignore_errors=True)
