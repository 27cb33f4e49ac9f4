"""Running functions on a trial's other bundles. Each bundle has one helper process, which dials the trial's head."""

import concurrent.futures
import contextlib
import functools
import json
import os
import pickle
import socket
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import connection
from typing import Any, ParamSpec, TypeVar

from fleet.client.result import exception_of
from fleet.model.errors import SessionMisuseError
from fleet.system import pickles
from fleet.train import failures, pickling, session
from fleet.train.link import Link

P = ParamSpec("P")
T = TypeVar("T")

_TOPIC = "executor"


@dataclass(eq=False)
class _Call:
    bundle: int | None
    data: bytes
    future: "concurrent.futures.Future[Any]"


class BundleExecutor(concurrent.futures.Executor):
    """Each bundle runs one function at a time, in a process that lasts as long as the trial's attempt."""

    def __init__(self, helpers: "_Helpers") -> None:
        self._helpers = helpers
        self._futures: set[concurrent.futures.Future[Any]] = set()
        self._closed = False

    @property
    def bundles(self) -> range:
        """The bundles' positions in the `PlacementGroupFactory`, where the head's is 0."""
        return self._helpers.bundles

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> "concurrent.futures.Future[T]":
        """Run the function on whichever bundle is free first."""
        return self._submit(None, functools.partial(fn, *args, **kwargs))

    def submit_to(
        self, bundle: int, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> "concurrent.futures.Future[T]":
        if bundle not in self.bundles:
            raise ValueError(f"there is no bundle {bundle} to run on; they are 1 to {self.bundles[-1]}")
        return self._submit(bundle, functools.partial(fn, *args, **kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._closed, futures = True, list(self._futures)
        running = [future for future in futures if not (cancel_futures and future.cancel())]
        if wait:
            concurrent.futures.wait(running)

    def _submit(self, bundle: int | None, call: Callable[[], T]) -> "concurrent.futures.Future[T]":
        if self._closed:
            raise RuntimeError("this executor has been shut down; tune.get_executor() gives another")
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        data = pickling.dumps(call=call)
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        self._helpers.add(_Call(bundle, data, future))
        return future


class _Helpers:
    def __init__(self, link: Link, bundles: range) -> None:
        self.bundles = bundles
        self._calls: deque[_Call] = deque()
        self._changed = threading.Condition()
        host, self._key = os.environ["MASTER_ADDR"], os.urandom(32)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host if host == "127.0.0.1" else "", 0), family=family)
        threading.Thread(target=self._accept, name="fleet-executor", daemon=True).start()
        link.tell("post", topic=_TOPIC, text=json.dumps([self._listener.getsockname()[1], self._key.hex()]))

    def add(self, call: _Call) -> None:
        with self._changed:
            self._calls.append(call)
            self._changed.notify_all()

    def _accept(self) -> None:
        while True:
            threading.Thread(target=self._feed, args=[_channel(self._listener.accept()[0])], daemon=True).start()

    def _feed(self, channel: "connection.Connection[Any, Any]") -> None:
        # A helper that dies fails the whole attempt, and that is the error to show: its future stays unanswered.
        with channel, contextlib.suppress(OSError, EOFError, connection.AuthenticationError):  # type: ignore[attr-defined]
            connection.deliver_challenge(channel, self._key)
            bundle = int(channel.recv_bytes())
            while True:
                if (call := self._next(bundle)).future.set_running_or_notify_cancel():
                    channel.send_bytes(call.data)
                    _settle(call.future, channel.recv_bytes())

    def _next(self, bundle: int) -> _Call:
        with self._changed:
            while (call := next((call for call in self._calls if call.bundle in (None, bundle)), None)) is None:
                self._changed.wait()
            self._calls.remove(call)
            return call


def get_executor() -> BundleExecutor:
    """Return an executor for the other bundles of a trial whose `PlacementGroupFactory` has more than one."""
    current = session.current()
    bundles = len(current.progress.trial["bundles"]) if current and current.progress else 0
    if current is None or bundles <= current.context.get_world_size() or current.context.get_world_rank():
        raise SessionMisuseError(
            "get_executor() is for the head of a trial that has other bundles, as from "
            "tune.with_resources(function, tune.PlacementGroupFactory([{'CPU': 1}, {'CPU': 1}]))"
        )
    return BundleExecutor(_helpers(current.link, range(1, bundles)))


_helpers = functools.cache(_Helpers)


def serve(link: Link) -> None:
    """Run in a helper process: connect to the trial's head, and call the functions that it sends."""
    link.owner = 0  # What its functions report counts as logs.
    port, key = json.loads(link.ask("read", topic=_TOPIC)[0])
    with contextlib.suppress(EOFError, ConnectionError):
        channel = _channel(socket.create_connection((os.environ["MASTER_ADDR"], port)))
        connection.answer_challenge(channel, bytes.fromhex(key))
        channel.send_bytes(b"%d" % link.greeting["world_rank"])
        while True:
            channel.send_bytes(_answer(channel.recv_bytes()))
    threading.Event().wait()  # Its worker ends it, and takes any other exit for a failure.


def _channel(connected: socket.socket) -> "connection.Connection[Any, Any]":
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connected.setblocking(True)
    return connection.Connection(connected.detach())


def _answer(data: bytes) -> bytes:
    try:
        return pickling.with_source((True, pickles.loads(data)[0]()))
    except (Exception, SystemExit) as error:
        return pickle.dumps((False, failures.describe(error)))


def _settle(future: "concurrent.futures.Future[Any]", data: bytes) -> None:
    try:
        succeeded, value = pickles.loads(data)
    except Exception as error:
        future.set_exception(error)
        return
    if succeeded:
        future.set_result(value)
    else:
        raised = exception_of(value)
        raised.add_note(f"It was raised on another bundle:\n{value['traceback']}")
        future.set_exception(raised)
