"""Machines that the operator's own shell commands start, list and stop."""

import os
from collections.abc import Sequence

from fleet.capacity.config import CommandsConfig
from fleet.capacity.providers.base import run
from fleet.capacity.scaler import Listing


class Commands:
    """Names and options reach a command as variables and arguments, so the shell never parses them."""

    def __init__(self, pool: str, config: CommandsConfig) -> None:
        self._pool, self._config = pool, config

    def start(self, name: str, worker_options: list[str]) -> None:
        self._run("start", self._config.start, name, worker_options)

    def machines(self) -> Listing:
        lines = filter(None, map(str.split, self._run("list", self._config.list).splitlines()))
        return {words[0]: "pending" if words[1:2] == ["pending"] else "running" for words in lines}

    def stop(self, name: str) -> None:
        self._run("stop", self._config.stop, name)

    def _run(self, key: str, script: str, name: str = "", arguments: Sequence[str] = ()) -> str:
        # Without pipefail, a list whose first command has failed would say that there are no machines.
        command = ["bash", "-e", "-o", "pipefail", "-c", script, key, *arguments]
        return run(f"the {key} command", command, {**os.environ, "NODE": name, "POOL": self._pool})
