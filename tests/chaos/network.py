"""Hosts on a private bridge, inside a network namespace that has no way out."""

import contextlib
import os
import subprocess
import sys

import psutil
from pyroute2 import IPRoute

from tests.harness import until

HUB = "10.77.0.1"
_INSIDE = "CHAOS_NAMESPACE"


def enter():
    """Start this program again in new network, mount and process namespaces, so that nothing outlives it."""
    if _INSIDE not in os.environ:
        as_root = ["--map-root-user"] * (os.geteuid() != 0)
        command = ["unshare", *as_root, "--net", "--pid", "--mount-proc", "--kill-child", *sys.orig_argv]
        os.execvpe("unshare", command, {**os.environ, _INSIDE: "1"})
    if child := os.fork():  # The first process of a namespace has to reap its orphans.
        while (ended := os.wait())[0] != child:
            pass
        os._exit(os.waitstatus_to_exitcode(ended[1]))
    with IPRoute() as links:
        # Left to itself, a bridge changes its address as cables come and go, and hosts keep the old one.
        links.link("add", ifname="hub", kind="bridge", address="02:00:00:00:00:01")
    configure("hub", HUB)


def configure(name, address):
    with IPRoute() as links:
        for index in (links.link_lookup(ifname="lo")[0], links.link_lookup(ifname=name)[0]):
            links.link("set", index=index, state="up")
        links.addr("add", index=index, address=address, prefixlen=24)


class Host:
    """A network namespace with a cable to the hub, and mounts of its own. `wrapper` runs a command in it."""

    def __init__(self, number):
        holder = subprocess.Popen(["unshare", "--net", "--mount", "sleep", "infinity"])
        until(lambda: psutil.Process(holder.pid).name() == "sleep")
        self.wrapper = ["nsenter", f"--target={holder.pid}", "--net", "--mount", "--wd"]
        with IPRoute() as links:
            links.link("add", ifname=f"cable{number}", kind="veth", peer={"ifname": "eth0", "net_ns_pid": holder.pid})
            self._cable, self._hub = (links.link_lookup(ifname=name)[0] for name in (f"cable{number}", "hub"))
        self.plug()
        code = f"from tests.chaos.network import configure; configure('eth0', '10.77.0.{number + 2}')"
        subprocess.run([*self.wrapper, sys.executable, "-c", code], check=True)

    def plug(self):
        with IPRoute() as links:
            links.link("set", index=self._cable, master=self._hub, state="up")

    def unplug(self):
        """Packets vanish without an error, as in a real partition."""
        with IPRoute() as links:
            links.link("set", index=self._cable, master=0)

    @contextlib.contextmanager
    def without_mount(self, folder):
        """This host finds an empty folder there, in which it can write, as when a shared disk is not mounted."""
        subprocess.run([*self.wrapper, "mount", "-t", "tmpfs", "empty", folder], check=True)
        yield
        subprocess.run([*self.wrapper, "umount", "--lazy", folder], check=True)
