import asyncio
import types

import pytest
import redis.asyncio

from fleet.model.errors import UnavailableError
from fleet.store.redis.address import Address
from tests.harness.processes import free_port
from workers.node.agent import Agent


def test_a_worker_that_loses_redis_as_it_claims_its_name_says_so(tmp_path):
    async def claim():
        address = Address(f"redis://127.0.0.1:{free_port()}/0")
        node = types.SimpleNamespace(name="a", folder=tmp_path, redis=address.connect_async(), redis_address=address)
        await Agent.claim_name(types.SimpleNamespace(node=node))

    with pytest.raises(UnavailableError, match="cannot reach Redis"):
        asyncio.run(claim())


def test_a_worker_waits_out_a_slow_first_answer(new_cluster, tmp_path):
    server = new_cluster().redis

    async def claim():
        client, info = (
            redis.asyncio.from_url(server.url, socket_timeout=0.5, retry=None),
            types.SimpleNamespace(incarnation="1"),
        )
        node = types.SimpleNamespace(
            name="a", folder=tmp_path, redis=client, redis_address=Address(server.url), info=info
        )
        server.client.client_pause(1200)
        await Agent.claim_name(types.SimpleNamespace(node=node))
        await client.aclose()

    asyncio.run(claim())
    assert (tmp_path / "incarnation").read_text() == "1"
