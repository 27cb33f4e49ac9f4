"""Starting the server."""

import contextlib
import os
import resource
import socket
import ssl
from collections.abc import Sequence

import uvicorn

from fleet.client.direct import subscriptions
from fleet.client.direct.backend import DirectBackend
from fleet.model.errors import SpecError
from fleet.model.users import Role
from fleet.server.api import app
from fleet.server.api.identity import TrustedProxy
from fleet.server.listening import http_config, listen
from fleet.store.objects.storage import check, open_storage
from fleet.store.redis import keys
from fleet.system import logs, server_login
from fleet.system.settings import Settings, absolute

_SHORTEST_SECRET = 16
_MOST_FOLLOWERS = 2_000
"""That are woken by pub/sub. Each takes one of the 10,000 connections that Redis allows by default."""
_IDLE_CONNECTION_S = 75
"""Longer than proxies usually keep one, so that they do not send a request on one that is being closed."""


def serve(
    host: str,
    port: int,
    *,
    certificate: str | None,
    key: str | None,
    behind_proxy: bool,
    user_header: str | None,
    default_role: Role | None,
    other_roots: Sequence[str],
) -> None:
    server_login.ignore()
    settings = Settings.load()
    settings.required_redis_url()
    subscriptions.most = min(_MOST_FOLLOWERS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
    logs.configure(service="server")
    roots = [open_storage(absolute(root)).url for root in other_roots]
    backend = DirectBackend(settings)
    config = http_config(
        app.create(backend, roots, _trusted_proxy(user_header, default_role)),
        lifespan="off",
        proxy_headers=False,
        ssl_certfile=certificate,
        ssl_keyfile=key,
        timeout_keep_alive=_IDLE_CONNECTION_S,
        timeout_graceful_shutdown=5,
    )
    if key and not certificate:
        raise SpecError("--tls-key goes with --tls-cert")
    try:
        config.load()
    except (OSError, ssl.SSLError) as error:
        raise SpecError(f"cannot use the certificate {certificate} and its key: {error}") from None
    listener = _listen(host, port, is_private=bool(certificate) or behind_proxy)
    with backend.using() as redis:
        backend._address.require(redis, "keep a server's sessions", "SET", keys.session(""), "")
        check(backend.storage())
    shown = f"[{host}]" if ":" in host else host
    print(f"the server is at {'https' if certificate else 'http'}://{shown}:{listener.getsockname()[1]}", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int, *, is_private: bool) -> socket.socket:
    refusal = (
        f"other machines can reach {host}, and would send their tokens in the clear; give --tls-cert and --tls-key, "
        "or --behind-proxy if a proxy does TLS"
    )
    listener = listen(host, port, unless_loopback=None if is_private else refusal, backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


def _trusted_proxy(header: str | None, default_role: Role | None) -> TrustedProxy | None:
    if header is None:
        if default_role:
            raise SpecError("--default-role goes with --user-header")
        return None
    secret = os.environ.get("FLEET_PROXY_SECRET", "").strip()
    if len(secret) < _SHORTEST_SECRET:
        raise SpecError(
            f"--user-header needs FLEET_PROXY_SECRET, of {_SHORTEST_SECRET} or more characters, which the proxy sends "
            "as X-Fleet-Proxy-Secret; `openssl rand -hex 24` makes one"
        )
    return TrustedProxy(header.lower(), secret, default_role)
