"""`python -m tests.resilience.stand_in_ranks FOLDER NODES RANKS`: nodes in the pool `big`, whose ranks run no program.

Each rank reports one checkpoint, which the worker's own code uploads and announces, and then exits.
"""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fleet.model import codec, events, features, layout, resources
from fleet.model.attempts import Order
from fleet.model.jobs import Plan
from fleet.model.nodes import NodeInfo
from fleet.store.redis import keys
from fleet.store.redis.address import Address
from fleet.system.settings import Settings
from workers.attempt.context import AttemptContext
from workers.checkpoints import placement
from workers.checkpoints.staged_files import StagedFiles
from workers.checkpoints.staging import StagingBudget
from workers.checkpoints.uploads import Uploads
from workers.node.agent import _BEAT
from workers.node.cache import Cache
from workers.node.context import Node
from workers.node.redis_writer import RedisWriter

_THREADS = ThreadPoolExecutor(48)


def files_of(rank):
    """Rank 0's config is different from rank 1's, and the same as rank 2's."""
    return {f"shard{rank}": str(rank), **({"config": str(rank % 2)} if rank < 3 else {})}


class StandIn(Node):
    def __init__(self, folder, name, cpus):
        self.settings, self.name, self.folder = Settings.load(), name, folder / name
        self.folder.mkdir(parents=True)
        offered = resources.to_units({"CPU": cpus})
        self.info = NodeInfo(name, f"{name}.1", "127.0.0.1", offered, [], pool="big", features=list(features.ALL))
        self.redis = Address(os.environ["FLEET_REDIS_URL"]).connect_async()
        self.writer = RedisWriter(self.redis, self.info.incarnation, self.folder, 1 << 20)
        self.cache, self.staging = Cache(self.folder / "cache", 1 << 20, 0), StagingBudget(1 << 20)
        self.loop, self._threads, self._tasks = asyncio.get_running_loop(), _THREADS, set()

    async def serve(self):
        self.start(self.writer.run())
        self.announce()
        beat, incarnation, uploads = self.redis.register_script(_BEAT), self.info.incarnation, []
        read = [keys.HEARTBEATS, keys.MEMBERS, keys.orders(incarnation), keys.delivered(incarnation), keys.CONFIG]
        while True:
            _, orders, *_ = await beat(keys=[*read, layout.node_queue(self.name)], args=[self.name, incarnation])
            if orders and not uploads:
                plan = codec.decode(Plan, await self.redis.hget(keys.PLANS, orders[0]))
                ctx = AttemptContext(self, plan, lambda failure, rank=None: sys.exit(failure.message))
                uploads = [await report(ctx, rank) for rank in ctx.ranks]
            for each in uploads if orders else ():
                each.apply_order(codec.decode(Order, orders[1]))
            await self.redis.blpop([keys.orders_changed(incarnation)], 2)


async def report(ctx, rank):
    uploads, staged = Uploads(ctx, rank), ctx.folder / str(rank)
    ctx.send(events.RankClaimed(*ctx.ids, rank, 1))
    await uploads.reserve(1)
    staged.mkdir(parents=True)
    for name, content in files_of(rank).items():
        (staged / name).write_text(content)
    uploads.add(StagedFiles(staged), 1, 1, "{}", None, "shared")

    async def end():
        await uploads.finished()
        ctx.send(events.RankExited(*ctx.ids, rank, 1, 0))

    ctx.start(end())
    return uploads


async def main(folder, nodes, ranks):
    placement._WAIT_S = 600  # One process does the work of every node, so it is far slower than they would be.
    await asyncio.gather(*(StandIn(Path(folder), f"big{n}", int(ranks)).serve() for n in range(int(nodes))))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
