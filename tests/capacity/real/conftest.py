import pytest

from tests.capacity.real.slurm import Slurm


@pytest.fixture(scope="module")
def _slurm():
    with Slurm() as made:
        yield made


@pytest.fixture
def slurm(_slurm, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(_slurm.conf))
    yield _slurm
    _slurm.clear()
