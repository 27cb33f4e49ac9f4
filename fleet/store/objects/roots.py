"""The folders and bucket prefixes that a server serves. It has more rights than its users, so it goes nowhere else."""

import os
from collections.abc import Sequence

from fleet.model import layout
from fleet.model.errors import NotAllowedError, SpecError

RUNS = "runs"
"""The one folder of the fleet's own storage that a `storage_path` may be in."""
_LONGEST = 2_000
_LONGEST_NAME = 255


def containing(roots: Sequence[str], location: str) -> str | None:
    return next((root for root in roots if f"{location}/".startswith(f"{root}/")), None)


class Roots:
    def __init__(self, fleet_storage: str, others: Sequence[str]) -> None:
        self.fleet_storage, self._others = fleet_storage, others
        self.all = [fleet_storage, *others]

    def split(self, location: str) -> tuple[str, str]:
        """The root that has the location, and the key within it."""
        root = containing(self.all, location)
        if root is None:
            raise NotAllowedError(
                f"the server reaches only {', '.join(self.all)}, and not {location[:300]}; choose a place there, or "
                "ask an admin to add one with --storage-root"
            )
        key = location[len(root) + 1 :].removesuffix("/")
        try:
            names = os.fsencode(key).split(b"/") if key else []
        except UnicodeError:
            raise SpecError(f"{location[:300]!r} is not a name that a file can have") from None
        if len(key) > _LONGEST or "\0" in key or any(n in (b"", b".", b"..") or len(n) > _LONGEST_NAME for n in names):
            raise SpecError(f"{location[:300]!r} is too long, or has an empty name, `.` or `..` in it")
        # Jobs can make links in a folder, and the server would follow them with its own rights.
        if "://" not in root and not containing([os.path.realpath(root)], os.path.realpath(location)):
            raise NotAllowedError(f"{location[:300]} is a link that leads out of {root}")
        return root, key

    def require(self, *locations: str | None) -> None:
        for location in locations:
            if location is not None:
                self.split(location)

    def require_for_start(self, start_from: str | None) -> None:
        """It may be a job's name, and not a location."""
        if start_from and ("://" in start_from or start_from.startswith("/")):
            self.split(layout.split_start(start_from)[0])

    def require_for_runs(self, storage_path: str | None) -> None:
        if storage_path is None:
            return
        places = [f"{self.fleet_storage}/{RUNS}", *self._others]
        is_fleets = f"{self.fleet_storage}/".startswith(f"{storage_path}/") or containing(
            [self.fleet_storage], storage_path
        )
        if not containing(places[:1] if is_fleets else places, storage_path):
            raise NotAllowedError(
                f"storage_path should be in {' or '.join(places)}, and not {storage_path[:300]}; an admin can add a "
                "place with the server's --storage-root"
            )
        self.split(storage_path)
