import os

import pytest

import fleet
from fleet.store.redis import keys
from tests.harness import Cluster, until
from tests.harness.images import PROGRAMS, Image, Registry


@pytest.fixture(scope="session", autouse=True)
def _programs():
    assert (PROGRAMS / "apptainer").exists(), "`make test-environments` installs Apptainer and micromamba"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{PROGRAMS}")
        yield


@pytest.fixture(scope="session")
def datasets(tmp_path_factory):
    """The nodes of `nodes` allow mounts from here, and only read-only ones from its folder `frozen`."""
    return tmp_path_factory.mktemp("datasets")


@pytest.fixture(scope="session")
def _shared_nodes(tmp_path_factory, datasets, _programs):
    (datasets / "frozen").mkdir()
    allowed = f"{datasets},{datasets}/frozen:ro"
    with Cluster(tmp_path_factory.mktemp("nodes"), FLEET_ALLOWED_MOUNTS=allowed) as shared:
        shared.add_coordinator()
        for name in "ab":
            shared.add_worker(name, "--label", f"name={name}", SET_BY_THE_WORKER="worker", PASSED_ON="worker")
        yield shared.ready()


@pytest.fixture
def nodes(_shared_nodes, monkeypatch):
    """A fleet that tests share: nodes `a` and `b`, each with the label `name`."""
    _shared_nodes.export(monkeypatch)
    yield _shared_nodes
    for job_id in _shared_nodes.redis.client.sunion(keys.LIVE, keys.ACTIVE):
        fleet.get_job(job_id.decode()).cancel()
    until(lambda: not _shared_nodes.redis.client.exists(keys.ACTIVE), "the jobs to end")
    assert '"exception"' not in _shared_nodes.logs(), _shared_nodes.logs()


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    server = Registry(tmp_path_factory.mktemp("registry") / "public")
    try:
        yield server.start()
    finally:
        server.kill()


@pytest.fixture(scope="session")
def shell_image(tmp_path_factory, registry):
    """The reference of an image that has no Python."""
    variables = {"SET_BY_THE_WORKER": "image", "ODD": "a b $HOME `id` 'c'", "SET_BY_THE_JOB": "image"}
    files = {"usr/bin/greet": "#!/bin/sh\necho hello from the image\n"}
    return registry.push(
        "shell:1", Image(tmp_path_factory.mktemp("images") / "shell", files=files, variables=variables)
    )


@pytest.fixture(scope="session")
def torch_image(tmp_path_factory, registry):
    """The reference of an image that has Python and torch, and nothing of Fleet's."""
    files = {"app/main.py": "import beside; print('found', beside.NAME)", "app/beside.py": "NAME = 'its neighbour'"}
    image = Image(tmp_path_factory.mktemp("images") / "torch", files=files, python=True)
    reference = registry.push("torch:1", image)
    for blob in image.blobs.values():
        blob.unlink()
    return reference
