"""An S3 endpoint that misbehaves on request, in front of the real server."""

import contextlib
import http.client
import http.server
import threading

from tests.harness.processes import free_port


class Proxy:
    """Set `rule` to a function of (method, path). It may block, and returns what to do with the request:

    - None passes it on;
    - a status, or a status and an error code, refuses it;
    - bytes are the body of a 200 answer;
    - "mangle" passes it on, and alters what comes back;
    - "drop" passes it on, and closes the connection without a reply;
    - "cut" passes it on, and closes the connection halfway through the reply's body;
    - a function is called once the server has answered, and returns one of the three words, or None.

    Within a rule, `request.headers` and `request.body` are the current request's.
    """

    def __init__(self, s3):
        self.rule = lambda method, path: None
        self.refused = 0
        self.request = threading.local()
        proxy = self

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def serve(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                proxy.request.headers, proxy.request.body = self.headers, body
                verdict = proxy.rule(self.command, self.path)
                if isinstance(verdict, int):
                    verdict = verdict, {403: "AccessDenied", 404: "NoSuchBucket"}.get(verdict, "SlowDown")
                if isinstance(verdict, tuple):
                    proxy.refused += 1
                    data = f"<Error><Code>{verdict[1]}</Code></Error>".encode()
                    return self.answer(verdict[0], [("Content-Length", len(data))], data)
                if isinstance(verdict, bytes):
                    return self.answer(200, [("Content-Length", len(verdict))], verdict)
                with contextlib.closing(http.client.HTTPConnection(s3.host, s3.port)) as server:
                    server.request(self.command, self.path, body, dict(self.headers))
                    reply = server.getresponse()
                    data = reply.read()
                headers = [pair for pair in reply.getheaders() if pair[0] not in ("Transfer-Encoding", "Connection")]
                if "Content-Length" not in dict(headers):
                    headers.append(("Content-Length", len(data)))
                if callable(verdict):
                    verdict = verdict()
                if verdict in ("drop", "cut"):
                    self.close_connection = True
                    return self.answer(reply.status, headers, data[: len(data) // 2]) if verdict == "cut" else None
                return self.answer(reply.status, headers, data[::-1] if verdict == "mangle" else data)

            def answer(self, status, headers, data):
                self.send_response_only(status)
                for name, value in headers:
                    self.send_header(name, value)
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(data)

            do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = serve

        class Server(http.server.ThreadingHTTPServer):
            request_queue_size = 256

        self._server = Server(("127.0.0.1", free_port()), Handler)
        self._server.handle_error = lambda *_: None  # Clients are killed in mid-request on purpose.
        self.env_vars = {**s3.env_vars, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._server.server_port}"}
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
