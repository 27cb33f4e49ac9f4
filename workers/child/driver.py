"""The driver of a trainer's job: it reads the job's results in order, and calls the user's callbacks."""

import functools
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from fleet.client import driver_backend, result
from fleet.client.checkpoint import Checkpoint
from fleet.client.driver_backend import DriverBackend, persistently
from fleet.client.follow import follow, read_rows
from fleet.model import limits
from fleet.store.documents import Document
from fleet.system import pickles
from fleet.train import callbacks, link


class _AttemptOver(BaseException):
    """The attempt ended while a callback was calling its ranks. A callback must not catch this."""


def main() -> None:
    request = json.loads(sys.argv[1])
    del sys.modules["workers"]
    sys.path[:0] = request["path"]
    worker = link.connect()
    del os.environ[link.SOCKET_VARIABLE]  # Callbacks are not inside a training session.
    try:
        with open(request["target"], "rb") as file:
            run_config, scaling_config, config = pickles.load(file)
        context = callbacks.TrainRunContext(os.environ["FLEET_JOB_ID"], run_config, scaling_config, config)
        Driver(context, gated=request["gated"]).run()
    except Exception as error:
        worker.fail(error, "setup")
        sys.exit(1)


class Driver:
    def __init__(self, context: callbacks.TrainRunContext, *, gated: bool) -> None:
        self._context, self._gated = context, gated
        self._backend = driver_backend.current()
        # An earlier driver, whose node was lost, may have called the callbacks up to here.
        self._done = persistently(self._backend.callback_progress)
        self._attempt, self._world_size, self._next = 0, 0, 1
        self._reports: dict[int, dict[int, Document]] = {}
        self._checkpoints: dict[int, list[str | None]] = {}
        self._reporters: set[int] = set()

    def run(self) -> None:
        self._call("after_controller_start", self._context)
        for update in follow(self._backend, self._context.run_id, ["results"]):
            rows = update.rows.get("results", [])
            for row in rows:
                self._handle_row(row)
            self._deliver_reports(ended=False)
            record = update.record
            if not rows and not update.trouble and record["outcome"] and record["attempts"][-1]["ended_at"]:
                break
        self._call("before_controller_shutdown")
        if hooks := self._hooks("after_controller_finish"):
            outcome = result.Result(record, read_rows(self._backend, record["id"], "results"))
            for hook in hooks:
                hook(outcome)

    def _handle_row(self, row: Document) -> None:
        if row["kind"] == "started":
            self._attempt, self._world_size, self._next = row["attempt"], row["world_size"], 1
            self._reports, self._checkpoints, self._reporters = {}, {}, set()
            if self._gated:
                self._once(0, functools.partial(self._start_worker_group, row["token"]))
        elif row["kind"] == "report" and row["index"] >= self._next:
            self._reports.setdefault(row["index"], {})[row["rank"]] = {**row, "time": time.monotonic()}
            self._reporters.add(row["rank"])
        elif row["kind"] == "checkpoint" and row["attempt"] == self._attempt and row["index"] >= self._next:
            self._checkpoints.setdefault(row["index"], []).append(row["path"])
        elif row["kind"] == "ended":
            self._deliver_reports(ended=True)
            if errors := result.exceptions_of(row["failures"]):
                self._once(sys.maxsize, lambda: self._call("after_exception", self._context, errors))

    def _deliver_reports(self, *, ended: bool) -> None:
        while (reports := self._reports.get(self._next)) and (ended or self._is_complete(reports)):
            path = next(filter(None, self._checkpoints.pop(self._next, [])), None)
            metrics = [reports[rank]["metrics"] for rank in sorted(reports)]
            call = functools.partial(self._call, "after_report", self._context, metrics, path and Checkpoint(path))
            self._once(self._next, call)
            del self._reports[self._next]
            self._next += 1

    def _is_complete(self, reports: dict[int, Document]) -> bool:
        if any("checkpoint" in row for row in reports.values()) and self._next not in self._checkpoints:
            return False
        if len(reports) == self._world_size:
            return True
        # Ranks that have never reported are waited for once, for a while.
        waited = self._next > 1 or time.monotonic() - min(r["time"] for r in reports.values()) > limits.SOLO_WAIT_S
        return waited and reports.keys() == self._reporters

    def _once(self, index: int, action: Callable[[], None]) -> None:
        if (self._attempt, index) > self._done:
            action()
            self._done = self._attempt, index
            persistently(lambda: self._backend.save_callback_progress(*self._done))

    def _start_worker_group(self, token: str) -> None:
        group = Ranks(self._backend, token, self._world_size)
        try:
            self._call("after_worker_group_start", group)
            group.release()
        except _AttemptOver:
            pass

    def _hooks(self, name: str) -> list[Callable[..., None]]:
        return [getattr(hook, name) for hook in self._context.run_config.callbacks or () if hasattr(hook, name)]

    def _call(self, name: str, *arguments: object) -> None:
        for hook in self._hooks(name):
            hook(*arguments)


class Ranks:
    """The `WorkerGroup` that callbacks are given."""

    def __init__(self, backend: DriverBackend, token: str, world_size: int) -> None:
        self._backend, self._token, self._world_size = backend, token, world_size
        self._calls = 0

    def execute(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
        return self._run(None, functools.partial(fn, *args, **kwargs))

    def execute_single(self, rank: int, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not 0 <= rank < self._world_size:
            raise ValueError(f"there is no rank {rank} among {self._world_size}")
        return self._run(rank, functools.partial(fn, *args, **kwargs))[rank]

    def __len__(self) -> int:
        return self._world_size

    def release(self) -> None:
        self._post("")

    def _run(self, only: int | None, function: Callable[[], Any]) -> list[Any]:
        number = self._calls
        self._post(link.pack((only, function)))
        while not (answers := persistently(lambda: self._backend.rank_answers(self._token, number, len(self)))):
            if answers is None:
                raise _AttemptOver
        values = []
        for rank, answer in enumerate(answers):
            succeeded, value = link.unpack(answer)
            if not succeeded:
                raise RuntimeError(f"the function failed on rank {rank}:\n{value['traceback']}")
            values.append(value)
        return values

    def _post(self, call: str) -> None:
        persistently(lambda: self._backend.call_ranks(self._token, self._calls, call))
        self._calls += 1
