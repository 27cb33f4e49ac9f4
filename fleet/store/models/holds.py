"""A hold says that a checkpoint is being copied for a model.

It has retention, `gc` and `rm` leave the source alone. If one of them misses the hold, the copy fails and no version is
added. It also tells `gc` that the copy, which no version names yet, is not a leftover.
"""

import contextlib
import time
from collections.abc import Callable

from fleet.model import layout
from fleet.store import leases
from fleet.store.checkpoints import deletion_notices
from fleet.store.models import versions
from fleet.store.objects.storage import Storage

FOLDER = f"{layout.MODELS}/holds"
ABANDONED_S = 3600.0
"""`gc` may delete a copy whose hold has not been renewed for this long. Its maker gives up after half of that."""


def hold(storage: Storage, token: str, source_id: str) -> contextlib.AbstractContextManager[Callable[[], None]]:
    place = versions.digest(deletion_notices.checkpoint_location(source_id))
    return leases.renewed(storage, f"{FOLDER}/{token}.{place}", lease_s=ABANDONED_S)


def held(storage: Storage) -> Callable[[str], bool]:
    """Returns a test of whether a `checkpoint_location` is being copied now."""
    found, oldest = storage.describe_folder(FOLDER), time.time() - 10 * leases.LEASE_S
    places = {name.partition(".")[2] for name, stat in found.items() if stat.modified > oldest}
    return lambda place: bool(places) and versions.digest(place) in places
