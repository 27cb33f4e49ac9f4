"""Processes that run users' transforms, away from the training loop's GIL and its random numbers."""

import atexit
import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing import connection
from typing import Any

import cloudpickle
import psutil

from fleet.data import seeding, steps
from fleet.model.errors import DataError

_is_worker = False
_open: "weakref.WeakSet[Pool]" = weakref.WeakSet()


def seed(transforms: Sequence[steps.Step], *key: int) -> None:
    if _is_worker:
        if not all("generators" in vars(step.function) for step in transforms):
            seeding.seed((), key)  # For the constructors that are about to run.
        seeding.seed(steps.generators(transforms), key)


class Pool:
    """A process pool that, unlike the standard ones, starts no thread and can be killed in the middle of a task.

    With no processes, or in a process that may have no children, the work is done by the caller.
    """

    def __init__(self, work: Callable[[Any], Any], processes: int) -> None:
        self._work, self._owner = work, os.getpid()
        self._workers: dict[Any, Any] = {}
        forking = sys.platform == "linux"
        context: Any = multiprocessing.get_context("fork" if forking else "spawn")
        for _ in range(0 if multiprocessing.current_process().daemon else processes):
            ours, theirs = context.Pipe()
            arguments = (work, theirs, [ours, *self._workers]) if forking else (cloudpickle.dumps(work), theirs, [])
            self._workers[ours] = context.Process(target=_serve, args=arguments, daemon=True)
            self._workers[ours].start()
            theirs.close()
        _open.add(self)

    def map(self, tasks: Iterable[Any], *, ordered: bool = True) -> Iterator[Any]:
        if not self._workers:
            yield from map(self._work, tasks)
            return
        waiting, busy = iter(tasks), []
        for worker, task in zip(self._workers, waiting, strict=False):
            self._send(worker, task)
            busy.append(worker)
        while busy:
            task = next(waiting, None)  # Fetched while the processes work.
            worker = busy[0] if ordered else connection.wait(busy)[0]
            result = self._receive(worker)
            busy.remove(worker)
            if task is not None:
                self._send(worker, task)
                busy.append(worker)
            yield result

    def close(self) -> None:
        """Kill the processes, and those that their transforms have started."""
        # A pool with no processes may be closed as the interpreter ends, when this module's names are gone.
        for process in self._workers.values() if self._workers and os.getpid() == self._owner else ():
            descendants = []
            if process.is_alive():
                with contextlib.suppress(psutil.Error):
                    worker = psutil.Process(process.pid)
                    worker.suspend()  # So that it starts no more of them.
                    descendants = worker.children(recursive=True)
            process.kill()
            for descendant in descendants:
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
            process.join()

    def _send(self, worker: Any, task: object) -> None:
        with contextlib.suppress(ConnectionError):  # The next receive says why.
            worker.send_bytes(cloudpickle.dumps(task))

    def _receive(self, worker: Any) -> Any:
        try:
            result, failure = pickle.loads(worker.recv_bytes())
        except (EOFError, OSError):
            for _ in range(100):  # One long join would also wait for the children that the process has left.
                self._workers[worker].join(0.05 if self._workers[worker].is_alive() else 0)
            raise DataError(
                f"a process that runs this dataset's transforms ended with code {self._workers[worker].exitcode}; "
                "if memory ran out, lower batch_size or concurrency. concurrency=0 runs them in this process."
            ) from None
        if failure:
            result.add_note(f"\nIn the dataset's transform:\n{failure}")
            raise result
        return result


@atexit.register
def _close_all() -> None:
    """This runs before multiprocessing's own exit handler, which would end the workers but not their children."""
    for each in list(_open):
        each.close()


def _serve(work: Any, parent: Any, inherited: list[Any]) -> None:
    global _is_worker
    _is_worker = True
    for end in inherited:
        end.close()  # So that the parent's death shows as the end of our input.
    # The parent keeps this process as a daemon, but multiprocessing lets one that knows it is a daemon start no other.
    multiprocessing.current_process().daemon = False
    os.register_at_fork(after_in_child=parent.close)  # So that our death shows as the end of the parent's input.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    work = pickle.loads(work) if isinstance(work, bytes) else work
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)  # A forked OpenMP pool would hang.
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            task = pickle.loads(parent.recv_bytes())
            try:
                answer = cloudpickle.dumps((work(task), None))
            except Exception as error:
                answer = _failure(error)
            sys.stdout.flush()
            parent.send_bytes(answer)


def _failure(error: Exception) -> bytes:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/fleet/data/" not in frame.filename]
    text = "".join(traceback.format_list(frames)).rstrip() or "  (in what it returned)"
    try:
        pickle.loads(answer := cloudpickle.dumps((error, text)))
    except Exception:
        answer = cloudpickle.dumps((RuntimeError(f"{type(error).__name__}: {error}"), text))
    return bytes(answer)
