"""Machines that the operator's own shell commands start, list and stop."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Literal

from fleet.capacity.config import ENDING, CommandsConfig
from fleet.capacity.model import Listing
from fleet.capacity.providers.base import ProviderError, RefusedError, run


class Commands:
    """Names and options reach a command as variables and arguments, so the shell never parses them."""

    def __init__(self, pool: str, config: CommandsConfig, has_joined: Callable[[str], bool]) -> None:
        self._pool, self._config, self._has_joined = pool, config, has_joined
        self._name = re.compile(rf"(?<![\w.-]){re.escape(pool)}({ENDING})(?![\w-])", re.IGNORECASE)

    def start(self, name: str, worker_options: list[str]) -> None:
        """A script that never ends may be the worker itself, so it is not killed once its node has joined."""
        try:
            self._run("start", self._config.start, name, worker_options, lambda: self._has_joined(name))
        except RefusedError as error:  # An exit code does not prove that no machine was made.
            raise ProviderError(str(error)) from None

    def machines(self) -> Listing:
        """Tools print names in tables, paths and JSON, and a machine that is overlooked would be paid for unseen."""
        found: dict[str, Literal["pending", "running"]] = {}
        for line in self._run("list", self._config.list).splitlines():
            for name in self._name.finditer(line):
                is_pending = line[name.end() :].split(maxsplit=1)[:1] == ["pending"]
                found[self._pool + name[1].lower()] = "pending" if is_pending else "running"
        return found

    def stop(self, name: str) -> None:
        self._run("stop", self._config.stop, name)

    def clean_up(self, name: str) -> None:
        """That is the job of `stop`."""

    def _run(
        self,
        key: str,
        script: str,
        name: str = "",
        arguments: Sequence[str] = (),
        has_worked: Callable[[], bool] = bool,
    ) -> str:
        # Without pipefail, a list whose first command has failed would say that there are no machines.
        command = ["bash", "-e", "-o", "pipefail", "-c", script, key, *arguments]
        return run(f"the {key} command", command, {**os.environ, "NODE": name, "POOL": self._pool}, "", has_worked)
