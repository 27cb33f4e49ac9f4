"""A running Ray, in an interpreter of its own. ray_driver.py is the other end."""

import contextlib
import json
import os
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks import isolation
from benchmarks.workload import RANKS, ROOT, TIMEOUT_S, Workload, check
from tests.harness import Process
from tests.harness.processes import free_port


class Ray(contextlib.ExitStack):
    def __init__(self, python: Path, folder: Path) -> None:
        super().__init__()
        self._python, self._folder = python, folder

    def __enter__(self) -> Self:
        isolation.require()
        # With this file in its home, Ray does not try to work out which cloud it is on.
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}")
        variables = {"HOME": str(self._folder), "RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": str(ROOT)}
        port = free_port()
        command = [self._python, "-m", "benchmarks.launchers.ray_driver", port]
        self._driver = Process(command, self._folder / "output", {**os.environ, **variables}, self._folder)
        with contextlib.ExitStack() as stack, socket.create_server(("127.0.0.1", port)) as server:
            self._driver.start()
            stack.callback(self._stop)
            server.setblocking(False)
            connection = stack.enter_context(self._driver.wait_until(lambda: _accept(server), "Ray"))
            connection.settimeout(TIMEOUT_S)
            self._channel = stack.enter_context(connection.makefile("rw"))
            self.push(stack.pop_all())
        return self

    @contextlib.contextmanager
    def running(
        self,
        workload: Workload,
        max_failures: int = 0,
        *,
        tuned: bool = False,
        storage: str | None = None,
        variables: Mapping[str, str] | None = None,
        dataset: Mapping[str, object] | None = None,
    ) -> Iterator[None]:
        """Fit a TorchTrainer that runs the workload. `storage` is an s3:// address; the default is a folder."""
        request = {"command": workload.command("ray"), "ranks": RANKS, "max_failures": max_failures, "tuned": tuned}
        with self._asking({**request, "storage": storage, "variables": variables or {}, "dataset": dataset}):
            yield

    def run(self, workload: Workload, **options: Any) -> None:
        with self.running(workload, **options):
            pass

    def sweep(self, arguments: Mapping[str, object]) -> None:
        """Call `benchmarks.trials.run` with these."""
        with self._asking({"sweep": arguments}):
            pass

    @contextlib.contextmanager
    def _asking(self, request: Mapping[str, object]) -> Iterator[None]:
        print(json.dumps(request), file=self._channel, flush=True)
        yield
        check(self._channel.readline(), f"Ray failed:\n{self._driver.output()[-4000:]}")

    def _stop(self) -> None:
        family = self._driver.family()
        # The driver shuts Ray down by itself, now that its connection has closed.
        for straggler in psutil.wait_procs(family, timeout=15)[1]:
            with contextlib.suppress(psutil.Error):
                straggler.kill()


def _accept(server: socket.socket) -> socket.socket | None:
    with contextlib.suppress(BlockingIOError):
        return server.accept()[0]
    return None
