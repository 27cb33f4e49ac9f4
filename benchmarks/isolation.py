"""A network namespace with only loopback, since Ray probes cloud metadata addresses whatever its settings say.

Ray's interpreter imports this too, so it uses only the standard library.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_MARKER = "BENCHMARKS_ISOLATED"
_GET_FLAGS, _SET_FLAGS, _UP = 0x8913, 0x8914, 1  # From linux/sockios.h and linux/if.h.
_REQUEST = struct.Struct("16sH22x")


def enter() -> None:
    """Run this command again in a new namespace. Returns only in there."""
    if os.environ.get(_MARKER) == str(os.getpid()):
        require()
        _flags(_SET_FLAGS, "lo", _flags(_GET_FLAGS, "lo") | _UP)
        return
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        sys.exit(f"the benchmarks need a network namespace of their own, and `{' '.join(unshare)}` does not work here")
    os.environ[_MARKER] = str(os.getpid())
    os.execvp("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]])


def require() -> None:
    # Some kernels put tunnel devices in every namespace. While they are down, they lead nowhere.
    outward = [name for _, name in socket.if_nameindex() if name != "lo" and _flags(_GET_FLAGS, name) & _UP]
    if outward:
        raise RuntimeError(f"Ray may run only where loopback is the whole network, but {', '.join(outward)} is up")


def _flags(operation: int, interface: str, flags: int = 0) -> int:
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        return _REQUEST.unpack(fcntl.ioctl(handle, operation, _REQUEST.pack(interface.encode(), flags)))[1]
