"""Runs the node's health checks: its disk, its GPUs, and the operator's own command."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from fleet.model import credentials, limits
from fleet.system import processes
from fleet.system.settings import Settings
from workers.node import orphans, run_as
from workers.node.gpus import Gpus
from workers.node.nvml import GpuLostError

_SCRIPT_TIMEOUT_S = 60.0
_TIMEOUT_S = 90.0


class Health:
    def __init__(self, settings: Settings, folder: Path, gpus: Gpus, repair: Callable[[], None] = lambda: None) -> None:
        """`repair` is called before each check."""
        self._repair = repair
        self._settings, self._folder, self._gpus = settings, folder, gpus

    async def watch(
        self, in_thread: Callable[[Callable[[], str]], Awaitable[str]], due: asyncio.Event | None = None
    ) -> AsyncIterator[str]:
        """Yield each check's result. A lost GPU or a dead mount can block a check, so only one runs at a time.

        Setting `due` brings the next check forward.
        """
        due = due or asyncio.Event()
        while True:
            due.clear()
            check = asyncio.ensure_future(in_thread(self.first_problem))
            if not (await asyncio.wait([check], timeout=_TIMEOUT_S))[0]:
                yield f"its disk or its GPUs have not answered in {_TIMEOUT_S:g} s"
            yield await check
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(due.wait(), 1 if self._gpus.awaits_release else self._settings.health_every_s)

    def first_problem(self) -> str:
        """Return the first failing check's message, or an empty string. This blocks."""
        try:
            self._repair()
            return self._disk() or self._check_gpus() or self._script()
        except OSError as error:  # The node may have no memory or process to spare.
            return f"its health check cannot be run: {error}"

    def _disk(self) -> str:
        try:
            free = shutil.disk_usage(self._folder).free
            with tempfile.TemporaryFile(dir=self._folder, buffering=0) as probe:
                probe.write(b".")
        except OSError as error:
            return f"it cannot write in {self._folder}: {error.strerror}"
        if free < (least := self._settings.min_free_disk_bytes):
            return f"its disk has less than {limits.size(least)} free at {self._folder} (FLEET_MIN_FREE_DISK_MIB)"
        return ""

    def _check_gpus(self) -> str:
        """A card's fault costs only that card, unless no other is left."""
        try:
            self._gpus.check()
        except GpuLostError as error:
            return str(error)
        faults = list(self._gpus.faults.values())
        return f"none of its GPUs is sound: {faults[0]}" if faults and len(faults) == self._gpus.count else ""

    def _script(self) -> str:
        if (command := self._settings.health_check) is None:
            return ""
        # A pipe would wait for the command's background processes.
        with tempfile.TemporaryFile(dir=self._folder) as output:
            # The same user's jobs could read its variables, and everyone sees its output.
            variables = {name: os.environ[name] for name in os.environ.keys() - credentials.of_services(os.environ)}
            check = orphans.start_session(
                command, shell=True, env=variables, stdout=output, stderr=output, **run_as.as_root()
            )
            try:
                code = check.wait(_SCRIPT_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                processes.kill_group(check.pid)
                check.wait()
                return f"its health check has not answered in {_SCRIPT_TIMEOUT_S:g} s"
            finally:
                orphans.started.discard(check.pid)
            output.seek(max(0, output.seek(0, 2) - 500))
            said = output.read().decode(errors="replace").strip().rpartition("\n")[2]
        detail = f": {said}" if said else ""
        return f"its health check exited with code {code}{detail}" if code else ""
