"""A fleet as a team has it: Redis with TLS and a user for each service, and a server with TLS and four users."""

import types

import pytest

import fleet
from fleet.client.direct.backend import DirectBackend
from fleet.store.redis import keys
from fleet.system.settings import Settings
from tests.harness import Cluster, until
from tests.harness.secured import SecuredRedis
from tests.harness.team import Server, add_users


@pytest.fixture(scope="session")
def _shared_team(tmp_path_factory, s3_server):
    folder = tmp_path_factory.mktemp("team")
    redis = SecuredRedis(folder / "redis").start()
    with Cluster(folder, s3_server.prefix(), redis, **s3_server.env_vars) as cluster:
        cluster.add_coordinator(FLEET_REDIS_URL=redis.url_of("coordinator"))
        for name in "ab":
            cluster.add_worker(name, FLEET_REDIS_URL=redis.url_of("worker"))
        with Server(cluster, authority=redis.authority, FLEET_REDIS_URL=redis.url_of("server")) as server:
            yield types.SimpleNamespace(cluster=cluster.ready(), server=server, tokens=add_users(cluster))


@pytest.fixture
def team(_shared_team, monkeypatch):
    """The test begins as `ada`, and `team.become(name)` changes that. It must leave the four users as they are."""
    cluster, server, tokens = _shared_team.cluster, _shared_team.server, _shared_team.tokens

    def become(name):
        server.sign_in(monkeypatch, tokens[name])

    become("ada")
    yield types.SimpleNamespace(**vars(_shared_team), become=become, runs=f"{cluster.storage}/runs")
    fleet.shutdown()
    become("root")
    for job_id in cluster.redis.client.sunion(keys.LIVE, keys.ACTIVE):
        fleet.get_job(job_id.decode()).cancel()
    until(cluster.is_idle, "the fleet to be left with no process or reservation")
    cluster.export(monkeypatch)
    monkeypatch.delenv("FLEET_URL")
    for name, node in cluster.nodes().items():
        if node["faults"] or node["closure"]:
            DirectBackend(Settings.load()).undrain(name)
    assert cluster.redis.refusals() == []
    for service in (server, *cluster.coordinators, *cluster.workers.values()):
        assert service.alive, service.output()
        assert '"exception"' not in service.output(), service.output()[-6000:]
        assert not any(token in service.output() for token in tokens.values())
