"""A backend that watches the local fleet without being its client, so it neither starts it nor keeps it up."""

import contextlib
from collections.abc import Iterator

from fleet.client.backend import Backend
from fleet.client.direct.backend import DirectBackend
from fleet.local.local_fleet import LocalFleet, LocalFleetInfo, Shape
from fleet.model.errors import UnavailableError
from fleet.system import files
from fleet.system.settings import Settings


class PassiveBackend(DirectBackend):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.local = self.local and _WatchedFleet(settings)

    @contextlib.contextmanager
    def starting(self) -> Iterator[Backend]:
        """A backend that does start a stopped local fleet, and is its client within the block."""
        with contextlib.closing(DirectBackend(self.settings)) as backend:
            yield backend


class _WatchedFleet(LocalFleet):
    def attach(self, start: Shape | None) -> LocalFleetInfo | None:
        if self.running:
            with files.locked(self.folder / "change", shared=True):  # A starting fleet has yet to write its info.
                if self.running:
                    return self.info
        if start:
            raise UnavailableError("the local fleet is not running; `fleet up` starts it")
        return None
