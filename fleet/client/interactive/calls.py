"""The part of `Backend` that opens tunnels into running ranks, and carries their bytes."""

from typing import Protocol

from fleet.client.permissions import needs
from fleet.model.tunnels import Received


class TunnelCalls(Protocol):
    """The caller makes up `tunnel`, which nobody else must be able to guess. Every call is safe to repeat.

    The bytes are frames of `fleet.system.multiplexer`. A tunnel ends unless `read_tunnel` is called all the time.
    """

    @needs("owner", "exec in rank {rank}: {command}")
    def open_exec(self, job_id: str, tunnel: str, rank: int, command: str) -> None:
        """The command is split into words as a shell would, and is run without one."""

    @needs("owner", "shell in rank {rank}")
    def open_shell(
        self, job_id: str, tunnel: str, rank: int, terminal: str | None = None, rows: int = 0, columns: int = 0
    ) -> None:
        """`terminal` is the value of TERM. Without one, the shell reads and writes pipes."""

    @needs("owner", "forward port {port} of rank {rank}")
    def open_forward(self, job_id: str, tunnel: str, rank: int, port: int) -> None: ...

    @needs("owner")
    def write_tunnel(self, job_id: str, tunnel: str, offset: int, data: bytes) -> bool:
        """`offset` counts the bytes that were written before. False if there is no room for these yet."""

    @needs("owner")
    def read_tunnel(self, job_id: str, tunnel: str, offset: int, wait_s: float) -> Received:
        """The bytes from this offset on. Those before it are dropped. It may return early, without any."""

    @needs("owner")
    def close_tunnel(self, job_id: str, tunnel: str) -> None:
        """Whatever was started through it is killed."""
