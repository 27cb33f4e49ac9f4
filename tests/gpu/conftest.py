"""A fleet whose one node offers this machine's real GPUs. Without any, these tests fail, unless given --cpu-ranks."""

import pytest

import fleet
from fleet.store.redis import keys
from tests.gpu.cards import DeclaredCards, RealCards
from tests.harness import Cluster, until


def pytest_addoption(parser):
    parser.addoption("--cpu-ranks", action="store_true", help="run the GPU tests' bodies on CPUs, to check the tests")


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--cpu-ranks"):
        terminalreporter.write_line("The ranks ran on CPUs. This shows nothing about NVML, CUDA or NCCL.")


@pytest.fixture(scope="session")
def cards(pytestconfig):
    return DeclaredCards() if pytestconfig.getoption("--cpu-ranks") else RealCards()


@pytest.fixture(scope="session")
def gpu_cluster(cards, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as made:
        made.add_coordinator()
        made.add_worker("node", "--cpus", 2 * cards.count, *cards.worker_options)
        yield made.ready()


@pytest.fixture(autouse=True)
def _on_gpus(gpu_cluster, _isolated, monkeypatch):
    gpu_cluster.export(monkeypatch)
    yield
    for job_id in gpu_cluster.redis.client.smembers(keys.ACTIVE):
        fleet.get_job(job_id.decode()).cancel()
    until(gpu_cluster.is_idle, "the fleet to be left with no process or reservation")
