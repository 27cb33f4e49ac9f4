"""Most public registries hand out tokens. docker-registry needs another server for that, so this one stands in."""

import base64
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fleet.model import images
from workers.environments import registries
from workers.errors import SetupError


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        given, body = self.headers["Authorization"], None
        if self.path == "/token?service=tests&scope=repository%3Ateam%2Fimage%3Apull":
            body = b'{"token": "granted"}' if given == f"Basic {base64.b64encode(b'me:right').decode()}" else None
        elif self.path == "/v2/team/image/manifests/1" and given == "Bearer granted":
            body = b"the manifest"
        self.send_response(200 if body else 401)
        realm = f"http://127.0.0.1:{self.server.server_port}/token"
        self.send_header("WWW-Authenticate", f'Bearer realm="{realm}",service="tests"')
        self.end_headers()
        self.wfile.write(body or b"")


def test_a_login_is_exchanged_for_a_token(request):
    server = HTTPServer(("127.0.0.1", 0), _Handler)
    threading.Thread(target=server.serve_forever).start()
    request.addfinalizer(server.server_close)
    request.addfinalizer(server.shutdown)
    image = images.parse(f"127.0.0.1:{server.server_port}/team/image:1")
    assert registries.resolve(image, None, ("me", "right")) == f"sha256:{hashlib.sha256(b'the manifest').hexdigest()}"
    for login, advice in ((None, "if it is private"), (("me", "wrong"), "check the name, and the login")):
        with pytest.raises(SetupError, match=advice):
            registries.resolve(image, None, login)
