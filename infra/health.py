"""A container's health check: `health.py coordinator` or `health.py worker`. Exits 1 with the reason."""

import json
import socket
import sys

from fleet.client import views
from fleet.model.errors import FleetError
from fleet.store import keys
from fleet.store.address import Address
from fleet.system.settings import Settings


def problem(service: str) -> str | None:
    redis, _ = Address(Settings.load().required_redis_url()).open()
    if service == "coordinator":
        # A standby leaves no trace in Redis, so it counts as healthy while another leads.
        return None if redis.exists(keys.LEADER) else "no coordinator holds the lease"
    name = socket.gethostname()
    record = redis.hget(keys.NODES, name)
    if record is None:
        return f"node {name} has not joined"
    node = views.node(json.loads(record))
    return None if node["state"] == "ready" else f"node {name} is {node['state']}: {node['reason']}"


if __name__ == "__main__":
    try:
        sys.exit(problem(sys.argv[1]))
    except FleetError as error:
        sys.exit(str(error))
