"""Puts the server together. Each of `Backend`'s methods is a route of the same name."""

import contextlib
from collections.abc import Sequence
from typing import cast

from fastapi import FastAPI, Security
from fastapi.security import HTTPBearer
from starlette.types import ASGIApp

from fleet.client import wire
from fleet.client.backend import Backend
from fleet.client.direct import guard
from fleet.client.direct.backend import DirectBackend
from fleet.model.version import VERSION
from fleet.server import app as dashboard
from fleet.server.api import calls, files, operations, refusals, submissions, uploads
from fleet.server.api.gate import Gate
from fleet.server.api.identity import Identities, TrustedProxy
from fleet.store.documents import Document
from fleet.store.objects.roots import Roots

_DESCRIPTION = (
    "Send a user's token as `Authorization: Bearer TOKEN`. Bytes are in URL-safe base64, and a metric that is not "
    "finite is written as NaN, Infinity or -Infinity. An error is `{type, error}`."
)


def create(backend: DirectBackend, other_roots: Sequence[str], proxy: TrustedProxy | None) -> ASGIApp:
    def roots() -> Roots:
        return Roots(backend.storage_url(), other_roots)

    guarded = guard.Guard(backend, roots)
    fleet = cast(Backend, guarded)
    # The gate has checked the token. This only describes it in the OpenAPI document.
    api = FastAPI(title="Fleet", version=VERSION, description=_DESCRIPTION, docs_url=None, redoc_url=None)
    api.router.dependencies.append(Security(HTTPBearer(auto_error=False)))
    api.router.redirect_slashes = False
    refusals.install(api)

    def session() -> Document:
        """The caller's name and role, and the storage that the server serves. The fleet's own is first."""
        caller = guard.caller()
        return {"user": caller.name, "role": caller.role, "roots": roots().all, "version": VERSION}

    calls.add(api, "session", session, session)
    operations.add(api, backend, guarded)
    for method in wire.METHODS:
        if method != "submit":
            calls.add(api, method, getattr(Backend, method), getattr(guarded, method))
    submissions.add(api, fleet)
    files.add(api, backend, guarded, roots)
    uploads.add(api, guarded, roots)
    return Gate(api, dashboard.build(fleet, lambda: contextlib.nullcontext(fleet)), Identities(backend, proxy))
