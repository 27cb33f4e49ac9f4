"""Sets up torch's rendezvous. Each attempt gets its own port, which is reserved before any rank starts."""

import asyncio
import json
import socket
import sys
from dataclasses import asdict, dataclass

from fleet.system import network, processes
from workers.attempt import failures
from workers.attempt.context import AttemptContext
from workers.errors import SetupError
from workers.node.fork_servers import Child, ForkServer


@dataclass(frozen=True)
class StoreEndpoint:
    address: str
    port: int
    hosted: bool
    """The worker serves torch's store on the port. Otherwise rank 0 binds the port."""


class Rendezvous:
    def __init__(self, ctx: AttemptContext) -> None:
        self._ctx = ctx
        self._socket: socket.socket | None = None
        self._store: Child | None = None
        self.is_superseded = False
        """Ranks have been replaced since, and meet at another."""

    async def arrange(self, warm: ForkServer | None) -> StoreEndpoint:
        ctx = self._ctx
        if ctx.node_rank > 0:
            return StoreEndpoint(**json.loads((await ctx.peer_messages.gather("rendezvous", 1))[0]))
        address = self._address()
        self._socket = self._reserve(address)
        port = self._socket.getsockname()[1]
        # A rank that dials before the store listens backs off for half a second. A listening socket makes
        # it wait in the kernel instead, for just as long as the store takes to start.
        hosted = warm is not None and ctx.world_size > 1
        if hosted:
            self._socket.listen(4096)
        endpoint = StoreEndpoint(address, port, hosted)
        if len(ctx.nodes) > 1:
            ctx.peer_messages.post("rendezvous", 0, json.dumps(asdict(endpoint)))
        if warm and hosted:
            self._store = await warm.spawn({"store": {"port": port}}, [self._socket.fileno()])
            self._store.exited.add_done_callback(self._store_exited)
        if hosted or sys.platform != "linux":  # Only Linux lets rank 0 bind a port that the worker holds.
            self._socket.close()
        return endpoint

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        if self._store and not self._store.exited.done():
            processes.kill_group(self._store.pid)

    def _store_exited(self, exited: "asyncio.Future[int | None]") -> None:
        """Fail the attempt, or its ranks would wait until their timeout. They report a dead fork server themselves."""
        if (code := exited.result()) is not None and not self.is_superseded:
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            self._ctx.abort(failures.unfit(self._ctx.node.name, f"the process of its rendezvous store {how}"))

    def _address(self) -> str:
        addresses = self._ctx.plan.addresses
        if len(addresses) == 1:
            return "127.0.0.1"
        local = [name for name, address in addresses.items() if network.is_loopback(address)]
        if 0 < len(local) < len(addresses):
            raise SetupError(
                f"node {local[0]} reaches Redis over loopback, so other hosts cannot tell how to reach it; "
                "start its worker with FLEET_NODE_ADDRESS set to its address on the network",
                local=True,
            )
        return addresses[self._ctx.node.name]

    def _reserve(self, address: str) -> socket.socket:
        wanted = int(self._ctx.spec.env.get("MASTER_PORT", 0))
        try:
            held = network.bound_socket(address, wanted)
        except OSError:
            held = network.bound_socket(address)
            self._ctx.note(f"port {wanted} is taken, so the ranks meet on port {held.getsockname()[1]}")
        # This is set after the bind, so the port was free, and rank 0 can now share it.
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return held
