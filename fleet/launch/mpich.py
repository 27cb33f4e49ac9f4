"""Making ranks that are already running into one MPICH job, without SSH.

Rank 0 runs `mpiexec -launcher manual`, and each node's first rank runs the proxy that it asks for. A proxy would
start the processes itself, as its own children and with their output merged. So it starts placeholder processes
instead, and each of those passes its connection with the proxy to a rank.
"""

import contextlib
import ipaddress
import json
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fleet.launch import layer_runtime
from fleet.train import link

_PLACEHOLDER = """
import json, os, socket
line, descriptor = socket.socket(socket.AF_UNIX), int(os.environ["PMI_FD"])
line.connect(json.loads(os.environ["FLEET_MPI_SOCKETS"])[int(os.environ["PMI_RANK"])])
given = {name: value for name, value in os.environ.items() if name.startswith(("PMI_", "MPI_", "MPIR_", "HYDRA_"))}
socket.send_fds(line, [json.dumps(given).encode() + b"\\n"], [descriptor])
os.close(descriptor)
line.recv(1)
"""
# The interpreter's path may differ between nodes, so each proxy supplies its own.
_START_PLACEHOLDER = ("/bin/sh", "-c", 'exec "$FLEET_MPI_PYTHON" -I -S -c "$FLEET_MPI_PLACEHOLDER"')
_INTERFACE_VARIABLES = ("UCX_NET_DEVICES", "FI_TCP_IFACE", "FI_SOCKETS_IFACE", "MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE")


@dataclass(frozen=True)
class Membership:
    """A rank's place in the MPI job."""

    descriptor: int
    placeholder: socket.socket
    services: list[subprocess.Popen[str]]

    def leave(self) -> None:
        """Wait for mpiexec and the proxy, which other ranks still need and which would die with this rank."""
        with contextlib.suppress(OSError):
            self.placeholder.shutdown(socket.SHUT_RDWR)
        for service in self.services:
            service.communicate()


def join() -> Membership:
    """Every rank must call this. It sets the variables that MPI_Init reads."""
    rank, node = int(os.environ["RANK"]), int(os.environ.get("GROUP_RANK", 0))
    mpiexec, gather, services = _find_mpiexec(), _gatherer(), []
    with tempfile.TemporaryDirectory(prefix="mpi-") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := os.path.join(folder, "socket"))
        listener.listen()
        nodes, addresses = zip(*gather([node, address]), strict=True)
        commands = []
        if rank == 0:
            services.append(_start(_mpiexec_command(mpiexec, list(Counter(nodes).values())), {}))
            commands = _proxy_commands(services[0])
        commands = gather(commands)[0]
        if nodes.index(node) == rank:
            proxy = os.path.join(os.path.dirname(os.path.realpath(mpiexec)), "hydra_pmi_proxy")
            variables = {"PYTHON": sys.executable, "PLACEHOLDER": _PLACEHOLDER, "SOCKETS": json.dumps(addresses)}
            services.append(_start([proxy, *commands[node]], {f"FLEET_MPI_{k}": v for k, v in variables.items()}))
        while not select.select([listener], [], [], 0.1)[0]:
            for service in services:
                if service.poll() is not None:
                    raise _failure(service)
        placeholder, _ = listener.accept()
    text, (descriptor,), _, _ = socket.recv_fds(placeholder, 1 << 16, 1)
    while not text.endswith(b"\n") and (more := placeholder.recv(1 << 16)):
        text += more
    os.environ.update(json.loads(text), PMI_FD=str(descriptor))
    if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
        for name in _INTERFACE_VARIABLES:
            os.environ.setdefault(name, interface if name.startswith("UCX") else interface.partition(",")[0])
    return Membership(descriptor, placeholder, services)


def _find_mpiexec() -> str:
    python = layer_runtime.job_python()
    path = os.pathsep.join([os.path.dirname(python), os.environ.get("PATH", os.defpath)])
    found = shutil.which("mpiexec", path=path)
    if found is None:
        layer_runtime.refuse(f"Horovod needs MPICH, and there is no mpiexec beside {python} or on PATH", 1)
    version = subprocess.run([found, "--version"], capture_output=True, text=True, check=False).stdout
    if "HYDRA" not in version:
        layer_runtime.refuse(f"Horovod needs MPICH to start without SSH, and {found} is another MPI's", 1)
    return found


def _mpiexec_command(mpiexec: str, sizes: list[int]) -> list[str]:
    # Nothing dials these. They only tell nodes apart, even two on one host, and as numbers they need no look-up.
    hosts = [f"{ipaddress.ip_address('127.0.0.1') + node}:{size}" for node, size in enumerate(sizes)]
    return [
        mpiexec, "-launcher", "manual", "-rmk", "user", "-localhost", os.environ["MASTER_ADDR"],
        "-disable-hostname-propagation", "-genvnone", "-wdir", "/", "-hosts", ",".join(hosts), "-n", str(sum(sizes)),
        *_START_PLACEHOLDER,
    ]  # fmt: skip


def _proxy_commands(mpiexec: subprocess.Popen[str]) -> list[list[str]]:
    """The arguments for each node's proxy."""
    assert mpiexec.stdout
    commands: list[list[str]] = []
    output = ""
    for line in mpiexec.stdout:
        if line.startswith("HYDRA_LAUNCH_END"):
            return commands
        if line.startswith("HYDRA_LAUNCH:"):
            commands.append(line[line.index(" --") :].split())
        else:
            output += line
    raise _failure(mpiexec, output)


def _start(command: list[str], variables: dict[str, str]) -> subprocess.Popen[str]:
    """Start a service with its output captured. On any failure it blames the placeholders, hiding the real cause."""
    return subprocess.Popen(
        command,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def _failure(service: subprocess.Popen[str], output: str = "") -> RuntimeError:
    assert service.stdout
    return RuntimeError(f"MPI could not start: {' '.join((output + service.stdout.read()).split())}")


def _gatherer() -> Callable[[Any], list[Any]]:
    """A function that takes a value on each rank, and returns all of them."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if size == 1:
        return lambda value: [value]
    if link.SOCKET_VARIABLE in os.environ:
        return lambda value: list(map(json.loads, link.connect().ask("collective", text=json.dumps(value))))
    from torch.distributed.rendezvous import rendezvous

    store, _, _ = next(rendezvous("env://"))  # Under torchrun.

    def gather(value: Any) -> list[Any]:
        prefix = f"fleet-mpi/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        prefix += f"/{store.add(f'{prefix}/calls/{rank}', 1)}"
        store.set(f"{prefix}/{rank}", json.dumps(value))
        return [json.loads(store.get(f"{prefix}/{other}")) for other in range(size)]

    return gather
