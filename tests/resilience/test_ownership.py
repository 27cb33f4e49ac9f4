"""One fleet owns a storage, and the local fleet stops without losing work."""

import os
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fleet
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from tests.harness import Gate, cli, gone, log_of, pids, start, until
from tests.harness.servers import PASSWORD


def without_redis(**variables):
    return {**{name: value for name, value in os.environ.items() if name != "FLEET_REDIS_URL"}, **variables}


def test_a_second_fleet_is_refused_until_it_takes_over_and_the_first_then_stops(new_cluster, tmp_path):
    first = new_cluster(FLEET_HEALTH_EVERY_S=0.5).start("a")
    job = start("save({'from': load('n')}, {'n': ATTEMPT}); wait_for('end')")
    until(job.checkpoints)
    ranks, finished = pids(job), start("pass", cpus_per_worker=0)
    assert finished.wait(60) == "succeeded"
    second = new_cluster(first.storage)
    laptop = without_redis(FLEET_HOME=str(tmp_path / "laptop"))
    try:
        attempts = [
            (["recover"], laptop),
            (["submit", "--", "true"], laptop),
            (["recover"], None),
            (["coordinator"], None),
            (["gc"], laptop),
            (["gc"], None),
            (["rm", finished.id], None),
        ]
        for command, env in attempts:
            said = cli(*command, env=env, code=1).stderr
            assert f"host {socket.gethostname()}, Redis redis://127.0.0.1:{first.redis.port}/0, last seen 20" in said
            assert PASSWORD not in said
    finally:
        cli("down", env=laptop)
    assert "belongs to another fleet" in cli("doctor", "--timeout", "2", code=1).stdout
    assert job.id in cli("recover", "--take-over", "--dry-run").stdout
    assert len(os.listdir(Path(first.storage, "owners"))) == 1
    assert not second.redis.client.exists(keys.record(job.id))

    assert job.id in cli("recover", "--take-over").stdout
    until(lambda: all(map(gone, ranks)) and not first.coordinators[0].alive, "the first fleet to give way")
    assert f"127.0.0.1:{second.redis.port}" in first.coordinators[0].output()
    assert f"127.0.0.1:{second.redis.port}" in cli("coordinator", env={**os.environ, **first.env}, code=1).stderr
    second.add_coordinator()
    second.add_worker("b")
    Gate.open("end")
    assert fleet.get_job(job.id).result(100).metrics == {"from": "1"}


def test_of_fleets_that_claim_a_storage_at_once_one_wins(tmp_path):
    from fleet.store import ownership

    def claims(storage, number):
        try:
            ownership.claim(storage, ownership.Claimant(f"fleet{number}", f"redis://host{number}"))
        except fleet.FleetError:
            return False
        return True

    for turn in range(5):
        storage = open_storage(str(tmp_path / f"storage{turn}"))
        with ThreadPoolExecutor(4) as pool:
            won = list(pool.map(claims, [storage] * 4, range(4)))
        assert sum(won) == 1
        assert ownership.owner(storage)["fleet"] == f"fleet{won.index(True)}"


def test_a_local_fleet_keeps_its_storage_when_it_is_moved_or_loses_redis_and_its_ranks_can_submit(tmp_path):
    job = start("import fleet; print(fleet.submit('true', cpus_per_worker=0).wait(100))")
    assert job.wait(100) == "succeeded"
    assert list(job.logs(0)) == ["[rank 0] succeeded"]
    fleet.shutdown()
    cli("down")
    shutil.move(os.environ["FLEET_HOME"], tmp_path / "moved")
    shutil.rmtree(tmp_path / "moved/local")
    assert "listed again" in cli("recover", env={**os.environ, "FLEET_HOME": str(tmp_path / "moved")}).stdout


def test_a_copy_of_a_running_local_fleet_is_refused_the_storage_that_they_would_share(monkeypatch, tmp_path):
    monkeypatch.setenv("FLEET_STORAGE", str(tmp_path / "shared"))
    fleet.init()
    shutil.copytree(Path(os.environ["FLEET_HOME"], "local/redis"), tmp_path / "copy/local/redis")
    copy = {**os.environ, "FLEET_HOME": str(tmp_path / "copy")}
    assert f"the local fleet of {os.environ['FLEET_HOME']}" in cli("recover", env=copy, code=1).stderr
    cli("down")
    cli("recover", env=copy)


def test_down_waits_for_an_upload_that_keeps_moving_and_for_its_commit(monkeypatch, proxy, s3_server):
    monkeypatch.setenv("FLEET_STORAGE", s3_server.prefix())
    monkeypatch.setenv("FLEET_DRAIN_S", "3")
    source = """
        while not train.should_checkpoint_and_stop():
            Path(os.environ["GATES"], "training").touch()
            time.sleep(0.05)
        save({"saved": True}, {f"shard{number}": number for number in range(32)})
    """
    job = start(source)
    until((Gate.folder() / "training").exists)
    # Longer in all than a silent worker is given, with a file stored every second.
    proxy.rule = one_a_second(lambda method, path: method == "PUT" and ("/shard" in path or "/manifests/" in path))
    cli("down")
    assert [checkpoint["metrics"] for checkpoint in job.checkpoints()] == [{"saved": True}], log_of(job)


def one_a_second(matches):
    turn = threading.Lock()

    def rule(method, path):
        if matches(method, path):
            with turn:
                time.sleep(1)

    return rule
