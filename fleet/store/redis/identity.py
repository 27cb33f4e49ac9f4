"""The fleet's id, which lasts as long as its Redis keeps its data."""

import os
from typing import Any

from fleet.store.redis import keys


def fleet_id(redis: Any) -> str:
    """Returns the id, and creates it first if this Redis has none."""
    _, stored = redis.pipeline().setnx(keys.IDENTITY, os.urandom(8).hex()).get(keys.IDENTITY).execute()
    return str(stored.decode())
