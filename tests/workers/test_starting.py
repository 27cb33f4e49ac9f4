import asyncio
import types

import pytest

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
