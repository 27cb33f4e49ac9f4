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


def bound_socket(address: str, port: int = 0) -> socket.socket:
    """A socket that other hosts can reach at this node's address, once it listens."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    made = socket.socket(family)
    try:
        made.bind((_listening_host(address, family), port))
    except BaseException:
        made.close()
        raise
    return made


def _listening_host(address: str, family: int) -> str:
    """Return the node's address, or every interface if other hosts reach the node by name or through NAT."""
    if address == "localhost":
        return "127.0.0.1"
    try:
        socket.inet_pton(family, address)
        with socket.socket(family) as probe:
            probe.bind((address, 0))
    except OSError:
        return ""
    return address
