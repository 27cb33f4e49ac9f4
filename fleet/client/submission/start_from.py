"""Decides whether `start_from` means a folder on this machine or a job. The fleet then chooses the checkpoint."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fleet.model import layout
from fleet.system.settings import absolute

reported_path: Callable[[str], str | None] | None = None
"""A rank's session sets this. If the text names the checkpoint that it reported last, this gives its location."""


class JobReference(str):
    """Text that names a job, even if a folder of that name exists."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """A stored `RunConfig` holds plain text, which any release can load."""
        return str, (str(self),)


def normalize(given: Any, folder: Path) -> Any:
    """An absolute path or a `JobReference`, from a text, a path, a `Checkpoint`, a `Result` or a `Job`."""
    value = getattr(given, "path", None) or given
    named = getattr(value, "id", value)
    if reported_path and isinstance(named, str | os.PathLike) and (stored := reported_path(os.fspath(named))):
        return stored
    if isinstance(job_id := getattr(value, "id", None), str):
        return JobReference(job_id)
    if isinstance(value, JobReference) or not isinstance(value, str | os.PathLike):
        return value
    if not (text := os.fspath(value)):
        return text
    source, which = layout.split_start(text)
    is_path = isinstance(value, os.PathLike) or "://" in text or text.startswith(("/", "./", "../", "~"))
    if not (is_path or _is_folder(source, which, folder)):
        return JobReference(text)
    location = absolute(source if "://" in source else folder / os.path.expanduser(source))
    return f"{location}:{which}" if which else location


def _is_folder(source: str, which: str | None, folder: Path) -> bool:
    if layout.GENERATED_ID.fullmatch(source):  # `fleet download` names its folder after the job.
        return False
    if which:
        return any(os.path.exists(folder / source / name) for name in ("manifests", layout.SWEEP_INDEX))
    return os.path.isdir(folder / source)
