"""What a process that enters a rank is given."""

import os
from dataclasses import dataclass
from typing import Any

from fleet.client import driver_backend
from fleet.model import tunnels
from fleet.system import worker_calls
from workers.attempt.context import AttemptContext
from workers.child import startup

_HOOKS = (startup.SNAPSHOT_VARIABLE, startup.RESUME_PROBE_VARIABLE)
"""With these, Python would run files as they were submitted and not as they are, or take part in a drill."""
_FOR_CLIENTS = (worker_calls.SOCKET_VARIABLE, driver_backend.FOLDER_VARIABLE)


@dataclass(frozen=True)
class Entrance:
    ctx: AttemptContext
    rank: int
    python: str
    launch: dict[str, Any]
    """The rank's request to its fork server, before its own sockets and files were added to the variables."""
    ranks_variables: dict[str, str]

    def described(self) -> dict[str, object]:
        """For `workers.child.tunnel`. The process can reach the fleet, but cannot report or fail as the rank.

        This blocks.
        """
        folder = self.launch["folder"]
        variables = {name: value for name, value in self.launch["environment"].items() if name not in _HOOKS}
        variables |= {name: self.ranks_variables[name] for name in _FOR_CLIENTS if name in self.ranks_variables}
        path = [os.path.dirname(self.python), *variables.get("PATH", os.defpath).split(os.pathsep)]
        variables |= {"PATH": os.pathsep.join(dict.fromkeys(filter(None, path))), "PWD": folder}
        used = self.ctx.rank_folder(self.rank) / tunnels.USED_FILE
        place = {"folder": folder, "view": self.ctx.view.described(), "shell": self._shell(variables)}
        return {**place, "python": self.python, "variables": variables, "used_file": str(used)}

    def _shell(self, variables: dict[str, str]) -> str:
        named = variables.get("SHELL", "")
        choices = ("" if named.endswith(("/nologin", "/false")) else named, "bash")
        return next(filter(None, (self.ctx.view.which(each, variables["PATH"]) for each in choices if each)), "/bin/sh")
