"""`--http`: a service's /metrics, /healthz and /readyz, answered from threads of their own."""

import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler
from wsgiref.types import StartResponse, WSGIEnvironment

import structlog
from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import ThreadingWSGIServer

from fleet.model.errors import SpecError
from fleet.model.version import VERSION
from fleet.system.settings import listening_address

log = structlog.get_logger()

_STUCK_S = 120.0
"""A loop that is silent for this long is stuck: any single call to Redis or to storage fails sooner."""


def gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(name, description, value)


def gauges(name: str, description: str, labels: list[str], values: dict[Any, Any]) -> Metric:
    """`values` is keyed by a label's value, or by a tuple of several."""
    family = GaugeMetricFamily(name, description, labels=labels)
    for key, value in values.items():
        family.add_metric(key if isinstance(key, tuple) else [key], value)
    return family


class Endpoints:
    """The HTTP server. It listens as soon as it is created, so that a busy port is reported before any work begins."""

    def __init__(self, address: str, service: str, stuck_s: float = _STUCK_S) -> None:
        self.readiness: Callable[[], tuple[bool, str]] = lambda: (False, "starting")
        self.metrics: Callable[[], Iterable[Metric]] = tuple
        self.health_problem: Callable[[], str] = str
        """Describes the service's threads and helper processes that are gone or keep dying. Empty if there are none."""
        self._service, self._stuck_s, self._heartbeat_at = service, stuck_s, time.monotonic()
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._metrics_app = make_wsgi_app(registry)
        host, port = listening_address(address)
        try:
            self._server = _Server(host, port)
        except OSError as error:
            raise SpecError(
                f"cannot listen on {host} port {port}: {error.strerror}; give another --http or FLEET_HTTP"
            ) from None
        self._server.set_app(self._app)
        threading.Thread(target=self._server.serve_forever, name="http", daemon=True).start()

    def heartbeat(self) -> None:
        """Record that the service's main loop has run once more, whether or not Redis and storage answered it."""
        self._heartbeat_at = time.monotonic()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterable[Metric]:
        yield gauges("fleet_info", "What this process is.", ["service", "version"], {(self._service, VERSION): 1})
        yield gauge("fleet_healthy", "1 while /healthz is good.", self._health()[0])
        yield gauge("fleet_ready", "1 while /readyz is good.", self._readiness()[0])
        yield from self.metrics()

    def _health(self) -> tuple[bool, str]:
        if health_problem := self.health_problem():
            return False, health_problem
        silent_s = time.monotonic() - self._heartbeat_at
        return (True, "alive") if silent_s < self._stuck_s else (False, f"its loop has not turned for {silent_s:.0f} s")

    def _readiness(self) -> tuple[bool, str]:
        health = self._health()
        return self.readiness() if health[0] else health

    def _app(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path, is_head = environ["PATH_INFO"], environ["REQUEST_METHOD"] == "HEAD"
        if is_head:
            environ["REQUEST_METHOD"] = "GET"  # prometheus_client's app refuses HEAD.
        status, text = "404 Not Found", "this serves /metrics, /healthz and /readyz"
        try:
            if path == "/metrics":
                body: Iterable[bytes] = self._metrics_app(environ, start_response)
                return [] if is_head else body
            if path in ("/healthz", "/readyz"):
                good, text = self._health() if path == "/healthz" else self._readiness()
                status = "200 OK" if good else "503 Service Unavailable"
        except Exception:  # wsgiref would print the traceback past the log, which takes credentials out.
            log.exception("could not answer an HTTP request")
            status, text = "500 Internal Server Error", "see this service's log"
        start_response(status, [("Content-Type", "text/plain; charset=utf-8")])
        return [] if is_head else [f"{text}\n".encode(errors="replace")]


class _Server(ThreadingWSGIServer):
    request_queue_size = 64

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)

    def server_bind(self) -> None:
        """The base class would look up the host's name, which is slow where DNS is broken."""
        socketserver.TCPServer.server_bind(self)
        self.base_environ = {"SERVER_NAME": "fleet", "SERVER_PORT": str(self.server_address[1])}

    def handle_error(self, request: Any, client_address: Any) -> None:
        """The client has hung up or timed out. The app logs its own errors."""


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: Any) -> None:
        """Probes come every few seconds, and would fill the log."""
