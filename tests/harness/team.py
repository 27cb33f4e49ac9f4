"""`fleet server` in front of a cluster, and its users."""

import contextlib
import json
import os
import ssl

import urllib3

from fleet.store import users
from tests.harness.cluster import FLEET
from tests.harness.processes import Process, free_port

ROLES = {"root": "admin", "ada": "user", "grace": "user", "vera": "viewer"}


def add_users(cluster):
    """Their tokens, by name."""
    return {name: users.add(cluster.redis.client, name, role) for name, role in ROLES.items()}


class Server(Process):
    """With an `authority`, it serves HTTPS."""

    def __init__(self, cluster, *options, authority=None, **variables):
        self.port, self.ca = free_port(), authority and str(authority.ca)
        self.url = f"{'https' if authority else 'http'}://localhost:{self.port}"
        if authority:
            options += ("--tls-cert", authority.folder / "redis.crt", "--tls-key", authority.folder / "redis.key")
        env = {name: value for name, value in os.environ.items() if not name.startswith(("FLEET_", "PYTEST_"))}
        command = [*FLEET, "server", "--port", self.port, *options]
        super().__init__(command, cluster.folder / f"server{self.port}.log", {**env, **cluster.env, **variables})
        self._pool = urllib3.PoolManager(ssl_context=ssl.create_default_context(cafile=self.ca), retries=False)

    def start(self):
        super().start()
        self.wait_until(self._answers, "the server")
        return self

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def variables(self, token):
        return {"FLEET_URL": self.url, "FLEET_TOKEN": token, **({"FLEET_CA_FILE": self.ca} if self.ca else {})}

    def sign_in(self, monkeypatch, token):
        """From now on, this process and its children have no Redis URL and no AWS keys."""
        for name in [
            name for name in os.environ if name.startswith(("AWS_ACCESS", "AWS_SECRET", "FLEET_REDIS", "FLEET_STORAGE"))
        ]:
            monkeypatch.delenv(name)
        for name, value in {**self.variables(token), "AWS_ENDPOINT_URL": "http://127.0.0.1:9"}.items():
            monkeypatch.setenv(name, value)

    def ask(self, method, path, token=None, body=None, headers=(), **options):
        """A `body` that is not bytes is sent as JSON."""
        sent = {**({"Authorization": f"Bearer {token}"} if token else {}), **dict(headers)}
        if isinstance(body, dict | list):
            body, sent["Content-Type"] = json.dumps(body).encode(), "application/json"
        return self._pool.request(method, self.url + path, body=body, headers=sent, **options)

    def _answers(self):
        with contextlib.suppress(urllib3.exceptions.HTTPError):
            return self.ask("GET", "/healthz").status == 200
        return False
