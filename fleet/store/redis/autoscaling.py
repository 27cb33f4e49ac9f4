"""An autoscaler's lease on a pool, and what it publishes about that pool."""

import json
import os
from typing import Any

from fleet.store.documents import Document
from fleet.store.redis import keys

LEASE_S = 10.0
_KEPT_S = 24 * 3600
"""A pool whose autoscaler has been silent for this long is an ordinary pool again."""

_EXTEND = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return 1
"""


class Lease:
    """One term's lease. Once it is lost, even with the rest of Redis, it is never held again."""

    def __init__(self, redis: Any, pool: str) -> None:
        self._redis, self._key, self._token = redis, keys.autoscaler(pool), os.urandom(8).hex()

    def take(self) -> bool:
        return bool(self._redis.set(self._key, self._token, nx=True, px=int(LEASE_S * 1000)))

    def extend(self) -> bool:
        return bool(self._redis.eval(_EXTEND, 1, self._key, self._token, int(LEASE_S * 1000)))

    def release(self) -> None:
        self._redis.eval(_EXTEND, 1, self._key, self._token, 0)


def publish(redis: Any, pool: str, capacity: bytes) -> None:
    """`capacity` is an encoded `PoolCapacity`."""
    redis.pipeline().sadd(keys.POOLS, pool).set(keys.capacity(pool), capacity, ex=_KEPT_S).execute()


def capacity(redis: Any, pool: str) -> Document | None:
    """The pool's `PoolCapacity`, and whether an autoscaler `is_running` for it."""
    data, is_running = redis.pipeline().get(keys.capacity(pool)).exists(keys.autoscaler(pool)).execute()
    return {**json.loads(data), "is_running": bool(is_running)} if data else None
