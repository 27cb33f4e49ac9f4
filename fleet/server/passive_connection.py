"""A connection that watches the local fleet without being its client, so it neither starts it nor keeps it up."""

from fleet.client.connection import Connection, Defaults
from fleet.local.local_fleet import Card, LocalFleet, Shape
from fleet.model.errors import UnavailableError
from fleet.system import files
from fleet.system.settings import Settings


class Onlooker(Connection):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, Defaults())
        self.local = self.local and _Watched(settings)


class _Watched(LocalFleet):
    def attach(self, start: Shape | None) -> Card | None:
        if self.running:
            with files.locked(self.folder / "change", shared=True):  # Until a start is over, the card is the last's.
                if self.running:
                    return self.card
        if start:
            raise UnavailableError("the local fleet is not running; `fleet up` starts it")
        return None
