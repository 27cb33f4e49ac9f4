"""Telling this machine's private addresses from those that other machines can reach."""

import ipaddress


def is_loopback(host: str) -> bool:
    """For a name or an address, which may be in brackets. No name is looked up."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
