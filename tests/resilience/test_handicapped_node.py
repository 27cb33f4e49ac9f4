"""Node `a` has a 24 MiB disk, an empty mount point, and a way to S3 that a test can break. Node `b` is sound."""

import contextlib
import os
from pathlib import Path

import pytest

from fleet.client import connection
from fleet.train import Checkpoint
from tests.harness import Cluster, Gate, log_of, reported, start, until
from tests.harness.proxy import Proxy

HANDICAP = 'mount -t tmpfs -o size=24m none "$FLEET_HOME" && mount -t tmpfs none "$0" && exec "$@"'


@pytest.fixture(scope="module")
def _two_nodes(tmp_path_factory, s3_server):
    folder = tmp_path_factory.mktemp("nodes")
    for name in ("shared", "small"):
        (folder / name).mkdir()
    settings = {"FLEET_MIN_FREE_DISK_MIB": 1, "FLEET_STORAGE_TIMEOUT_S": 3, **s3_server.env_vars}
    with contextlib.closing(Proxy(s3_server)) as proxy, Cluster(folder, s3_server.prefix(), **settings) as own:
        own.proxy, own.shared = proxy, folder / "shared"
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        wrapper = ["unshare", *user, "--mount", "sh", "-c", HANDICAP, own.shared]
        own.add_worker("a", wrapper=wrapper, FLEET_HOME=folder / "small", **proxy.env_vars)
        yield own.start("b")


@pytest.fixture
def own(_two_nodes, monkeypatch):
    """An idle fleet's first node by name gets each job first."""
    _two_nodes.export(monkeypatch)
    yield _two_nodes
    _two_nodes.proxy.rule = lambda *_: None
    until(_two_nodes.is_idle)
    for name in "ab":
        connection.current().undrain(name)


def nodes(job):
    assert (job.wait(120), job.status()["failures"]) == ("succeeded", 0), log_of(job)
    return "".join(attempt["nodes"][0] for attempt in job.status()["attempts"])


def test_a_scripts_last_save_is_kept_although_the_disk_has_no_room_for_a_copy(own):
    job = start("Path(os.environ['FLEET_CHECKPOINT_DIR'], 'model.pt').write_bytes(os.urandom(14 << 20))")
    assert nodes(job) == "a"
    assert "model.pt" in job.checkpoints()[-1]["files"]


def test_a_script_whose_own_write_finds_the_nodes_disk_full_moves_for_free(own):
    assert nodes(start("Path('scratch.bin').write_bytes(bytes(30 << 20)); os.remove('scratch.bin')")) == "ab"
    until(lambda: not own.nodes()["a"]["info"]["ailment"])


def test_a_job_does_not_start_from_an_empty_mount_point(own):
    (own.shared / "weights").write_text("pretrained")
    job = start("train.log({'from': load('weights')})", start_from=own.shared)
    assert (nodes(job), reported(job)) == ("ab", [{"from": "pretrained"}])


def test_one_garbled_download_does_not_make_a_checkpoint_damaged(own):
    maker = start("save({}, {'step': 123})")
    assert nodes(maker) == "a"
    verdicts = ["mangle"]
    own.proxy.rule = lambda method, path: verdicts.pop() if verdicts and path.endswith("/step") else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", own.proxy.env_vars["AWS_ENDPOINT_URL"])
        folder = Checkpoint(maker.checkpoints()[0]["path"]).to_directory()
    assert (Path(folder, "step").read_text(), verdicts) == ("123", [])


def test_a_job_leaves_a_node_that_is_cut_off_from_storage(own):
    own.proxy.rule = lambda *_: 503
    assert nodes(start("save({}, {'w': 1})")) == "ab"


def test_a_job_leaves_a_node_whose_access_to_storage_lapses(own):
    job = start("train.log({'up': 1}); wait_for('go'); save({}, {'w': 1}); ATTEMPT > 1 or signal.pause()")
    until(lambda: reported(job))
    own.proxy.rule = lambda *_: 403
    Gate.open("go")
    assert (nodes(job), len(job.checkpoints())) == ("ab", 1)
