"""A node frees what it has of a snapshot, even if Python's own garbage collector never runs again."""

import asyncio
import gc
import threading
import types

from fleet.store.objects import transfers
from workers.memory_snapshots import copying, holdings


def test_a_copy_that_is_called_off_leaves_no_files(tmp_path, monkeypatch):
    began, called_off = threading.Event(), threading.Event()

    def copy_part(client, share, rank, staged, take):
        began.set(), called_off.wait()
        transfers.in_parallel(lambda _: transfers.raise_if_cancelled(), ["one file", "another"])

    async def scenario():
        loop, settings = asyncio.get_running_loop(), types.SimpleNamespace(node_timeout_s=5)
        node = types.SimpleNamespace(folder=tmp_path, loop=loop, settings=settings, start=loop.create_task)
        node.in_thread = lambda action: loop.run_in_executor(None, action)
        held, share = holdings.Holdings(node, None), types.SimpleNamespace(snapshot_id="s", ranks=(1,))
        held.apply_orders({"job": types.SimpleNamespace(key="k", copies=[share], upload=None)}, [])
        await node.in_thread(began.wait)
        held.apply_orders({}, [])
        await asyncio.sleep(0)
        called_off.set()
        async with asyncio.timeout(30):
            while list(tmp_path.glob("snapshots/*")):
                held.apply_orders({}, [])  # As at each heartbeat.
                await asyncio.sleep(0.01)

    monkeypatch.setattr(copying, "copy_part", copy_part)
    monkeypatch.setattr(holdings.Holdings, "_listen", lambda self: None)
    gc.disable()
    try:
        asyncio.run(scenario())
    finally:
        gc.enable()
