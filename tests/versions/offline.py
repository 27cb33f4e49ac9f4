"""Run a command with loopback as its only network, no capabilities, and no variables but those that are given.

Usage: unshare --map-root-user --net python offline.py NAME=VALUE... COMMAND...
"""

import os
import socket
import sys

from pyroute2 import IPRoute

if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this must run in a new network namespace"
    with IPRoute() as links:
        links.link("set", index=socket.if_nametoindex("lo"), state="up")
    os.execvp("unshare", ["unshare", "--map-user=1000", "--map-group=1000", "env", "-i", *sys.argv[1:]])
