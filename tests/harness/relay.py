"""A slow or unreliable network in front of an S3 server. It passes bytes on, and so costs far less than `Proxy`."""

import contextlib
import math
import random
import re
import socket
import socketserver
import threading
import time

from tests.harness.processes import free_port

_REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) /")
_REFUSAL = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Relay:
    """It listens on the server's own address. Clients that have `env_vars` go through it."""

    def __init__(self, s3):
        self.delay_s = 0.0
        """Added to each request."""
        self.failure_rate = 0.0
        """The share of requests that are refused, cut short, or carried out and never answered."""
        self.reply_bytes_per_s = math.inf
        """For all connections together."""
        self._free_at, self._lock = 0.0, threading.Lock()
        self._upstream = s3.host, s3.port
        self._server = _Server((s3.host, free_port()), lambda client, *_: self._serve(client))
        self.env_vars = {**s3.env_vars, "AWS_ENDPOINT_URL": "http://{}:{}".format(*self._server.server_address)}
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _serve(self, client):
        with contextlib.suppress(OSError), socket.create_connection(self._upstream) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            unanswered = threading.Event()
            threading.Thread(target=_pass_replies, args=[server, client, unanswered, self._pace], daemon=True).start()
            try:
                self._pass_requests(client, server, unanswered)
            finally:
                server.shutdown(socket.SHUT_RDWR)

    def _pace(self, size):
        with self._lock:
            self._free_at = due = max(self._free_at, time.monotonic() - 0.01) + size / self.reply_bytes_per_s
        time.sleep(max(0.0, due - time.monotonic()))

    def _pass_requests(self, client, server, unanswered):
        while data := client.recv(1 << 16):
            if _REQUEST.match(data):
                time.sleep(self.delay_s)
                match random.choice(["refuse", "cut", "lose"]) if random.random() < self.failure_rate else None:
                    case "refuse":
                        client.sendall(_REFUSAL)
                        return
                    case "cut":
                        server.sendall(data[: len(data) // 2])
                        return
                    case "lose":
                        unanswered.set()
            server.sendall(data)


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256


def _pass_replies(server, client, unanswered, pace):
    with contextlib.suppress(OSError):
        while data := server.recv(1 << 16):
            if unanswered.is_set() and not data.startswith(b"HTTP/1.1 100"):
                break
            pace(len(data))
            client.sendall(data)
    with contextlib.suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)
