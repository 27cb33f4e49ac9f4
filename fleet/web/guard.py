"""Who may use the dashboard, and what a browser may do with its answers."""

import contextlib
import hashlib
import hmac
import ipaddress
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

STATIC = Path(__file__).parent / "static"

_LOGIN_S = 7 * 24 * 3600
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Access:
    token: str | None = field(repr=False)
    loopback_name: str | None
    """What the server was told to listen on, if that is loopback."""

    def refusal(self, request: Request) -> Response | None:
        path = request.scope["path"]
        if path == "/healthz":
            return None
        if self.loopback_name and not self._is_ours(request.headers.get("host", "")):
            return _refuse(403, "this dashboard is on loopback, and answers only to localhost or its address")
        if request.method not in ("GET", "HEAD") and not _is_from_our_page(request):
            return _refuse(403, "actions are taken only from the dashboard's own pages")
        if path == "/login" or path.startswith("/static/") or self._is_signed_in(request):
            return None
        if path.startswith("/api/"):
            return _refuse(401, "sign in, or send the token in an `Authorization: Bearer` header")
        # At the address that was asked for, so that a shared link survives signing in.
        return HTMLResponse((STATIC / "login.html").read_bytes(), 401, {"WWW-Authenticate": "Bearer"})

    def sign_in(self, request: Request) -> Response:
        """The cookie holds a signed date, not the token: browsers send it to every port of the host."""
        if not self._has_token(request):
            return _refuse(401, "that is not this dashboard's token")
        response = Response(status_code=204)
        response.set_cookie(
            _cookie_name(request),
            self._signed(int(time.time()) + _LOGIN_S),
            max_age=_LOGIN_S,
            httponly=True,
            samesite="lax",
            secure=request.headers.get("origin", "").startswith("https://"),
        )
        return response

    def _is_ours(self, host: str) -> bool:
        """Another site can point its own name at loopback, but cannot change the name that the browser sends."""
        with contextlib.suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return name in ("localhost", str(self.loopback_name).lower()) or ipaddress.ip_address(name).is_loopback
        return False

    def _is_signed_in(self, request: Request) -> bool:
        if self.token is None or self._has_token(request):
            return True
        cookie = request.cookies.get(_cookie_name(request), "")
        expiry = re.match(r"[0-9]{1,12}", cookie)
        return expiry is not None and _same(cookie, self._signed(int(expiry[0]))) and int(expiry[0]) > time.time()

    def _has_token(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        return self.token is not None and scheme.lower() == "bearer" and _same(given.strip(), self.token)

    def _signed(self, expiry: int) -> str:
        assert self.token
        return f"{expiry}.{hmac.new(self.token.encode(), b'fleet ui %d' % expiry, 'sha256').hexdigest()}"


class Guard:
    """Stands before every route, so that a new one cannot be left open."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                caching = "no-cache" if scope["path"].startswith("/static/") else "no-store"
                MutableHeaders(scope=message).update({**_HEADERS, "Cache-Control": caching})
            await send(message)

        refusal = None if scope["type"] == "lifespan" else self._access.refusal(Request(scope))
        await (refusal or self._app)(scope, receive, send_with_headers)


def _is_from_our_page(request: Request) -> bool:
    """Another site can add a header only after a preflight, and none is granted. The rest is a second line."""
    headers = request.headers
    if "x-fleet-ui" not in headers:
        return False
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] == "same-origin"
    return "origin" not in headers or headers["origin"].partition("://")[2] == headers.get("host")


def _cookie_name(request: Request) -> str:
    """Two dashboards on one host must not sign each other out."""
    port = re.search(r":([0-9]+)$", request.headers.get("host", ""))
    return f"fleet_ui_{port[1]}" if port else "fleet_ui"


def _same(given: str, wanted: str) -> bool:
    """By their digests, so that the time taken does not tell the length either."""
    return hmac.compare_digest(hashlib.sha256(given.encode()).digest(), hashlib.sha256(wanted.encode()).digest())


def _refuse(status: int, message: str) -> Response:
    return JSONResponse({"error": message}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)
