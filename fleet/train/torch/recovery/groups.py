"""Breaks a rank's process groups, forms new ones, and puts DDP models on them."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from fleet.system import torch_internals
from fleet.train.torch import ddp_buckets, host_group
from fleet.train.torch.recovery.buddy_links import BuddyLinks

_UNUSED_TAG = 0x7FFF
_LEAST_TIMEOUT = timedelta(minutes=30)
_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_CLEAN_UP_ONLY = "2"


class Groups:
    """The default group, one in the host's memory for Fleet's own messages and, under NCCL, one for DDP."""

    def __init__(self, device: torch.device) -> None:
        self._backend, self._device = dist.get_backend(), device
        self._timeout = torch_internals.timeout_of(dist.group.WORLD, device)
        self._bound_device = dist.group.WORLD.bound_device_id  # type: ignore[union-attr]
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.uses_nccl = device.type == "cuda" and "nccl" in dist.get_backend_config()
        self.own: Any = None
        self.for_gradients: Any = None
        self.links = BuddyLinks(max(self._timeout, _LEAST_TIMEOUT).total_seconds())
        self._store_port = int(os.environ["MASTER_PORT"])

    def add_to_default(self) -> None:
        """Every rank must call it, once it has a default group."""
        self.own = dist.new_group(backend="gloo", timeout=max(self._timeout, _LEAST_TIMEOUT))
        self.for_gradients = dist.group.WORLD
        if self.uses_nccl:
            # By default, NCCL's watchdog ends the process when a peer dies. The program's own calls keep that.
            with _variable(_ERROR_HANDLING, _CLEAN_UP_ONLY):
                self.for_gradients = dist.new_group(backend="nccl", timeout=self._timeout)

    def form_again(self, variables: Mapping[str, str]) -> None:
        """Meet the replacements, which call `init_process_group` as their program does."""
        torch_internals.destroy_groups()
        os.environ.update(variables)
        self._store_port = int(variables["MASTER_PORT"])
        options: dict[str, Any] = {"timeout": self._timeout, "device_id": self._bound_device}
        hook = sys.excepthook
        dist.init_process_group(self._backend, "env://", rank=self.rank, world_size=self.size, **options)
        sys.excepthook = hook  # torch wraps it each time, to add the rank to each line.
        self.add_to_default()

    def break_gloo(self) -> None:
        """Make every call on these groups raise, in any thread.

        Gloo has no abort, but a receive that times out closes all of its group's connections.
        """
        for group in torch_internals.all_groups():
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(RuntimeError):  # Also raised by a group that has only NCCL.
                    group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def break_nccl(self) -> None:
        """Collectives that are under way then end without an error, and leave anything in their tensors."""
        if self.uses_nccl:
            torch_internals.abort_nccl_groups(self._device)

    def hang_up_on_store(self) -> None:
        """End any wait in the store, such as for a replacement that has failed. torch has no way to interrupt one."""
        for connection in psutil.Process().net_connections("tcp"):
            if connection.raddr and connection.raddr.port == self._store_port:
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as twin:
                    twin.shutdown(socket.SHUT_RDWR)

    def check_gradients(self) -> None:
        """Raise if NCCL has given up on a collective, which it does not tell the caller."""
        if self.uses_nccl:
            torch.cuda.synchronize(self._device)
            if error := torch_internals.nccl_error(self.for_gradients, self._device):
                raise dist.DistBackendError(f"NCCL error: {error}")

    def gather(self, value: object) -> list[Any]:
        gathered: list[Any] = [None] * self.size
        dist.all_gather_object(gathered, value, self.own)
        return gathered

    def agree(self, value: object) -> bool:
        return host_group.all_agree(value, self.own)

    def move(self, models: Sequence[Any], gradient_orders: Sequence[list[int]]) -> None:
        """Put DDP models on the present group, with their gradients laid out as before. Every rank must call it."""
        for model, order in zip(models, gradient_orders, strict=True):
            torch_internals.restart_ddp(model, self.for_gradients)
            ddp_buckets.restore_order(model, order)


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before
