"""Errors as the API sends them: `{"type": ..., "error": ...}`, with a status."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fleet.client import wire
from fleet.model.errors import SENT_BY_SERVER, FleetError, SpecError, StorageError, UnavailableError
from fleet.model.version import VERSION


def response(error: FleetError, status: int | None = None, headers: Mapping[str, str] | None = None) -> Response:
    kind = next(kind for kind in SENT_BY_SERVER if isinstance(error, kind))
    status = status or (503 if isinstance(error, StorageError) and error.transient else SENT_BY_SERVER[kind])
    # The advice in these is for the server's operator, and not for its user.
    text = f"on the server: {error}" if kind in (StorageError, UnavailableError) else str(error)
    return Response(wire.dumps({"type": kind.__name__, "error": text}), status, headers, "application/json")


class InBody(HTTPException):
    """An error that is found while a body is read. FastAPI would turn any but an `HTTPException` into its own 400."""

    def __init__(self, error: FleetError) -> None:
        super().__init__(400)
        self.error = error


def invalid(problems: Sequence[Any]) -> SpecError:
    described = (f"{'.'.join(map(str, each['loc']))[:200]}: {each['msg']}" for each in problems[:5])
    return SpecError(f"the server, of Fleet {VERSION}, cannot understand this request: {'; '.join(described)}")


def install(app: FastAPI) -> None:
    @app.exception_handler(FleetError)
    async def refused(_: Request, error: FleetError) -> Response:
        return response(error)

    @app.exception_handler(RequestValidationError)
    async def not_understood(_: Request, error: RequestValidationError) -> Response:
        return response(invalid(error.errors()))

    @app.exception_handler(ClientDisconnect)
    async def interrupted(_: Request, error: ClientDisconnect) -> Response:
        return response(SpecError("the request ended early"))

    @app.exception_handler(HTTPException)
    async def not_routed(request: Request, error: HTTPException) -> Response:
        if isinstance(error, InBody):
            return response(error.error)
        absent = f"the server, of Fleet {VERSION}, has no {request.url.path[:200]}; it may need an upgrade"
        return response(
            SpecError(absent if error.status_code == 404 else error.detail), error.status_code, error.headers
        )
