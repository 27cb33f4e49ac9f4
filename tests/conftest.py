"""Fixtures. Every test runs in an empty folder, with no way to reach any fleet or cloud but its own."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import cloudpickle
import pytest

import fleet
from fleet.client import connection
from fleet.local.local_fleet import LocalFleet
from fleet.model import credentials
from fleet.store.redis import keys
from fleet.system.settings import Settings
from tests.harness import S3, Cluster, until
from tests.harness.proxy import Proxy
from tests.harness.servers import AWS

ROOT = Path(__file__).parents[1]

for _name in [name for name in os.environ if name.startswith(("FLEET_", "AWS_", "CELERY_"))]:
    del os.environ[_name]
for _name in credentials.on_request(os.environ):  # Workers would name them in every job's log.
    del os.environ[_name]
os.environ.update(AWS, AWS_ENDPOINT_URL="http://127.0.0.1:9", AWS_CONFIG_FILE=os.devnull)
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), str(ROOT / ".tools/bin"), os.environ["PATH"]])
signal.signal(signal.SIGINT, signal.default_int_handler)  # Children would inherit a background shell's SIG_IGN.


@pytest.fixture(autouse=True)
def _isolated(request, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("FLEET_HOME", str(tmp_path / "home"))
    local = LocalFleet(Settings.load())
    # The nodes do not have the tests, so training functions must carry what they use from them.
    cloudpickle.register_pickle_by_value(request.module)
    yield
    fleet.shutdown()
    local.stop()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    server = S3(tmp_path_factory.mktemp("s3"))
    try:
        yield server.start()
    finally:
        server.kill()


@pytest.fixture
def s3(s3_server, monkeypatch):
    _export(monkeypatch, s3_server.env_vars)
    return s3_server


@pytest.fixture
def proxy(s3_server, monkeypatch):
    with contextlib.closing(Proxy(s3_server)) as made:
        _export(monkeypatch, made.env_vars)
        yield made


@pytest.fixture(scope="session")
def _shared_cluster(tmp_path_factory, s3_server):
    with Cluster(tmp_path_factory.mktemp("cluster"), s3_server.prefix(), **s3_server.env_vars) as shared:
        shared.add_coordinator()
        shared.add_worker("a", "--label", "zone=east", "--resource", "licence=1")
        shared.add_worker("b", "--label", "zone=west")
        yield shared.ready()


@pytest.fixture
def cluster(_shared_cluster, monkeypatch):
    """A warm fleet on S3 that tests share, and must not harm: nodes `a` and `b`, with two CPUs each."""
    shared = _shared_cluster
    shared.export(monkeypatch)
    yield shared
    shared.export(monkeypatch)
    fleet.shutdown()
    for job_id in shared.redis.client.sunion(keys.LIVE, keys.ACTIVE):
        fleet.get_job(job_id.decode()).cancel()
    until(shared.is_idle, "the fleet to be left with no process or reservation")
    for name, node in shared.nodes().items():
        if node["faults"] or node["closure"]:  # Tests that fail once on purpose must not add up to a quarantine.
            connection.current().undrain(name)
    for service in (*shared.coordinators, *shared.workers.values()):
        assert service.alive, service.output()
        assert '"exception"' not in service.output(), service.output()[-6000:]


@pytest.fixture
def new_cluster(tmp_path, monkeypatch):
    """Makes a fleet of the test's own, to break, and points clients at it. It has only its Redis at first."""
    made = []
    with contextlib.ExitStack() as stack:

        def make(storage=None, **options):
            made.append(stack.enter_context(Cluster(tmp_path / f"fleet{len(made)}", storage, **options)))
            made[-1].export(monkeypatch)
            return made[-1]

        yield make
        for own in made:
            print(own.logs())
            assert "a background task failed" not in own.logs()


def _export(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
