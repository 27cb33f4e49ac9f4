"""Lets a job wait for nodes that an autoscaler can start, where it would otherwise fail for want of them."""

from dataclasses import replace
from typing import Any

from fleet.core.scheduler.fitting import Demand
from fleet.core.scheduler.node_groups import could_ever_hold
from fleet.model import codec
from fleet.model.errors import blaming
from fleet.model.jobs import Job
from fleet.model.nodes import Node
from fleet.model.pool_capacity import PoolCapacity
from fleet.store.redis import keys


def let_wait(redis: Any, job: Job) -> None:
    """The core judges by the present nodes. A sweep would fail as soon as the first of its trials' nodes had joined."""
    spec = job.spec
    if spec is None or (spec.if_unplaceable or ("fail" if spec.sweep else "wait")) == "wait":
        return
    try:
        capacity = codec.decode(PoolCapacity, redis.get(keys.capacity(spec.pool)) or b"")
    except ValueError:
        return
    with blaming(job.id):
        demands = list(map(Demand, spec.sweep.gangs if spec.sweep else [spec]))
        count = min(capacity.max_nodes, max((each.min_ranks + len(each.helpers) for each in demands), default=0))
        nodes = [Node(replace(capacity.node, name=str(number))) for number in range(count)]
        if all(could_ever_hold(nodes, spec.pool, demand) for demand in demands):
            job.spec = spec.model_copy(update={"if_unplaceable": "wait"})
