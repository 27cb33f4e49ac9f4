"""A stand-in for a managed Redis's primary endpoint."""

import contextlib
import select
import socket
import socketserver
import threading

from tests.harness.processes import free_port


class Endpoint(socketserver.ThreadingTCPServer):
    """One address for whichever server is the primary, as a managed Redis has. Open connections stay where they are."""

    daemon_threads = True

    def __init__(self, primary):
        super().__init__(("127.0.0.1", free_port()), self._relay)
        self.primary = primary
        self.url = primary.url.replace(f":{primary.port}/", f":{self.server_address[1]}/")
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def _relay(self, client, *_):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.primary.port)) as server:
            while data := (source := select.select([client, server], [], [])[0][0]).recv(65536):
                (server if source is client else client).sendall(data)
