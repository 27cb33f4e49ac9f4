"""Receives a large request into a temporary file, so that a slow client holds no memory."""

import contextlib
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

import anyio
from fastapi import Request

from fleet.model.errors import UnavailableError
from fleet.model.limits import MIB

_IN_MEMORY = 8 * MIB
_large = anyio.Semaphore(2)
"""Storing a body reads it into memory, so only this many large ones are stored at once."""


@contextlib.asynccontextmanager
async def received(request: Request) -> AsyncIterator[IO[bytes]]:
    with tempfile.SpooledTemporaryFile(_IN_MEMORY) as file:
        await _receive(request, file)
        is_large = file.tell() > _IN_MEMORY
        file.seek(0)
        async with _large if is_large else contextlib.nullcontext():
            yield file


@contextlib.asynccontextmanager
async def on_disk(request: Request) -> AsyncIterator[Path]:
    """For a body that is never read into memory. The file has no name, so a server that is killed leaves nothing."""
    with tempfile.TemporaryFile() as file:
        await _receive(request, file)
        file.seek(0)
        yield Path(f"/dev/fd/{file.fileno()}")


async def _receive(request: Request, file: IO[bytes]) -> None:
    try:
        async for chunk in request.stream():
            file.write(chunk)
        file.flush()
    except OSError as error:
        raise UnavailableError(f"the server cannot keep the upload in its temporary folder: {error}") from None
