"""Where this process is on the network, and which addresses other machines cannot reach."""

import functools
import ipaddress
import os
import socket
from pathlib import Path


def is_loopback(host: str) -> bool:
    """`host` is a name or an address, which may be in brackets. Names are not looked up in DNS."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@functools.cache
def namespace_id() -> str:
    """A name for this process's view of the network. It differs between hosts, containers and boots."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:  # Only Linux has these.
        return socket.gethostname()
