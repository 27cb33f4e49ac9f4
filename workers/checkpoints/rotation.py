"""Tracks which old saves a script has deleted, as Transformers does for `save_total_limit`."""

from workers.checkpoints.file_kinds import name_pattern
from workers.checkpoints.folders import Listing


class Rotation:
    """Follows one node's folder."""

    def __init__(self, initial: Listing) -> None:
        self._last = initial
        self._deleted: set[str] = set()

    def observe(self, listing: Listing) -> None:
        last, self._last = self._last, listing
        self._deleted -= listing.folders.keys()
        if gone := last.folders.keys() - listing.folders.keys():
            present = {(entry.identity, entry.modified_ns) for entry in listing.entries.values()}
            moved = [
                name
                for name, entry in last.entries.items()
                if name not in listing.entries and (entry.identity, entry.modified_ns) in present
            ]
            self._deleted |= {folder for folder in gone if not any(name.startswith(f"{folder}/") for name in moved)}

    def deleted_saves(self, listing: Listing) -> list[str]:
        """Return the folders that were deleted, not renamed, and that have a successor with another number."""
        patterns = set(map(name_pattern, listing.folders))
        return sorted(name for name in self._deleted - listing.folders.keys() if name_pattern(name) in patterns)
