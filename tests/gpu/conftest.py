"""A fleet whose one node offers this machine's real GPUs. Without any, these tests fail."""

import pynvml
import pytest
import torch

import fleet
from fleet.store import keys
from tests.harness import Cluster, until
from workers import hardware


@pytest.fixture(scope="session")
def cards():
    """NVML's handles, in the order in which the worker offers them."""
    found = hardware.find_gpus(None)
    assert found, "NVML finds no GPU here; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    assert torch.version.cuda, f"torch {torch.__version__} was built without CUDA"
    pynvml.nvmlInit()
    yield [hardware.handle_of(card) for card in found]
    pynvml.nvmlShutdown()


@pytest.fixture(scope="session")
def _gpu_cluster(cards, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as made:
        made.add_coordinator()
        made.add_worker("node", "--cpus", 2 * len(cards))
        yield made.ready()


@pytest.fixture(autouse=True)
def _on_gpus(_gpu_cluster, _isolated, monkeypatch):
    for name, value in _gpu_cluster.env.items():
        monkeypatch.setenv(name, value)
    yield
    for job_id in _gpu_cluster.redis.client.smembers(keys.ACTIVE):
        fleet.get_job(job_id.decode()).cancel()
    until(_gpu_cluster.is_idle, "the fleet to be left with no process or reservation")
