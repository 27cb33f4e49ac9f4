"""Folders that are built once per machine, and that nobody uses before they are whole."""

import asyncio
import contextlib
import hashlib
import json
import os
import shutil
import stat
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from fleet.system import files, processes
from workers.attempt.context import AttemptContext

_READY = "ready"
_TRY_AGAIN_S = 0.1


def named(ctx: AttemptContext, inputs: object, prefix: str = "") -> Path:
    name = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]
    return ctx.node.settings.home / "environments" / f"{prefix}{name}"


async def build_once(ctx: AttemptContext, folder: Path, build: Callable[[], Awaitable[Any]]) -> Any:
    """Return what `build` returned when it made the folder, which may have been for another job or worker."""
    node, ready = ctx.node, folder / _READY
    if not ready.exists():
        files.make_private_folder(folder.parent)
        # A thread that waited for the lock could not be cancelled with its attempt.
        lock_file, has_waited = folder.with_suffix(".lock"), False
        while (lock := files.lock(lock_file, wait=False)) is None:
            if not has_waited:
                ctx.note(f"{node.name} is waiting for another job's build of {folder}")
            has_waited = True
            await asyncio.sleep(_TRY_AGAIN_S)
        try:
            if not ready.exists():
                await to_the_end(node.in_thread(lambda: remove(folder)))  # A killed build may have left files.
                result = await build()
                await to_the_end(node.in_thread(lambda: mark_whole(ready, json.dumps(result))))
        except BaseException:
            if not ready.exists():
                await to_the_end(node.in_thread(lambda: remove(folder)))
            raise
        finally:
            os.close(lock)
    return json.loads(ready.read_text() or "null")


async def to_the_end(thread: "asyncio.Future[None]") -> None:
    """Wait for a thread even if the task is cancelled, since the thread would go on without the task's lock."""
    try:
        await asyncio.shield(thread)
    finally:
        await asyncio.wait([thread])


def mark_whole(marker: Path, text: str) -> None:
    """Flush the file system first, or a power cut could keep the marker and lose the files."""
    if sys.platform == "linux":
        descriptor = os.open(marker.parent, os.O_RDONLY)
        processes.libc().syncfs(descriptor)
        os.close(descriptor)
    files.write_private(marker, text)


def remove(folder: Path) -> None:
    """Delete a folder, including any read-only folders in it."""
    shutil.rmtree(folder, ignore_errors=True)
    for above, names, _ in os.walk(folder):
        for path in (os.path.join(above, name) for name in names):
            with contextlib.suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)
