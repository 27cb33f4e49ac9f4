"""The route that takes a job with its code."""

import json
from typing import IO, Annotated, Any, Literal

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.concurrency import run_in_threadpool

from fleet.client.backend import Backend, PackedJob
from fleet.client.direct import guard
from fleet.model import limits
from fleet.model.errors import SpecError
from fleet.model.provenance import Provenance
from fleet.model.run_inputs import RunInputs
from fleet.model.spec import parse_spec
from fleet.server.api import bodies, refusals

_HEAD_BYTES = 32 * limits.MIB
"""A named run's inputs have a digest of each source file."""
_BINARY = {
    "required": True,
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
}


class _Head(BaseModel):
    model_config = ConfigDict(extra="forbid", val_json_bytes="base64", str_max_length=limits.SPEC_BYTES)

    job_id: str
    spec: dict[str, Any]
    blobs: dict[
        Literal["code", "function", "callbacks", "sweep"], Annotated[int, Field(ge=0, le=limits.UPLOAD_BYTES)]
    ] = {}
    place: tuple[str, str] | None = None
    import_path: list[str] = ["."]
    inputs: RunInputs | None = None
    provenance: Provenance = Provenance()


def add(app: FastAPI, fleet: Backend) -> None:
    @app.post("/v1/submit", openapi_extra={"requestBody": _BINARY})
    async def submit(request: Request) -> Response:
        """The body is one line of JSON, and then the blobs that it lists. Needs: user.

        The line has `job_id`, which is `job-` and 12 random hex digits; `spec`; and `blobs`, the size of each that
        follows, such as `{"code": 1234}` for a zip of the working folder. Repeating a request makes no second job.
        """
        guard.caller().require("user", "submit")
        async with bodies.received(request) as body:
            await run_in_threadpool(_submit, fleet, body)
        return Response("null", media_type="application/json")


def _submit(fleet: Backend, body: IO[bytes]) -> None:
    try:
        head = _Head.model_validate(json.loads(body.readline(_HEAD_BYTES)))
    except ValidationError as error:
        raise refusals.invalid(error.errors()) from None
    except (RecursionError, ValueError):
        raise SpecError(f"a submission begins with one line of JSON, of up to {limits.size(_HEAD_BYTES)}") from None
    blobs: dict[str, bytes] = {role: body.read(size) for role, size in head.blobs.items()}
    if body.read(1) or any(len(blobs[role]) != size for role, size in head.blobs.items()):
        raise SpecError("the submission's blobs do not have the sizes that it lists")
    if len(blobs.get("code", b"")) > limits.CODE_BYTES or len(head.provenance.patch) > 2 * limits.PATCH_BYTES:
        raise SpecError(
            f"a job's code may be {limits.size(limits.CODE_BYTES)}, and its patch {limits.size(limits.PATCH_BYTES)}"
        )
    packed = PackedJob(parse_spec(head.spec), blobs, head.import_path, head.inputs, head.provenance)
    fleet.submit(head.job_id, packed, head.place)
