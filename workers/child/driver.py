"""A job's driver: it reads the job's results in order and calls the user's callbacks."""

import functools
import json
import logging
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import redis

from fleet.client import connection, result
from fleet.client.checkpoint import Checkpoint
from fleet.client.direct.backend import as_direct
from fleet.client.follow import follow
from fleet.model import limits
from fleet.store.documents import Document
from fleet.store.redis import address, attempt_stream, keys
from fleet.system import pickles, processes
from fleet.train import callbacks, link


class _AttemptOver(BaseException):
    """The ranks went away while a callback was talking to them. It is not for the callback to catch."""


def main() -> None:
    processes.keep_private()  # Its variables hold a Redis login.
    address.refusals.addHandler(logging.StreamHandler())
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
        self._connection = as_direct(connection.current())
        self._redis = self._connection.redis()
        self._cursors = keys.cursors(context.run_id)
        # A driver whose node was lost has been through this much already.
        self._done = tuple(json.loads(self._redis.hget(self._cursors, "callbacks") or "[0, 0]"))
        self._attempt, self._world_size, self._next = 0, 0, 1
        self._reports: dict[int, dict[int, Document]] = {}
        self._checkpoints: dict[int, list[str | None]] = {}
        self._reporters: set[int] = set()

    def run(self) -> None:
        self._call("after_controller_start", self._context)
        for update in follow(self._connection, self._context.run_id, ["results"]):
            rows = update.rows.get("results", [])
            for row in rows:
                self._take(row)
            self._deliver(ended=False)
            record = update.record
            if not rows and not update.trouble and record["outcome"] and record["attempts"][-1]["ended_at"]:
                break
        self._call("before_controller_shutdown")
        if hooks := self._hooks("after_controller_finish"):
            with self._connection.history() as history:
                outcome = result.Result(record, history.rows(record["id"], "results"))
            for hook in hooks:
                hook(outcome)

    def _take(self, row: Document) -> None:
        if row["kind"] == "started":
            self._attempt, self._world_size, self._next = row["attempt"], row["world_size"], 1
            self._reports, self._checkpoints, self._reporters = {}, {}, set()
            if self._gated:
                self._once(0, functools.partial(self._open_gate, row["token"]))
        elif row["kind"] == "report" and row["index"] >= self._next:
            self._reports.setdefault(row["index"], {})[row["rank"]] = {**row, "time": time.monotonic()}
            self._reporters.add(row["rank"])
        elif row["kind"] == "checkpoint" and row["index"] >= self._next:
            self._checkpoints.setdefault(row["index"], []).append(row["path"])
        elif row["kind"] == "ended":
            self._deliver(ended=True)
            if errors := result.exceptions_of(row["failures"]):
                self._once(sys.maxsize, lambda: self._call("after_exception", self._context, errors))

    def _deliver(self, *, ended: bool) -> None:
        while (reports := self._reports.get(self._next)) and (ended or self._is_whole(reports)):
            path = next(filter(None, self._checkpoints.pop(self._next, [])), None)
            metrics = [reports[rank]["metrics"] for rank in sorted(reports)]
            call = functools.partial(self._call, "after_report", self._context, metrics, path and Checkpoint(path))
            self._once(self._next, call)
            del self._reports[self._next]
            self._next += 1

    def _is_whole(self, reports: dict[int, Document]) -> bool:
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
            _persistently(lambda: self._redis.hset(self._cursors, "callbacks", json.dumps(self._done)))

    def _open_gate(self, token: str) -> None:
        group = Ranks(self._redis, token, self._world_size)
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

    def __init__(self, client: Any, token: str, world_size: int) -> None:
        self._redis, self._token, self._world_size = client, token, world_size
        self._posts = attempt_stream.Messages()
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
        answers = self._posts.topics[f"answer:{self._calls}"]
        self._post(link.pack((only, function)))
        while len(answers) < self._world_size:
            if not _persistently(lambda: self._redis.hexists(keys.PLANS, self._token)):
                raise _AttemptOver
            self._posts.add(
                _persistently(
                    lambda: self._redis.xread({keys.attempt_stream(self._token): self._posts.cursor}, block=500)
                )
            )
        values = []
        for rank in range(self._world_size):
            succeeded, value = link.unpack(answers[rank])
            if not succeeded:
                raise RuntimeError(f"the function failed on rank {rank}:\n{value['traceback']}")
            values.append(value)
        return values

    def _post(self, text: str) -> None:
        entry = {"d": attempt_stream.encode(f"call:{self._calls}", attempt_stream.DRIVER, text)}
        self._calls += 1
        _persistently(lambda: self._redis.xadd(keys.attempt_stream(self._token), entry, nomkstream=True))


def _persistently(action: Callable[[], Any]) -> Any:
    while True:
        try:
            return action()
        except redis.RedisError:
            time.sleep(0.25)
