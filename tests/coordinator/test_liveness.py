"""A node's silence is counted afresh each time that it joins."""

import time

from fleet.coordinator.liveness import Liveness
from fleet.store.redis import keys
from tests.core.harness import Core


def test_a_node_that_joins_again_at_once_with_the_same_count_of_beats_is_not_lost_again(new_cluster):
    redis, core = new_cluster().redis.client, Core()
    core.node("a"), redis.hset(keys.HEARTBEATS, "a.1", 5)
    liveness = Liveness(redis, timeout_s=0.05, period_s=0.01)
    while not liveness.lost(core.state):
        time.sleep(0.01)
    assert liveness.lost(core.state) == []
