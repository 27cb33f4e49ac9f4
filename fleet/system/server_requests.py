"""Requests to a Fleet server: connections, retries, and turning its refusals back into Fleet's errors."""

import contextlib
import functools
import json
import os
import ssl
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import urllib3

from fleet.model import errors
from fleet.model.errors import FleetError, SpecError, StorageError, UnavailableError
from fleet.system import network
from fleet.system.server_login import Login
from fleet.system.settings import Settings

Body = Callable[[], bytes | Iterable[bytes | memoryview]]
"""It is called for each try."""

_CONNECT_S = 10.0
_RESTART_S = 20.0
"""How long a server that has answered before is waited for."""
_BUSY_S = 120.0
_RETRY_S = 0.25
_GATEWAY_ERRORS = (502, 503, 504)
_CONNECTIONS = 32


class _NoAnswerError(UnavailableError):
    """The request may or may not have reached the server."""


class Server:
    def __init__(self, login: Login) -> None:
        self.url, self._login = login.url, login
        self.has_answered = False

    @functools.cached_property
    def session(self) -> dict[str, Any]:
        """The user's name, and the storage that the server serves."""
        return dict(self.call("session", b"{}"))

    def call(self, route: str, arguments: bytes, **options: Any) -> Any:
        headers = {"Content-Type": "application/json"}
        return json.loads(self.request("POST", route, lambda: arguments, headers, **options).data)

    def request(
        self,
        method: str,
        route: str,
        body: Body | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        repeat: bool = True,
        stream: bool = False,
        silence_s: float | None = None,
    ) -> urllib3.BaseHTTPResponse:
        """A request that was refused as too frequent is always repeated, since the server has not acted on it."""
        sent = {**(headers or {}), "Authorization": f"Bearer {self._login.token}"}
        timeout = urllib3.Timeout(connect=_CONNECT_S, read=silence_s or Settings.load().storage_timeout_s)
        options = {"headers": sent, "timeout": timeout, "retries": False, "preload_content": not stream}
        began, failed_at = time.monotonic(), None
        while True:
            try:
                with self.reaching():
                    response = self._pool(os.getpid()).urlopen(
                        method, f"{self.url}/v1/{route}", body=body and body(), redirect=False, **options
                    )
                    if response.status < 300:
                        self.has_answered = True
                        return response
                    if response.status != 429 or time.monotonic() - began > _BUSY_S:
                        raise self._error(response)
                    response.drain_conn()
            except _NoAnswerError as error:
                failed_at = failed_at or time.monotonic()
                if not (repeat and self.has_answered) or time.monotonic() - failed_at > _RESTART_S:
                    raise UnavailableError(str(error)) from None
            time.sleep(_RETRY_S)

    @contextlib.contextmanager
    def reaching(self) -> Iterator[None]:
        try:
            yield
        except urllib3.exceptions.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                fix = "for a private CA, use `fleet login --ca-file FILE`, or set FLEET_CA_FILE"
                if "mismatch" in str(error):
                    fix = "use the host name that the certificate has"
                raise FleetError(f"the certificate of {self.url} is not trusted ({error}); {fix}") from None
            fix = "check that it is running" + (", and whether it needs https" if self.url.startswith("http:") else "")
            raise _NoAnswerError(f"cannot reach the server at {self.url} ({error.__cause__ or error}); {fix}") from None

    def _error(self, response: urllib3.BaseHTTPResponse) -> FleetError:
        try:
            found = json.loads(response.data)
            kind, message = getattr(errors, found["type"], FleetError), str(found["error"])
        except (LookupError, TypeError, ValueError):
            if response.status in _GATEWAY_ERRORS:
                return _NoAnswerError(f"the proxy at {self.url} cannot reach the server (status {response.status})")
            return FleetError(
                f"{self.url} answered with status {response.status}, and not as a Fleet server does; check the URL, "
                "and that any proxy lets /v1 through"
            )
        if kind not in errors.SENT_BY_SERVER:
            return FleetError(message)
        return kind(message, response.status == 503) if issubclass(kind, StorageError) else kind(message)

    @functools.cache  # noqa: B019
    def _pool(self, pid: int) -> urllib3.PoolManager:
        """A fork must not share its parent's connections."""
        parts = urllib.parse.urlsplit(self.url)
        options: dict[str, Any] = {"maxsize": _CONNECTIONS}
        if parts.scheme == "https":
            try:
                options["ssl_context"] = ssl.create_default_context(cafile=self._login.ca_file)
            except OSError as error:
                raise SpecError(f"cannot read the CA file {self._login.ca_file}: {error}") from None
            proxy = urllib.request.getproxies().get("https")
            if proxy and not (network.is_loopback(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc)):
                login = urllib3.util.parse_url(proxy).auth
                headers = urllib3.make_headers(proxy_basic_auth=login and urllib.parse.unquote(login))
                return urllib3.ProxyManager(proxy, proxy_headers=headers, **options)
        return urllib3.PoolManager(**options)


@functools.cache
def connect(login: Login) -> Server:
    return Server(login)
