"""Preparing a user's exception to be shown in the log and sent to the worker."""

import base64
import contextlib
import os
import traceback
from types import TracebackType
from typing import Any

from fleet.model import limits
from fleet.system.processes import INSTALL_ROOT

_FLEET_PATHS = (os.path.join(INSTALL_ROOT, "fleet", ""), os.path.join(INSTALL_ROOT, "workers", ""), "<frozen runpy>")


def strip_frames(error: BaseException) -> None:
    """Leave only the user's frames, and their libraries', in the traceback."""
    frames, entry = [], error.__traceback__
    while entry:
        if not entry.tb_frame.f_code.co_filename.startswith(_FLEET_PATHS):
            frames.append(entry)
        entry = entry.tb_next
    kept = None
    for entry in reversed(frames):
        kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = kept


def describe(error: BaseException) -> dict[str, Any]:
    """The fields of a `Failure`."""
    strip_frames(error)
    message, pickled = "", None
    with contextlib.suppress(Exception):
        message = str(error)
        import cloudpickle

        if len(data := cloudpickle.dumps(error)) <= limits.ERROR_CHARS:
            pickled = base64.b64encode(data).decode()
    text = "".join(traceback.format_exception(error)).rstrip()
    return {
        "type": type(error).__name__,
        "message": clip(message),
        "traceback": clip(text),
        "pickled": pickled,
    }


def clip(text: str) -> str:
    half = limits.ERROR_CHARS // 2
    if len(text) > 2 * half:
        text = f"{text[:half]}\n[... {len(text) - 2 * half} characters left out ...]\n{text[-half:]}"
    return text.encode(errors="backslashreplace").decode()
