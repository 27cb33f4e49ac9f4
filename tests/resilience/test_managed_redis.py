"""A provider swaps its primary and its replica behind one address, and closes no connection."""

import contextlib

from tests.harness import Gate, Redis, attempt, run, start, until
from tests.harness.endpoint import Endpoint


def test_a_fleet_follows_its_primary_endpoint_to_another_server(new_cluster, tmp_path):
    with contextlib.ExitStack() as stack:
        old = Redis(tmp_path / "old", "--repl-diskless-sync-delay", 0).start()
        new = Redis(tmp_path / "new", "--replicaof", "127.0.0.1", old.port).start()
        endpoint = stack.enter_context(Endpoint(old))
        for close in (old.kill, new.kill, endpoint.shutdown):
            stack.callback(close)
        own = new_cluster(redis=old, FLEET_REDIS_URL=endpoint.url, FLEET_NODE_TIMEOUT_S=60).start("a")
        job = start("wait_for('swapped'); save({}, {'w': 1})")
        attempt(job)
        until(lambda: new.client.info("replication")["master_link_status"] == "up")

        old.client.execute_command("FAILOVER")
        until(lambda: new.client.info("replication")["role"] == "master")
        endpoint.primary = own.redis = new
        Gate.open("swapped")
        assert (job.wait(90), len(job.status()["attempts"]), len(job.checkpoints())) == ("succeeded", 1, 1)
        run("pass")
