"""Tracks which old saves a script has deleted, as Transformers does for `save_total_limit`."""

from workers.checkpoints import saves
from workers.checkpoints.folders import Survey


class Rotation:
    """Follows one node's folder."""

    def __init__(self, initial: Survey) -> None:
        self._last = initial
        self._deleted: set[str] = set()

    def observe(self, survey: Survey) -> None:
        last, self._last = self._last, survey
        self._deleted -= survey.folders.keys()
        if gone := last.folders.keys() - survey.folders.keys():
            present = {(entry.identity, entry.modified_ns) for entry in survey.entries.values()}
            moved = [
                name
                for name, entry in last.entries.items()
                if name not in survey.entries and (entry.identity, entry.modified_ns) in present
            ]
            self._deleted |= {folder for folder in gone if not any(name.startswith(f"{folder}/") for name in moved)}

    def deleted_saves(self, survey: Survey) -> list[str]:
        """Return the folders that were deleted, not renamed, and that have a successor with another number."""
        families = set(map(saves.family, survey.folders))
        return sorted(name for name in self._deleted - survey.folders.keys() if saves.family(name) in families)
