"""A tunnel carries bytes both ways between a client and a running rank's node, for `exec`, `shell` and `forward`."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

RESERVATION = ["-m", "fleet.launch.reservation"]
"""What Python runs in the job that `fleet shell` submits."""
USED_FILE = "last-used"
"""In a rank's folder. Its time is when a tunnel into the rank last had traffic, or work in the foreground."""

STDIN, STDOUT, STDERR = 0, 1, 2
"""The numbers of a command's streams."""


@dataclass(frozen=True)
class TunnelRequest:
    job_id: str
    rank: int
    user: str | None
    kind: Literal["exec", "shell", "forward"]
    command: str = ""
    """Its words, quoted as for a shell."""
    port: int = 0
    terminal: str | None = None
    """The shell's TERM, if it is to have a terminal."""
    size: tuple[int, int] = (0, 0)
    """The terminal's rows and columns."""


class Received(NamedTuple):
    data: bytes
    ended: str | None
    """Why nothing more will come."""
