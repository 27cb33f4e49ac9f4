"""What a commit costs in copies on S3 and in bytes in Redis, when something is waiting for it or its lists are long."""

import json
import re
from pathlib import Path

import pytest

import fleet
from fleet.store.redis import keys
from tests.harness import Gate, log_of, reported, run, script, start, until
from tests.workers.test_checkpoints import contents

NO_DEADLINES = """
    from workers.checkpoints import placement, snapshot_lists
    from workers.memory_snapshots import holdings
    placement._WAIT_S = placement._BRIEF_S = holdings._NAMES_WAIT_S = snapshot_lists._SILENCE_S = 3600
"""
FILES = """
    def files(count=1):
        own = {f"{RANK}/{n}": RANK for n in range(count)}
        return {**own, f"big{RANK}": str(RANK) * (1 << 20), "same": 1, "mine": min(RANK, 1) * (RANK - 1)}
"""


def expected(count=1):
    own = {f"{rank}/{n}": str(rank) for rank in range(3) for n in range(count)}
    own |= {f"big{rank}": str(rank) * (1 << 20) for rank in range(3)}
    return {**own, "same": "1", "mine": "0", ".fleet-ranks/2/mine": "1"}


@pytest.fixture
def patched(new_cluster, s3, proxy, tmp_path):
    """Starts two nodes with a patch. The fleet lists the files to which storage is asked to copy."""

    def make(patch=NO_DEADLINES, **settings):
        script(patch, tmp_path / "patch/sitecustomize.py")
        own = new_cluster(s3.prefix(), **settings)
        for name in "ab":
            own.add_worker(name, PYTHONPATH=f"{tmp_path / 'patch'}:{Path(fleet.__file__).parents[1]}")
        own.copies = []

        def rule(_, path):
            if "x-amz-copy-source" in proxy.request.headers:
                own.copies.append(re.split(r"/checkpoint_\d+/", path)[1])

        proxy.rule = rule
        return own.start()

    return make


@pytest.mark.parametrize("mode", ["SYNC", "ASYNC"], ids=["synchronous", "staging is full"])
def test_reports_that_wait_for_their_uploads_cost_no_copies(patched, mode):
    own = patched(FLEET_STAGING_MIB=1.5)
    job = run(FILES + f"    [save({{}}, files(), checkpoint_upload_mode={mode!r}) for _ in range(3)]", workers=3)
    assert [contents(checkpoint) for checkpoint in job.checkpoints()] == [expected()] * 3
    assert own.copies == [".fleet-ranks/2/mine"] * 3


def test_the_last_checkpoint_before_a_pause_costs_no_copies(patched):
    own = patched()
    source = """
    while not train.should_checkpoint_and_stop():
        train.log({}), time.sleep(0.05)
    save({}, files())
    """
    job = start(FILES + source, workers=3)
    until(lambda: all(reported(job, rank) for rank in range(3)))
    job.pause()
    until(lambda: job.status()["state"] == "paused")
    assert [contents(checkpoint) for checkpoint in job.checkpoints()] == [expected()]
    assert own.copies == [".fleet-ranks/2/mine"]


@pytest.mark.parametrize("count", [1, 150])
def test_the_commit_of_a_memory_snapshot_costs_no_copies(patched, count):
    own = patched()
    job = start(FILES + f"    save({{}}, files({count}), checkpoint_upload_mode='MEMORY'), signal.pause()", workers=3)
    until(lambda: job.status()["snapshot"])
    job.pause()
    until(lambda: job.status()["state"] == "paused")
    assert [contents(checkpoint) for checkpoint in job.checkpoints()] == [expected(count)]
    assert own.copies == [".fleet-ranks/2/mine"]


def test_a_memory_snapshot_is_committed_although_a_holders_names_never_come(patched):
    patch = """
        from workers.memory_snapshots import committing, holdings
        holdings._NAMES_WAIT_S, committing.offer_names = 0.1, lambda *_: {}
    """
    own = patched(patch)
    job = start(FILES + "    save({}, files(), checkpoint_upload_mode='MEMORY'), signal.pause()", workers=3)
    until(lambda: job.status()["snapshot"])
    job.pause()
    until(lambda: job.status()["state"] == "paused")
    assert [contents(checkpoint) for checkpoint in job.checkpoints()] == [expected()]
    assert "big2" in own.copies


@pytest.mark.parametrize("refused", [None, "PUT", "GET"])
def test_the_nodes_of_a_plain_script_exchange_long_lists_through_storage_unless_it_fails(patched, s3, proxy, refused):
    own = patched() if refused != "PUT" else patched("")
    if refused:
        status = {"PUT": 503, "GET": 403}[refused]
        proxy.rule = lambda method, path: status if method == refused and "/.ranks/node1." in path else None
    source = """
        folder = Path(os.environ["FLEET_CHECKPOINT_DIR"])
        for n in range(200):
            (folder / f"tensor-{RANK}-{n}").write_text(str(n)), (folder / f"tensor-same-{n}").write_text(str(n))
        wait_for("end")
    """
    job = start(source, workers=2, placement="STRICT_SPREAD")
    names = {f"tensor-{owner}-{n}" for owner in (0, 1, "same") for n in range(200)}
    until(lambda: any(names <= set(checkpoint["files"]) for checkpoint in job.checkpoints()))
    token = json.loads(own.redis.client.get(keys.record(job.id)))["attempts"][0]["token"]
    messages = [fields[b"d"] for _, fields in own.redis.client.xrange(keys.attempt_stream(token))]
    assert (max(map(len, messages)) > 10_000) == bool(refused)
    Gate.open("end")
    assert job.wait(100) == "succeeded", log_of(job)
    assert [key for key in s3.keys(own.storage) if "/.ranks/" in key] == []
    assert own.copies == []
