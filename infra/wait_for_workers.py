"""Waits while a worker of the fleet at FLEET_REDIS_URL is stopping. It is a coordinator's preStop hook."""

import json
import time
from typing import Any

import redis

from fleet.store.redis import keys
from fleet.store.redis.address import Address
from fleet.system.settings import Settings

_QUIET_LOOKS = 5
"""In a row, a second apart: the workers may only just have been signalled, or the leader may be changing."""


def a_worker_is_stopping(client: Any) -> bool:
    """Only a leader records that a worker has gone, so without one there is nothing to wait for."""
    try:
        nodes = map(json.loads, client.hvals(keys.NODES) if client.exists(keys.LEADER) else ())
    except redis.RedisError:
        return False
    return any(node["state"] == "ready" and node["info"].get("leaving") for node in nodes)


def main() -> None:
    client, quiet = Address(Settings.load().required_redis_url()).connect(), 0
    while quiet < _QUIET_LOOKS:
        time.sleep(1)
        quiet = 0 if a_worker_is_stopping(client) else quiet + 1


if __name__ == "__main__":
    main()
