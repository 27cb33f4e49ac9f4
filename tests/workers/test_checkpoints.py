"""Checkpoints: what is committed, what is kept, and what happens when storage misbehaves."""

import json
import os
import signal
import threading
import time
from pathlib import Path

import pytest

import fleet
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from fleet.train import Checkpoint, Result
from tests.harness import Gate, attempt, cli, log_of, pids, reported, run, script, start, until
from workers.checkpoints.placement import Backoff


def contents(checkpoint):
    with Checkpoint(checkpoint["path"]).as_directory() as folder:
        return {str(p.relative_to(folder)): p.read_text() for p in Path(folder).rglob("*") if p.is_file()}


@pytest.mark.parametrize("storage", ["s3", "folder"])
def test_a_reported_file_is_stored_once_however_many_links_lead_to_it(cluster, s3, storage):
    source = """
        folder = Path(tempfile.mkdtemp())
        (folder / "step9").mkdir(), (folder / f"step9/shard{RANK}").write_text(str(RANK))
        (folder / "latest").symlink_to("step9")
        train.report({}, train.Checkpoint.from_directory(folder))
        assert load(f"latest/shard{RANK}") == str(RANK)
        for target in ("..", "nowhere"):
            (folder / "step9/link").unlink(missing_ok=True), (folder / "step9/link").symlink_to(target)
            try:
                train.report({}, train.Checkpoint.from_directory(folder))
            except ValueError as error:
                print(error)
    """
    job = run(source, workers=2, storage_path=s3.prefix() if storage == "s3" else "runs")
    (checkpoint,) = job.checkpoints()
    assert contents(checkpoint) == {f"{name}/shard{rank}": str(rank) for name in ("step9", "latest") for rank in (0, 1)}
    if storage == "s3":
        assert open_storage(checkpoint["path"]).keys("") == ["step9/shard0", "step9/shard1"]
    else:
        assert Path(checkpoint["path"], "latest/shard1").samefile(Path(checkpoint["path"], "step9/shard1"))
    assert all(cause in log_of(job) for cause in ("a link to a folder that holds it", "nowhere, which does not exist"))


@pytest.mark.parametrize("storage", ["s3", "folder"])
def test_a_checkpoint_is_the_union_of_its_ranks_files(cluster, s3, storage):
    source = "save({}, {f'shards/{RANK} é#?.bin': RANK, 'config': RANK, 'empty': ''})"
    job = run(source, workers=3, storage_path="runs" if storage == "folder" else None)
    shards = {f"shards/{rank} é#?.bin": str(rank) for rank in range(3)}
    expected = {**shards, "config": "0", ".fleet-ranks/1/config": "1", ".fleet-ranks/2/config": "2", "empty": ""}
    assert [contents(checkpoint) for checkpoint in job.checkpoints()] == [expected]
    if storage == "s3":  # Whole at its own path, for other tools, and with nothing else left.
        prefix = job.checkpoints()[0]["path"].removeprefix("s3://fleet/")
        assert s3.keys(prefix.rpartition("/")[0]) == [f"{prefix}/{name}" for name in sorted(expected)]
    assert job.status()["warnings"] == []


def test_parts_that_do_not_line_up_are_not_committed_and_status_says_why(cluster):
    job = run("train.report({}) if RANK == 1 else None; save({}, {str(RANK): 1}); train.report({})", workers=2)
    assert [checkpoint["ranks"] for checkpoint in job.checkpoints()] == [[0]]
    assert "rank 0 contributed to earlier checkpoints but not to this one" in job.status()["warnings"][0]
    assert "fleet.train.log()" in log_of(job)


def test_a_checkpoint_whose_index_names_an_absent_shard_is_not_committed(cluster):
    job = run("save({}, {'model.index.json': json.dumps({'weight_map': {'w': 'part-2.bin'}})})")
    assert job.checkpoints() == []
    assert "part-2.bin" in job.status()["warnings"][0]


def test_one_ranks_checkpoint_commits_alone_when_it_is_complete_or_the_job_succeeds(cluster):
    job = start("RANK == 1 and save({}, {'f': 1}, complete=True); wait_for('go')", workers=2)
    assert until(job.checkpoints)[0]["ranks"] == [1]
    assert len(run("RANK == 0 and save({}, {'f': 1})", workers=2).checkpoints()) == 1


def test_retention_of_one_with_four_ranks_keeps_the_best_and_the_latest(cluster, s3):
    source = "[save({'loss': loss}, {str(RANK): loss}) for loss in (5, float('nan'), 1, 4, 3, 2)]"
    job = run(source, workers=4, keep_checkpoints=1, checkpoint_score="loss", checkpoint_order="min")
    assert [contents(c) for c in job.checkpoints()] == [dict.fromkeys("0123", loss) for loss in "12"]
    assert job.status()["warnings"] == []
    assert len(s3.keys(job.status()["path"] + "/checkpoints/")) == 8


def test_a_job_starts_from_anothers_checkpoint_which_retention_spares_meanwhile(cluster):
    owner = start(
        "save({}, {'w': 'first'}); wait_for('go'); save({}, {'w': 2}); save({}, {'w': 3})", keep_checkpoints=1
    )
    first = until(owner.checkpoints)[0]["path"]
    heir = start("train.report({'w': load('w')})", workers=4, start_from=first)
    until(lambda: "waiting for 4" in heir.status()["reason"])
    Gate.open("go")
    assert heir.result(60).metrics == {"w": "first"}


def test_a_named_run_resumes_and_refuses_a_second_at_once(cluster, s3):
    source, where = "n = int(load('n', 0)) + 1; save({'n': n}, {'n': n}); wait_for('go')", s3.prefix()
    first = start(source, name="run 1", storage_path=where)
    with pytest.raises(fleet.FleetError, match=f"in use by job {first.id}"):
        start(source, name="run 1", storage_path=where)
    Gate.open("go")
    assert first.result(60).metrics == {"n": 1}
    second = run(source, name="run 1", storage_path=where)
    assert "resumes from its latest checkpoint" in log_of(second)
    assert Result.from_path(second.result().path).metrics == {"n": 2}


@pytest.mark.parametrize("damage", ["altered", "missing", "manifest"])
def test_resume_skips_a_damaged_checkpoint_and_says_why(cluster, tmp_path, damage):
    source = """
        train.log({"from": load("shard")})
        if ATTEMPT == 1:
            save({}, {"shard": "old"}), save({}, {"shard": "new"}), signal.pause()
    """
    job = start(source, max_failures=1, storage_path=tmp_path / "runs")
    until(lambda: len(job.checkpoints()) == 2)
    newest = job.checkpoints()[1]
    if damage == "manifest":
        Path(job.status()["path"], "manifests", f"{newest['id']}.json").write_text('{"version": 1, "id')
    else:
        shard = Path(newest["path"], "shard")
        shard.write_text("bad") if damage == "altered" else shard.unlink()
    os.kill(pids(job)[0], signal.SIGKILL)
    assert job.wait(60) == "succeeded", log_of(job)
    assert reported(job)[-1] == {"from": "old"}
    assert "is damaged" in job.status()["warnings"][0]
    assert job.status()["failures"] == 1
    assert contents(job.checkpoints()[0]) == {"shard": "old"}
    assert Path(newest["path"]).exists()


def test_a_node_killed_between_shard_uploads_leaves_the_checkpoint_before(new_cluster, s3, proxy):
    own = new_cluster(s3.prefix(), FLEET_NODE_TIMEOUT_S=4).start("a", "b")
    reached, over = threading.Event(), threading.Event()

    def hold_rank_1(method, path):
        if method == "PUT" and ".1.000002" in path and "/big1?" in path and "partNumber=2" in path:
            reached.set()
            over.wait()
            return 503
        return None

    proxy.rule = hold_rank_1
    source = """
        train.log({"from": load("step")})
        if ATTEMPT == 1:
            save({}, {"step": 1}), save({}, {"step": 2, f"big{RANK}": bytes(17 << 20)}), signal.pause()
    """
    job = start(source, workers=2, placement="SPREAD")
    until(lambda: reached.is_set() and any(key.endswith("big0") for key in s3.keys(own.storage)))
    prefix = own.storage.removeprefix("s3://fleet/")
    assert s3.client.list_multipart_uploads(Bucket=s3.bucket, Prefix=prefix).get("Uploads")
    own.workers["b"].kill()
    over.set()
    job.result(100)
    assert reported(job)[-1] == {"from": "1"}
    assert "node b was lost during the upload" in log_of(job)
    assert [key for key in s3.keys(own.storage) if ".1.000002" in key] == []
    assert not s3.client.list_multipart_uploads(Bucket=s3.bucket, Prefix=prefix).get("Uploads")


def test_what_a_rank_handed_over_before_it_died_is_committed_and_restored_from_the_cache(new_cluster, s3, proxy):
    new_cluster(s3.prefix()).start("a")
    reads, died = [], threading.Event()

    def rule(method, path):
        if path.endswith("/weights"):
            died.wait() if method == "PUT" else reads.append(path)

    proxy.rule = rule
    job = start(
        "train.log({'from': load('weights')}); save({}, {'weights': 7}); ATTEMPT > 1 or os.abort()", max_failures=1
    )
    until(lambda: job.status()["reason"] == "storing its last checkpoints")
    died.set()
    assert job.wait(60) == "succeeded"
    assert {"from": "7"} in reported(job)
    assert reads == []


def test_training_goes_on_within_bounded_staging_while_s3_answers_503_for_20_seconds(new_cluster, s3, proxy):
    own = new_cluster(s3.prefix(), FLEET_STAGING_MIB=3.5).start("a")
    job = start("wait_for('go'); [save({'n': n}, {'w': str(n) * (1 << 20)}) for n in range(8)]", name="outage")
    attempt(job)
    proxy.rule, ends_at = lambda *_: 503, time.monotonic() + 20
    Gate.open("go")
    until(lambda: "503" in str(job.status()["warnings"]) and time.monotonic() > ends_at)
    assert "503" in cli("status", "outage").stdout
    assert reported(job) == [{"n": n} for n in range(3)]
    assert len(list(own.folder.glob("home/nodes/a/attempts/*/rank0/staged-*"))) == 3
    proxy.rule = lambda *_: None
    assert job.wait(100) == "succeeded"
    assert [contents(checkpoint)["w"][0] for checkpoint in job.checkpoints()] == list("01234567")


def test_a_store_that_mangles_uploads_is_caught_before_training(new_cluster, s3, proxy, monkeypatch):
    own = new_cluster(**proxy.env_vars).start("a")
    proxy.rule = lambda method, path: "mangle" if method == "GET" and "probe" in path else None
    where = s3.prefix()
    assert "returned other bytes" in cli("run", "--storage-path", where, script("pass"), code=1).stderr
    # Now only the node's way to the store is bad.
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.env_vars["AWS_ENDPOINT_URL"])
    job = run("print('trained')", "failed", storage_path=where)
    assert "returned other bytes" in job.status()["error"]["message"]
    assert "trained" not in log_of(job)
    assert own.workers["a"].alive


@pytest.mark.parametrize(("status", "cause"), [(403, "access was denied"), (500, "the server answered 500")])
def test_lasting_storage_trouble_shows_with_its_cause_and_spares_the_last_checkpoint(
    new_cluster, s3, proxy, status, cause
):
    new_cluster(s3.prefix(), FLEET_STORAGE_TIMEOUT_S=2).start("a")
    proxy.rule = lambda method, path: status if method == "PUT" and path.endswith("/second") else None
    job = run("save({}, {'first': 1}); save({}, {'second': 2})", "failed", keep_checkpoints=1)
    assert cause in job.status()["error"]["message"]
    assert cause in log_of(job)
    assert [contents(checkpoint) for checkpoint in job.checkpoints()] == [{"first": "1"}]
    source = "save({}, {'second': 2}, checkpoint_upload_mode=train.CheckpointUploadMode.SYNC); print('returned')"
    job = run(source, "failed")
    assert job.status()["error"]["type"] == "StorageError"
    assert "[rank 0] returned" not in log_of(job)


def test_a_full_disk_shows_with_its_cause_and_the_save_lands_once_there_is_room(new_cluster, tmp_path):
    """The worker's writes to the storage folder fail as they would on a full disk, while a flag exists."""
    own, full = new_cluster(), tmp_path / "full"
    script(
        f"""
        import errno, os
        real = os.fsync
        def fsync(descriptor):
            if "/storage/" in os.readlink(f"/proc/self/fd/{{descriptor}}") and os.path.exists("{full}"):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            real(descriptor)
        os.fsync = fsync
        """,
        tmp_path / "patch/sitecustomize.py",
    )
    own.add_worker("a", PYTHONPATH=tmp_path / "patch")
    own.start()
    job = start("save({}, {'w': 1}); wait_for('go'); save({}, {'w': 2})", keep_checkpoints=1)
    until(job.checkpoints)
    full.touch()
    Gate.open("go")
    until(lambda: "No space left on device" in str(job.status()["warnings"]))
    assert [contents(checkpoint) for checkpoint in job.checkpoints()] == [{"w": "1"}]
    full.unlink()
    assert job.wait(60) == "succeeded"
    assert [contents(checkpoint) for checkpoint in job.checkpoints()] == [{"w": "2"}]


def copies_made(proxy):
    """The keys to which storage is asked to copy, from now on."""
    copies = []

    def rule(method, path):
        if "x-amz-copy-source" in proxy.request.headers:
            copies.append(path.rpartition("/checkpoint_000001/")[2])

    proxy.rule = rule
    return copies


@pytest.mark.parametrize("count", [1, 150])
def test_a_commit_copies_only_the_files_whose_names_clash(new_cluster, s3, proxy, count):
    own, copies = new_cluster(s3.prefix()).start("a", "b"), copies_made(proxy)
    source = f"""
        files = {{f"{{name}}/{{n}}": name for name in (RANK, "same") for n in range({count})}}
        save({{}}, {{**files, **({{"pair": RANK}} if RANK else {{}})}})
    """
    job = run(source, workers=3)
    expected = {f"{name}/{n}": str(name) for name in (0, 1, 2, "same") for n in range(count)}
    expected |= {"pair": "1", ".fleet-ranks/2/pair": "2"}
    assert copies == [".fleet-ranks/2/pair"]
    assert [contents(checkpoint) for checkpoint in job.checkpoints()] == [expected]
    assert len(s3.keys(job.status()["path"] + "/checkpoints/")) == len(expected)
    assert "rank-library-2" in json.loads(own.redis.client.get(keys.record(job.id)))["features"]


@pytest.mark.parametrize("how", ["synchronous", "staging is full"])
def test_a_rank_that_the_others_wait_for_is_held_up_for_their_names_only_once(new_cluster, s3, tmp_path, how):
    patch = """
        from workers.checkpoints import placement
        placement._WAIT_S, placement._BRIEF_S, record = 3600, 0.2, placement.Backoff.record_wait
        def record_wait(self, answered):
            placement._BRIEF_S = 3600
            record(self, answered=answered)
        placement.Backoff.record_wait = record_wait
    """
    script(patch, tmp_path / "patch/sitecustomize.py")
    own = new_cluster(s3.prefix(), FLEET_STAGING_MIB=1.5)
    own.add_worker("a", PYTHONPATH=f"{tmp_path / 'patch'}:{Path(fleet.__file__).parents[1]}")
    own.start()
    source = f"""
        RANK == 1 or wait_for("done")
        mode = train.CheckpointUploadMode.{"SYNC" if how == "synchronous" else "ASYNC"}
        for n in range(3):
            save({{}}, {{str(RANK): str(n) * (1 << 20), "both": RANK}}, checkpoint_upload_mode=mode)
        Path(os.environ["GATES"], "done").touch()
    """
    found = [contents(checkpoint) for checkpoint in run(source, workers=2).checkpoints()]
    assert [{name: text[0] for name, text in each.items()} for each in found] == [
        {"0": n, "1": n, "both": "0", ".fleet-ranks/1/both": "1"} for n in "012"
    ]


def test_waits_in_vain_get_rarer_and_one_that_is_answered_ends_that():
    backoff, waits = Backoff(), []
    for part in range(1, 66):
        backoff.record_part()
        waits += [part] * backoff.allows_wait
        backoff.record_wait(answered=part in (60, 61))
    assert waits == [1, 10, 27, 60, 61, 62]


def test_a_long_list_of_files_stays_out_of_redis_and_each_file_takes_one_request(new_cluster, s3, proxy):
    own, requests, records = new_cluster(s3.prefix()).start("a"), [], []

    def rule(method, path):
        requests.append(path.rpartition("/")[2])
        if method == "PUT" and "/manifests/" in path:
            records.extend(own.redis.client.mget(own.redis.client.keys(keys.record("*"))))
            records.append(str(own.redis.client.xrange(keys.EVENTS)).encode())

    proxy.rule = rule
    job = run("save({}, {f'tensor{n}': n for n in range(200)})")
    assert sorted(name for name in requests if "tensor" in name) == sorted(f"tensor{n}" for n in range(200))
    assert [b"tensor" in record for record in records] == [False, False]
    assert contents(job.checkpoints()[0]) == {f"tensor{n}": str(n) for n in range(200)}


def test_a_long_list_that_names_an_absent_shard_is_not_committed(cluster):
    job = run("save({}, {f'model-{n:05d}-of-00200.bin': n for n in range(1, 190)})")
    assert job.checkpoints() == []
    assert "model-00197-of-00200.bin and 2 more, which no rank supplied" in job.status()["warnings"][0]


def test_a_new_leader_repeats_a_commit_whose_lists_are_gone(new_cluster, s3, proxy):
    own, cleaned, over = new_cluster(s3.prefix()).start("a"), threading.Event(), threading.Event()

    def hold_the_answer():
        cleaned.set()
        over.wait()

    proxy.rule = lambda method, path: hold_the_answer if method == "POST" and "delete" in path else None
    job = start("save({}, {str(n): RANK if n == 0 else n for n in range(70)})", workers=2)
    until(cleaned.is_set)
    own.coordinators[0].kill()
    over.set()
    own.add_coordinator()
    assert job.wait(100) == "succeeded", log_of(job)
    expected = {**{str(n): str(n) for n in range(70)}, ".fleet-ranks/1/0": "1"}
    assert [contents(checkpoint) for checkpoint in job.checkpoints()] == [expected]
    assert "rank-library-2" in json.loads(own.redis.client.get(keys.record(job.id)))["features"]


def test_a_large_checkpoint_makes_way_for_the_next_and_comes_back_if_that_one_fails(new_cluster, s3):
    own = new_cluster(s3.prefix()).start("a")
    source = """
        from fleet.train import session, staging

        def fail(folder):
            train.log({"staging": 1})
            wait_for("fail")
            raise ValueError

        for n in "12":
            files = {f"big{RANK}": (n + str(RANK)) * (9 << 20), "own": RANK}
            save({}, files, checkpoint_upload_mode=train.CheckpointUploadMode.SYNC)
        try:
            session.current().emit({}, staging.Draft(18 << 20, fail), report=True)
        except ValueError:
            train.log({"big": load(f"big{RANK}")[:2], "own": load("own")})
    """
    job = start(source, workers=2)
    until(lambda: len(job.checkpoints()) == 2 and all({"staging": 1} in reported(job, rank) for rank in (0, 1)))
    assert [path for path in (own.folder / "home/nodes").rglob("*") if path.lstat().st_size > 16 << 20] == []
    Gate.open("fail")
    assert job.wait(100) == "succeeded", log_of(job)
    assert [reported(job, rank)[-1] for rank in (0, 1)] == [{"big": f"2{rank}", "own": str(rank)} for rank in (0, 1)]
