"""`python -m benchmarks.stand_ins COUNT`: nodes that join, beat and read orders as a worker does, and run nothing."""

import asyncio
import os
import sys

from benchmarks.simulation.core import node_info
from fleet.model import codec, events, layout
from fleet.store.redis import keys
from fleet.store.redis.address import Address
from workers.node.agent import _BEAT

_PERIOD_S = 1.0


async def stand_in(number: int, count: int) -> None:
    await asyncio.sleep(3 * _PERIOD_S * number / count)  # Real nodes do not beat in step.
    info, redis = node_info(number), Address(os.environ["FLEET_REDIS_URL"]).connect_async()
    beat, incarnation, known = redis.register_script(_BEAT), info.incarnation, set()
    read = [keys.HEARTBEATS, keys.MEMBERS, keys.orders(incarnation), keys.delivered(incarnation), keys.CONFIG]
    await redis.xadd(keys.EVENTS, {"e": codec.encode_event(events.NodeJoined(info))})
    while True:
        _, orders, *_ = await beat(keys=[*read, layout.node_queue(info.name)], args=[info.name, incarnation])
        for token in set(orders[::2]) - known:
            known.add(token)
            await redis.hget(keys.PLANS, token)
        await redis.blpop([keys.orders_changed(incarnation)], _PERIOD_S)


async def main(count: int) -> None:
    await asyncio.gather(*(stand_in(number, count) for number in range(count)))


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
