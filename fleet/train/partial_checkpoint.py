"""The checkpoint to resume from, when the rank's node has fetched only a part of it."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fleet.client.checkpoint import Checkpoint
from fleet.model import layout
from fleet.model.errors import DamagedCheckpointError
from fleet.train.link import Link


class PartialCheckpoint(Checkpoint):
    """`load_state` asks for just the bytes that it needs. Any use of `path` has the worker fetch all the rest first."""

    def __init__(self, folder: str, link: Link) -> None:
        self.folder, self._link, self._is_whole = folder, link, False
        self._opened = contextlib.ExitStack()

    @property
    def path(self) -> str:  # type: ignore[override]
        if not self._is_whole:
            self._ask(None)
            self._is_whole = True
        return self.folder

    def fetch(self, spans: Mapping[str, Sequence[tuple[int, int]]]) -> dict[str, Path]:
        """Return a file in which each name's offsets and lengths can be read. With none, the whole file is fetched.

        The paths last until the next call.
        """
        self._opened.close()
        return {name: self._open(path) for name, path in self._ask(spans).items()}

    def get_metadata(self) -> dict[str, Any]:
        return Checkpoint(self.folder).get_metadata()

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self.path,)

    def __repr__(self) -> str:
        return f"Checkpoint({self.folder!r})"

    def _open(self, path: str) -> Path:
        if not path.startswith(layout.IN_MEMORY):
            return Path(path)
        _, descriptor = self._link.ask_for_file("open", path=path)
        if descriptor is None:
            raise DamagedCheckpointError("the snapshot that this attempt resumed from has been replaced by a newer one")
        self._opened.callback(os.close, descriptor)
        return Path(f"/proc/self/fd/{descriptor}")

    def _ask(self, spans: object) -> dict[str, str]:
        answer = self._link.ask("fetch", spans=spans)
        if isinstance(answer, str):
            raise DamagedCheckpointError(answer)
        return dict(answer)


def location(checkpoint: Checkpoint) -> str:
    """The checkpoint's path, for a message. Nothing is fetched."""
    return checkpoint.folder if isinstance(checkpoint, PartialCheckpoint) else checkpoint.path
