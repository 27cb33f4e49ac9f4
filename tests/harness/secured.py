"""Redis and Sentinel as infra/redis ships them: TLS only, with a user for each part of the fleet."""

import contextlib
import os
import subprocess
from pathlib import Path
from urllib.parse import quote, urlencode

import redis

from tests.harness.processes import Process, free_port, program
from tests.harness.servers import Redis

SHIPPED = Path(__file__).parents[2] / "infra/redis"
USERS = (
    "submitter", "worker", "coordinator", "driver", "app", "viewer", "flower", "operator",
    "server", "replica", "sentinel", "admin",
)  # fmt: skip
PASSWORDS = {user: f"canary-{user}-p@ss/word" for user in USERS}


class Authority:
    """A private CA, with a server's certificate for `localhost` alone, and a client's."""

    def __init__(self, folder):
        folder.mkdir(parents=True)
        self.folder, self.ca = folder, folder / "ca.crt"
        self._make("ca", "keyUsage=critical,keyCertSign")
        for name in ("redis", "client"):
            signed = ("-CA", "ca.crt", "-CAkey", "ca.key")
            self._make(name, "basicConstraints=CA:FALSE", "-addext", "subjectAltName=DNS:localhost", *signed)

    @property
    def server_lines(self):
        files = {"cert": "redis.crt", "key": "redis.key", "ca-cert": "ca.crt"}
        return [f"tls-{kind}-file {self.folder / name}" for kind, name in files.items()]

    @property
    def client_options(self):
        return {"ssl_certfile": self.folder / "client.crt", "ssl_keyfile": self.folder / "client.key"}

    def _make(self, name, extension, *options):
        key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-keyout", f"{name}.key")
        request = ("req", "-x509", "-subj", f"/CN={name}", "-out", f"{name}.crt", "-addext", extension)
        subprocess.run([program("openssl"), *request, *key, *options], cwd=self.folder, check=True, capture_output=True)


def write_acl(path, *options, **variables):
    """Run acl.sh with every user's password. A variable of None is unset."""
    variables = {f"REDIS_{user.upper()}_PASSWORD": password for user, password in PASSWORDS.items()} | variables
    env = {"PATH": os.environ["PATH"], **{name: value for name, value in variables.items() if value is not None}}
    return subprocess.run(["sh", SHIPPED / "acl.sh", *options, path], env=env, capture_output=True, text=True)


class _Secured(Redis):
    """`url` and `client` are the admin's."""

    def __init__(self, folder, authority, name, lines, *options):
        folder.mkdir(parents=True)
        self.folder, self.host, self.port = folder, "localhost", free_port()
        self.authority = authority or Authority(folder / "tls")
        write_acl(folder / "users.acl", *options).check_returncode()
        lines = ["bind 127.0.0.1", f"tls-port {self.port}", *self.authority.server_lines, *lines]
        (folder / name).write_text((SHIPPED / name).read_text() + "".join(f"{line}\n" for line in lines))
        self.url, self.client = self.url_of("admin"), self.client_of("admin")
        command = [program("redis-server"), folder / name, *options]
        Process.__init__(self, command, folder.with_suffix(".log"), cwd=folder)

    def client_of(self, user):
        tls = {"ssl": True, "ssl_ca_certs": str(self.authority.ca), "protocol": 2, "retry": None}
        tls |= {name: str(path) for name, path in self.authority.client_options.items()}
        return redis.Redis(self.host, self.port, username=user, password=PASSWORDS[user], **tls)

    def refusals(self):
        """What ACL LOG holds."""
        return [(entry["username"], entry["reason"], entry["object"]) for entry in self.client.acl_log()]

    def _rest_of_url(self, user, path, options):
        query = urlencode({"ssl_ca_certs": self.authority.ca, **options}, safe="/")
        return f"{user}:{quote(PASSWORDS[user], safe='')}@{self.host}:{self.port}/{path}?{query}"


class SecuredRedis(_Secured):
    """For `Cluster(redis=...)`. Give each service its user: `add_worker(FLEET_REDIS_URL=url_of("worker"))`."""

    def __init__(self, folder, *lines, authority=None):
        replication = [f"masterauth {PASSWORDS['replica']}", "replica-announce-ip localhost"]
        super().__init__(folder, authority, "redis.conf", [*replication, "repl-diskless-sync-delay 0", *lines])

    def url_of(self, user, **options):
        return f"rediss://{self._rest_of_url(user, '0', options)}"


class SecuredSentinel(_Secured):
    def __init__(self, folder, master, quorum=1):
        lines = [
            f"sentinel monitor fleet localhost {master.port} {quorum}",
            f"sentinel auth-pass fleet {PASSWORDS['sentinel']}",
            f"sentinel sentinel-pass {PASSWORDS['sentinel']}",
            "sentinel announce-ip localhost",
        ]
        super().__init__(folder, master.authority, "sentinel.conf", lines, "--sentinel")

    def url_of(self, user, **options):
        return f"rediss+sentinel://{self._rest_of_url(user, 'fleet/0', options)}"

    def knows_a_replica(self):
        with contextlib.suppress(redis.RedisError):
            return any(replica["master-link-status"] == "ok" for replica in self.client.sentinel_slaves("fleet"))
        return False
