"""Checks access before every route of the dashboard, and limits what a browser may do with the answers."""

from pathlib import Path

from fastapi import Response
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fleet.server import auth
from fleet.server.auth import Access, Request

STATIC = Path(__file__).parent / "static"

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


def with_browser_headers(scope: Scope, send: Send) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            caching = "no-cache" if scope["path"].startswith("/static/") else "no-store"
            MutableHeaders(scope=message).update({**_HEADERS, "Cache-Control": caching})
        await send(message)

    return send_with_headers


class AccessMiddleware:
    """Wraps the whole application, so that a new route cannot be left open."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = None
        if scope["type"] != "lifespan" and scope["path"] != "/healthz":
            query = scope["query_string"].decode("latin-1")
            answer = self._intercept(Request(scope["method"], scope["path"], query, Headers(scope=scope)))
        await (answer or self._app)(scope, receive, with_browser_headers(scope, send))

    def _intercept(self, request: Request) -> Response | None:
        # Another site can add a header only after a preflight, and none is granted.
        if not (request.reads or request.headers.get("x-fleet-ui", "")):
            return JSONResponse({"error": "actions are taken only from the dashboard's own pages"}, 403)
        signing_in = (request.method, request.path) == ("POST", "/login")
        reply = self._access.check(request, needs_login=not (signing_in or request.path.startswith("/static/")))
        if reply is None and (request.method, request.path) == ("POST", "/logout"):
            return Response(status_code=204, headers={"Set-Cookie": auth.set_cookie(request, "", 0)})
        if reply is None:
            return self._sign_in(request) if signing_in else None
        if reply.status == 401 and not request.path.startswith("/api/"):
            # At the address that was asked for, so that a shared link survives signing in.
            return HTMLResponse((STATIC / "login.html").read_bytes(), 401, reply.headers)
        body = {"error": reply.message} if reply.status >= 400 else {}
        return JSONResponse(body, reply.status, reply.headers)

    def _sign_in(self, request: Request) -> Response:
        if not self._access.has_secret(request):
            return JSONResponse({"error": "that is not this dashboard's token"}, 401, {"WWW-Authenticate": "Bearer"})
        return Response(status_code=204, headers={"Set-Cookie": self._access.cookie(request)})
