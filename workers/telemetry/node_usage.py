"""Publishes what the node's CPUs, memory and GPUs are doing, for the dashboard. The coordinator never reads it."""

import asyncio
import json
import time

import redis
import structlog

from fleet.store.redis import keys
from workers.node import hardware
from workers.node.context import Node
from workers.telemetry import usage

log = structlog.get_logger()

_EVERY_S = 5.0
_AFTER_REFUSAL_S = 60.0
_LIFETIME_S = 20
"""A node that is gone, or whose NVML hangs, soon has no figures in place of old ones."""


class _Meter:
    """Its calls block."""

    def __init__(self, cards: list[str]) -> None:
        self._cards = cards
        self._read_at, self._cpu_s = time.monotonic(), hardware.cpu_seconds()

    def read(self) -> dict[str, object]:
        """The CPUs' figure is the mean since the last reading."""
        now, cpu_s = time.monotonic(), hardware.cpu_seconds()
        busy = max(0.0, cpu_s - self._cpu_s) / (now - self._read_at)
        self._read_at, self._cpu_s = now, cpu_s
        return {
            "cpus": round(busy, 2),
            "cpu_capacity": hardware.find_cpus(),
            "memory": hardware.used_memory(),
            "memory_capacity": hardware.find_memory(),
            "gpus": usage.gpus(self._cards),
        }


async def publish(node: Node) -> None:
    meter = await node.in_thread(lambda: _Meter(node.info.gpus))
    has_warned = False
    while True:
        await asyncio.sleep(_EVERY_S)
        try:
            sample = json.dumps(await node.in_thread(meter.read))
            await node.redis.set(keys.node_usage(node.name), sample, ex=_LIFETIME_S)
        except redis.exceptions.NoPermissionError:
            if not has_warned:
                log.warning("Redis refuses this node's measured use; write its users again with this release's acl.sh")
            has_warned = True
            await asyncio.sleep(_AFTER_REFUSAL_S)
        except (redis.RedisError, OSError):
            continue  # The heartbeat reports an outage.
