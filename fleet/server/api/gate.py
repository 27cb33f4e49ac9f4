"""Comes before every route, so that none can be left open: it finds the caller, and applies the limits."""

import asyncio
import collections
import functools
import time
from collections.abc import Awaitable, Callable

import anyio.to_thread
from fastapi import Response
from fastapi.responses import HTMLResponse
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fleet.client import permissions, wire
from fleet.client.backend import Backend
from fleet.model import limits
from fleet.model.errors import FleetError, NotAllowedError, SignInError, SpecError, UnavailableError
from fleet.model.users import Caller
from fleet.server import auth, middleware
from fleet.server.api import operations, refusals
from fleet.server.api.identity import PROXY_SECRET_HEADER, Identities
from fleet.server.api.rates import RateLimit
from fleet.store import users

_THREADS = 4 * limits.OPEN_REQUESTS
"""A follower's request waits in a thread."""
_SILENCE_S = 60.0
_CHECK_LASTS_S = 0.5
_UPLOADS = {
    **dict.fromkeys(("/v1/submit", "/v1/files"), limits.UPLOAD_BYTES + limits.REQUEST_BYTES),
    "/v1/uploads": limits.UPLOADED_FILE_BYTES,
}
"""The routes that take large bodies, and the most that each takes."""
_ACTIONS = {
    *(f"/v1/{name}" for name in (*operations.ROUTES, "uploads/commit")),
    "/login",
    *(f"/v1/{n}" for n in wire.METHODS if permissions.of(getattr(Backend, n)).action),
}


class Gate:
    def __init__(self, api: ASGIApp, dashboard: ASGIApp, identities: Identities) -> None:
        self._api, self._dashboard, self._identities = api, dashboard, identities
        self._requests = RateLimit(limits.REQUESTS_PER_S, limits.REQUEST_BURST, "requests")
        self._actions = RateLimit(limits.ACTIONS_PER_S, limits.ACTION_BURST, "actions")
        self._strangers = RateLimit(limits.STRANGERS_PER_S, limits.STRANGER_BURST, "requests without a valid token")
        self._open: collections.Counter[str] = collections.Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        anyio.to_thread.current_default_thread_limiter().total_tokens = _THREADS
        path, address = scope["path"], (scope["client"] or ("",))[0]
        request = auth.Request(scope["method"], path, scope["query_string"].decode("latin-1"), Headers(scope=scope))
        app = self._api if path.startswith("/v1/") or path == "/openapi.json" else self._dashboard
        send = middleware.with_browser_headers(scope, send)
        if request.reads and (path in ("/healthz", "/openapi.json") or path.startswith("/static/")):
            return await app(scope, receive, send)
        try:
            _check_origin(request)
            identify = functools.partial(self._identities.caller, request, address)
            caller = await run_in_threadpool(identify)
            answer = self._over_a_limit(request, caller) or await self._session_change(request, caller)
        except FleetError as error:
            answer = self._refusal(request, address, error)
        if answer:
            return await answer(scope, receive, send)
        # A token may be revoked while a body arrives, or while a long answer is sent.
        checked_at = 0.0 if path in _ACTIONS or (path in _UPLOADS and not request.reads) else time.monotonic()

        async def check_again() -> None:
            nonlocal checked_at
            if time.monotonic() - checked_at > _CHECK_LASTS_S:
                try:
                    if await run_in_threadpool(identify) != caller:
                        raise SignInError("your role has changed since the request began; repeat it")
                except FleetError as error:
                    raise refusals.InBody(error) from None
                checked_at = time.monotonic()

        async def send_checked(message: Message) -> None:
            if message.get("more_body"):
                await check_again()
            await send(message)

        acting = users.acting.set(caller)
        self._open[caller.name or ""] += 1
        try:
            await app(scope, _limited(receive, _most_bytes(path), check_again), send_checked)
        finally:
            self._open[caller.name or ""] -= 1
            users.acting.reset(acting)

    def _over_a_limit(self, request: auth.Request, caller: Caller) -> Response | None:
        name, length = caller.name or "", request.headers.get("content-length", "")
        if length.isdecimal() and int(length) > (most := _most_bytes(request.path)):
            return refusals.response(SpecError(_too_large(most)), 413, {"Connection": "close"})
        if self._open[name] >= limits.OPEN_REQUESTS:
            return _busy(f"the limit is {limits.OPEN_REQUESTS} requests at once for each user")
        is_action = request.path in _ACTIONS or request.path.startswith("/api/actions/")
        rates = (self._requests, self._actions) if is_action else (self._requests,)
        return next((_busy(rate.refusal) for rate in rates if not rate.allows(name)), None)

    async def _session_change(self, request: auth.Request, caller: Caller) -> Response | None:
        if request.method != "POST" or request.path not in ("/login", "/logout"):
            return None
        if request.path == "/login":
            cookie = await run_in_threadpool(self._identities.sign_in, request, caller)
        else:
            cookie = await run_in_threadpool(self._identities.sign_out, request)
        return Response(status_code=204, headers={"Set-Cookie": cookie})

    def _refusal(self, request: auth.Request, address: str, error: FleetError) -> Response:
        if isinstance(error, UnavailableError):  # Its text has Redis's address, and this caller may be anyone.
            return refusals.response(UnavailableError("Redis cannot be reached; jobs are not affected"))
        if not self._strangers.allows(address):
            return _busy(self._strangers.refusal)
        if not isinstance(error, SignInError):
            return refusals.response(error)
        challenge = {"WWW-Authenticate": "Bearer"}
        if request.reads and not request.path.startswith(("/api/", "/v1/")):
            return HTMLResponse((middleware.STATIC / "login.html").read_bytes(), 401, challenge)
        return refusals.response(error, headers=challenge)


def _check_origin(request: auth.Request) -> None:
    """Another site can add a header only after a preflight, and none is granted."""
    has_header = request.headers.get("x-fleet-ui", "") or request.headers.get("authorization", "").startswith(
        "Bearer flt_"
    )
    has_other_login = request.headers.get("cookie", "") or request.headers.get(PROXY_SECRET_HEADER, "")
    if auth.is_from_another_site(request) or (has_other_login and not (request.reads or has_header)):
        raise NotAllowedError("requests from other sites are refused")


def _limited(receive: Receive, most: int, on_whole: Callable[[], Awaitable[None]]) -> Receive:
    """For a body that did not state its length, or that stops arriving."""
    count, is_whole = 0, False

    async def counted() -> Message:
        nonlocal count, is_whole
        was_whole = is_whole
        try:
            async with asyncio.timeout(None if is_whole else _SILENCE_S):
                message = await receive()
        except TimeoutError:
            raise HTTPException(408, f"nothing of the request has arrived for {_SILENCE_S:g} s") from None
        count, is_whole = count + len(message.get("body", b"")), not message.get("more_body")
        if count > most:
            raise HTTPException(413, _too_large(most), {"Connection": "close"})
        if is_whole and not was_whole and message["type"] == "http.request":
            await on_whole()
        return message

    return counted


def _most_bytes(path: str) -> int:
    return _UPLOADS.get(path, limits.REQUEST_BYTES)


def _too_large(most: int) -> str:
    return f"the request is over the limit of {limits.size(most)}"


def _busy(why: str) -> Response:
    return refusals.response(UnavailableError(why), 429, {"Retry-After": "1"})
