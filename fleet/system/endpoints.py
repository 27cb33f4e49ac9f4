"""`--http`: a service's /metrics, /healthz and /readyz, answered from threads of their own."""

import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable, Iterable
from http.server import BaseHTTPRequestHandler
from typing import Any

import structlog
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from fleet.model.errors import SpecError
from fleet.model.version import VERSION
from fleet.system.settings import listening_address

log = structlog.get_logger()

_STUCK_S = 120.0
"""Longer than any one call to Redis or to storage takes to fail."""
_TEXT = "text/plain; charset=utf-8"
_METRICS = "text/plain; version=0.0.4; charset=utf-8"


def gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(name, meaning, value)


def gauges(name: str, meaning: str, labels: list[str], values: dict[Any, Any]) -> Metric:
    """`values` is keyed by a label's value, or by a tuple of several."""
    family = GaugeMetricFamily(name, meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key if isinstance(key, tuple) else [key], value)
    return family


class Endpoints:
    """Listens from the moment that it is made, so that a busy port is known before any work has begun."""

    def __init__(self, address: str, service: str, stuck_s: float = _STUCK_S) -> None:
        self.readiness: Callable[[], tuple[bool, str]] = lambda: (False, "starting")
        self.metrics: Callable[[], Iterable[Metric]] = tuple
        self.illness: Callable[[], str] = str
        """Which of the service's threads and helper processes are gone or keep dying, if any."""
        self._service, self._stuck_s, self._beat_at = service, stuck_s, time.monotonic()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        host, port = listening_address(address)
        try:
            self._server = _Server(host, port, self._answer)
        except OSError as error:
            raise SpecError(
                f"cannot listen on {host} port {port}: {error.strerror}; give another --http or FLEET_HTTP"
            ) from None
        threading.Thread(target=self._server.serve_forever, name="http", daemon=True).start()

    def beat(self) -> None:
        """The service's own loop has turned, whether or not Redis and storage answered it."""
        self._beat_at = time.monotonic()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterable[Metric]:
        yield gauges("fleet_info", "What this process is.", ["service", "version"], {(self._service, VERSION): 1})
        yield gauge("fleet_healthy", "1 while /healthz is good.", self._health()[0])
        yield gauge("fleet_ready", "1 while /readyz is good.", self._readiness()[0])
        yield from self.metrics()

    def _health(self) -> tuple[bool, str]:
        if illness := self.illness():
            return False, illness
        silent_s = time.monotonic() - self._beat_at
        return (True, "alive") if silent_s < self._stuck_s else (False, f"its loop has not turned for {silent_s:.0f} s")

    def _readiness(self) -> tuple[bool, str]:
        health = self._health()
        return self.readiness() if health[0] else health

    def _answer(self, path: str) -> tuple[int, str, bytes]:
        if path == "/metrics":
            return 200, _METRICS, generate_latest(self._registry)
        if path in ("/healthz", "/readyz"):
            good, reason = self._health() if path == "/healthz" else self._readiness()
            return 200 if good else 503, _TEXT, f"{reason}\n".encode(errors="replace")
        return 404, _TEXT, b"this serves /metrics, /healthz and /readyz\n"


class _Server(socketserver.ThreadingTCPServer):
    """The library's HTTPServer would look up its host's name, which is slow where DNS is broken."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, answer: Callable[[str], tuple[int, str, bytes]]) -> None:
        self.address_family, self.answer = socket.AF_INET6 if ":" in host else socket.AF_INET, answer
        super().__init__((host, port), _Handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            log.exception("could not answer an HTTP request")


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        status, kind, body = self.server.answer(self.path.partition("?")[0])
        self.send_response_only(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_: Any) -> None:
        """Probes come every few seconds, and would fill the log."""
