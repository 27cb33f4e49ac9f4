"""A sweep's driver waits out any outage of Redis or storage."""

import time
from collections.abc import Callable
from typing import TypeVar

import redis

from fleet.model.errors import StorageError

T = TypeVar("T")


def persistently(action: Callable[[], T]) -> T:
    while True:
        try:
            return action()
        except (redis.RedisError, StorageError) as error:
            if isinstance(error, StorageError) and not error.transient:
                raise
        time.sleep(0.25)
