"""Recognising loopback addresses, which other machines cannot reach."""

import ipaddress


def is_loopback(host: str) -> bool:
    """`host` is a name or an address, which may be in brackets. Names are not looked up in DNS."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
