"""A secured fleet laid out as the runbooks expect, in which their shell blocks can be run as written."""

import contextlib
import os
import re
import shutil
import socketserver
import subprocess
import sys
import threading
from pathlib import Path

from tests.harness.cluster import FLEET, Cluster
from tests.harness.processes import Process, free_port
from tests.harness.secured import PASSWORDS, SHIPPED, SecuredRedis

RUNBOOKS = Path(__file__).parents[2] / "docs/runbooks"

_STAND_IN = f"""#!{sys.executable} -IS
import os, socket, sys
with socket.create_connection(("127.0.0.1", int(os.environ["MANAGER_PORT"]))) as manager:
    manager.sendall(" ".join([os.environ["HOST"], *sys.argv[1:]]).encode() + b"\\n")
    reply = manager.makefile().read()
print(reply[1:])
sys.exit(int(reply[0]))
"""


def blocks(name):
    """Each heading's shell commands."""
    parts = re.split(r"^#+ (.*)\n", (RUNBOOKS / f"{name}.md").read_text(), flags=re.MULTILINE)
    found = {
        heading: "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
        for heading, text in zip(parts[1::2], parts[2::2], strict=True)
    }
    return {heading: commands for heading, commands in found.items() if commands}


class Host:
    """Its services read their variables from its files when they start, as under systemd."""

    def __init__(self, site, name):
        self.name, self.folder, self.wrapper, self.command = name, site.folder / name, [], FLEET
        self.etc, self.state = self.folder / "etc", self.folder / "state"
        self.ports = {"coordinator": free_port(), "worker": free_port(), "server": free_port()}
        self.services, self._site = {}, site
        shutil.copytree(SHIPPED, self.etc / "redis")
        shutil.copytree(site.redis.authority.folder, self.etc / "tls")
        self.state.mkdir()
        _write(self.etc / "redis.env", {f"REDIS_{user.upper()}_PASSWORD": word for user, word in PASSWORDS.items()})
        for role, port in self.ports.items():
            own = {"FLEET_REDIS_URL": site.redis.url_of(role), "FLEET_HTTP": port, "FLEET_HOME": self.state}
            _write(self.etc / f"{role}.env", {**site.env, **own})

    def start(self, role):
        variables = dict(line.split("=", 1) for line in (self.etc / f"{role}.env").read_text().splitlines())
        options = {"worker": ["--name", self.name, "--cpus", 2], "server": ["--port", self.ports[role]]}.get(role, [])
        environment = {**os.environ, "TMPDIR": self._site._temporary, **variables}
        service = Process(
            [*self.wrapper, *self.command, role, *options], self.folder / f"{role}.log", environment, self.folder
        )
        self._site._services.append(service)
        self.services[role] = service.start()
        if role == "worker":
            self._site.workers[self.name] = service
        return service


class Site(Cluster):
    def __init__(self, folder, runbook, storage=None, **variables):
        super().__init__(folder, storage, SecuredRedis(folder / "redis").start(), **variables)
        self.env["FLEET_REDIS_URL"] = self.redis.url_of("operator")
        self.hosts = {name: Host(self, name) for name in "ab"}
        self.blocks, self.unrun = blocks(runbook), set(blocks(runbook))
        (folder / "bin").mkdir()
        for name in ("systemctl", "journalctl"):
            (folder / "bin" / name).write_text(_STAND_IN)
            (folder / "bin" / name).chmod(0o755)
        self._manager = socketserver.TCPServer(("127.0.0.1", free_port()), self._answer)
        threading.Thread(target=self._manager.serve_forever, args=[0.05], daemon=True).start()

    def start(self, *names):
        self.hosts["a"].start("coordinator")
        for name in names:
            self.hosts[name].start("worker")
        return self.ready()

    def run(self, heading, host="a", *, failing=False, **variables):
        """What the block prints. Each command must succeed, unless the block is one that looks at a fault."""
        on = self.hosts[host]
        place = {
            "ETC": on.etc,
            "STATE": on.state,
            "PREFIX": on.folder / "prefix",
            "NODE": host,
            "HOST": host,
            **{f"{role.upper()}_PORT": port for role, port in on.ports.items()},
            "REDIS_DIR": self.redis.folder,
            "REDIS_PORT": self.redis.port,
            "REDISCLI_AUTH": PASSWORDS["admin"],
            "MANAGER_PORT": self._manager.server_address[1],
            "PATH": f"{self.folder}/bin:{os.environ['PATH']}",
        }
        environment = {name: str(value) for name, value in {**os.environ, **place, **variables}.items()}
        environment = {name: value for name, value in environment.items() if not name.lower().endswith("_proxy")}
        source = blocks("README")["Your shell"] + self.blocks[heading]
        command = [*on.wrapper, "bash", *["-e"] * (not failing), "-c", source]
        done = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=200
        )
        print(f"--- {heading}, on {host}\n{done.stdout}")
        assert failing or done.returncode == 0
        assert not re.search(
            r"command not found|Usage: |Traceback \(most recent call last\):\n.*fleet/cli|^ERR ",
            done.stdout,
            re.MULTILINE,
        )
        self.unrun.discard(heading)
        return done.stdout

    def close(self):
        self._manager.shutdown()
        self._manager.server_close()
        super().close()

    def _answer(self, request, *_):
        with request.makefile() as lines:
            host, verb, unit, *_ = lines.readline().split()
        request.sendall(self._manage(self.hosts[host], verb, unit).encode())

    def _manage(self, host, verb, unit):
        if (verb, unit) == ("restart", "fleet-redis"):
            self.redis.stop()
            self.redis.start()
            return "0"
        if (verb, unit) == ("-u", "fleet-redis"):
            return "0" + self.redis.output()[-3000:]
        assert (RUNBOOKS.parents[1] / f"infra/systemd/{unit}.service").exists()
        service = host.services.get(role := unit.removeprefix("fleet-"))
        if verb == "-u":
            return "0" + service.output()[-3000:]
        if verb == "is-active":
            return "0active" if service.alive else "3failed"
        if service and verb in ("stop", "restart"):
            service.stop()
        if verb in ("start", "restart"):
            host.start(role)
        return "0" if verb in ("start", "stop", "restart") else "1"


@contextlib.contextmanager
def small_disk(host, mib):
    """Give the host's state a file system of its own, which only what runs on that host sees."""
    mount = f'mount -t tmpfs -o size={mib}m none "$0" && touch "$1" && exec sleep 600'
    keeper = Process(
        ["unshare", "-rm", "sh", "-c", mount, host.state, host.folder / "mounted"], host.folder / "disk.log"
    )
    try:
        keeper.start().wait_until((host.folder / "mounted").exists, "the mount")
        host.wrapper = ["nsenter", "-t", str(keeper.pid), "-U", "-m", "--preserve-credentials"]
        yield Path(f"/proc/{keeper.pid}/root{host.state}")
    finally:
        keeper.kill()


def _write(path, variables):
    path.write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
