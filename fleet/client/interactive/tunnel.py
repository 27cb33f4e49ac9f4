"""The client's end of a tunnel. `workers.child.tunnel` is the other."""

import contextlib
import functools
import os
import queue
import socket
from collections.abc import Callable
from typing import Any

from fleet.client.follow import follow
from fleet.client.job import Job
from fleet.model.errors import FleetError
from fleet.model.records import JobRecord
from fleet.system.multiplexer import Multiplexer, in_thread
from fleet.system.relay import Relay


class Tunnel:
    def __init__(self, job: Job, rank: int) -> None:
        self._job, self._rank, self._id = job, rank, os.urandom(16).hex()
        self._near, self._far = socket.socketpair()
        self.multiplexer = Multiplexer(self._near)
        self.messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        """From the node. A signal handler may add its own."""
        self._is_open = False

    def open(self, call: Callable[..., None], *arguments: object) -> dict[str, Any]:
        """`call` is one of the backend's `open_` methods. Returns the node's first message."""
        self._wait_for_start()
        call(self._job.id, self._id, self._rank, *arguments)
        self._is_open = True
        in_thread(self._carry)
        return self.next_message()

    def next_message(self) -> dict[str, Any]:
        if "ended" in (message := self.messages.get()):
            raise FleetError(f"the tunnel to rank {self._rank} of job {self._job.id} has ended: {message['ended']}")
        return message

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._near.shutdown(socket.SHUT_RDWR)
        if self._is_open:
            with contextlib.suppress(FleetError):  # The node gives up on a silent client.
                self._job._backend.close_tunnel(self._job.id, self._id)
        self._near.close()
        self._far.close()

    def _wait_for_start(self) -> None:
        """Wait for a rank that has a place and no process yet. The backend refuses any other that is not running."""
        if self._is_starting(self._job._record()):
            for update in follow(self._job._backend, self._job.id):
                if not self._is_starting(update.record):
                    return

    def _is_starting(self, record: JobRecord) -> bool:
        if not record["sequence"] and record["finished_at"] is None:
            return self._job._backend.has_leader()
        if not record["attempts"] or record["attempts"][-1]["ended_at"] is not None:
            return False
        ranks = record["attempts"][-1]["ranks"]
        return self._rank < len(ranks) and not ranks[self._rank]["pid"] and ranks[self._rank]["state"] != "exited"

    def _carry(self) -> None:
        backend, names = self._job._backend, (self._job.id, self._id)
        send, receive = functools.partial(backend.write_tunnel, *names), functools.partial(backend.read_tunnel, *names)
        reading = in_thread(self.multiplexer.run, self.messages.put)
        try:
            why = Relay(self._far, send, receive).run()
        except Exception as error:
            why = str(error)
        reading.join()
        self.messages.put({"ended": why})
