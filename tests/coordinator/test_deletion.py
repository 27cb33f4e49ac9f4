"""Fleet deletes a checkpoint only on proof that it is superseded, and never one that an accepted job needs."""

import json
import os
from pathlib import Path

import pytest
import redis
from celery import Celery

import fleet
from fleet import train
from fleet.model import layout
from fleet.model.errors import SpecError
from fleet.model.spec import JobSpec
from fleet.store.checkpoints import manifests
from fleet.store.jobs import admission
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from tests.harness import Gate, cli, log_of, run, start, until


def steps(job):
    return [checkpoint["metrics"]["step"] for checkpoint in job.checkpoints()]


@pytest.mark.parametrize("reads", [False, True])
def test_a_script_that_starts_again_is_told_so_and_the_earlier_checkpoints_stay(cluster, reads):
    source = f"""
        {reads} and train.get_checkpoint()
        for step in (10, 20, 30) if ATTEMPT == 1 else (1, 2, 3):
            save({{"step": step}}, {{"w": step}})
        ATTEMPT > 1 or os.abort()
    """
    job = run(source, keep_checkpoints=2, max_failures=1)
    assert steps(job) == [20, 30, 2, 3]
    assert "seems to have started again" in job.status()["warnings"][0]
    cli("gc", job.id, "--keep", "latest")
    assert steps(job) == [30, 3]


def test_a_script_that_replaces_its_saved_file_unread_has_not_resumed(cluster):
    source = """
        folder = Path(os.environ["FLEET_CHECKPOINT_DIR"])
        with open(folder / "model.tmp", "w") as file:
            time.sleep(0.05)  # So that its two times differ.
            file.write(str(ATTEMPT))
        os.replace(folder / "model.tmp", folder / "model.pt")
        sys.exit(0) if ATTEMPT > 1 else wait_for("die") or sys.exit(1)
    """
    job = start(source, keep_checkpoints=1, max_failures=1)
    until(job.checkpoints)
    Gate.open("die")
    assert job.wait(60) == "succeeded"
    assert [checkpoint["attempt"] for checkpoint in job.checkpoints()] == [1, 2]


def test_a_run_is_in_use_however_its_folder_is_spelled(cluster, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "alias").symlink_to(tmp_path / "runs")
    first = start("pass", workers=99, name="run", storage_path=tmp_path / "alias")
    with pytest.raises(SpecError, match=f"in use by job {first.id}"):
        start("pass", name="run", storage_path=tmp_path / "runs")


@pytest.mark.parametrize(
    ("kind", "text", "kept"),
    [
        ("folder", "edited", [1, 2]),
        ("folder", "7", [1, 2]),
        ("folder", "1", [2]),
        ("s3", "7", [1, 2]),
        ("s3", "1", [2]),
    ],
)
def test_a_checkpoint_is_kept_if_its_bytes_were_changed_after_its_commit(cluster, tmp_path, kind, text, kept):
    source = "save({'step': 1}, {'w': 1}); wait_for('go'); save({'step': 2}, {'w': 2})"
    job = start(source, keep_checkpoints=1, storage_path=tmp_path / "runs" if kind == "folder" else None)
    path = until(job.checkpoints)[0]["path"]
    root, manifest = manifests.locate(path)
    folder, committed_at = open_storage(path), root.stat(layout.manifest(manifest["id"])).modified
    until(lambda: folder.put("w", text.encode()) or folder.stat("w").modified > committed_at)
    Gate.open("go")
    assert (job.wait(60), steps(job)) == ("succeeded", kept)


@pytest.mark.parametrize("resume", [False, True])
def test_a_run_whose_only_checkpoint_was_edited_keeps_it_through_later_runs(cluster, tmp_path, resume):
    options = {"name": "run", "storage_path": tmp_path / "runs", "keep_checkpoints": 1, "resume": resume}
    source = "step = int(load('w', 0)) + {}; save({{'step': step}}, {{'w': step, 'settings': 1}})"
    trained = Path(run(source.format(1000), **options).checkpoints()[0]["path"])
    (trained / "settings").write_text("2")
    assert "is damaged" in log_of(run(source.format(1), **options))
    assert steps(run(source.format(1), **options)) == [1000, 2]
    assert (trained / "w").read_text() == "1000"


def test_a_run_that_is_continued_with_other_settings_keeps_its_result_under_its_own_job(cluster, tmp_path):
    options = {"name": "run", "storage_path": tmp_path / "runs", "keep_checkpoints": 1, "resume": True}
    source = "done = int(load('w', 0)); [save({'step': done + n}, {'w': done + n}) for n in (1, 2)]"
    first, second = (run(source, params={"lr": lr}, **options) for lr in (0.1, 0.2))
    assert (steps(first), steps(second)) == ([2], [2, 4])
    first.download("first")
    assert Path("first/checkpoint/w").read_text() == Path(first.result().checkpoint.path, "w").read_text() == "2"


def test_a_nested_score_ranks_checkpoints_and_one_with_no_score_is_kept(cluster):
    source = """
        for step, score in enumerate((1, 5, None, 2, 3)):
            save({"step": step, "eval": {"accuracy": score}}, {"w": step})
    """
    job = run(source, keep_checkpoints=1, checkpoint_score="eval/accuracy")
    assert steps(job) == [1, 2, 4]
    assert job.result().get_best_checkpoint("eval/accuracy", "max").path == job.checkpoints()[0]["path"]


def test_nothing_is_deleted_in_favour_of_a_best_checkpoint_that_has_lost_a_file(cluster, tmp_path):
    source = """
        save({"step": 1, "s": 9}, {"w": 1}), save({"step": 2, "s": 8}, {"w": 2})
        wait_for("go")
        save({"step": 3, "s": 1}, {"w": 3})
    """
    job = start(source, keep_checkpoints=1, checkpoint_score="s", storage_path=tmp_path / "runs")
    until(lambda: steps(job) == [1, 2])
    Path(job.checkpoints()[0]["path"], "w").unlink()
    Gate.open("go")
    assert job.wait(60) == "succeeded"
    assert steps(job) == [1, 2, 3]
    assert "which was to supersede it, is damaged: w is missing" in log_of(job)


def test_a_job_is_refused_if_retention_deletes_its_checkpoint_while_it_is_being_submitted(cluster, monkeypatch):
    source = "save({'step': 1}, {'w': 1}); wait_for('go'); save({'step': 2}, {'w': 2})"
    owner = start(source, keep_checkpoints=1)
    first, store = until(owner.checkpoints)[0]["path"], admission._store

    def store_slowly(*arguments):
        Gate.open("go")
        assert (owner.wait(60), steps(owner)) == ("succeeded", [2])
        store(*arguments)

    monkeypatch.setattr(admission, "_store", store_slowly)
    with pytest.raises(SpecError, match="retention has just deleted"):
        fleet.submit(["cat", f"{first}/w"])


@pytest.mark.parametrize(
    "naming", ["argument", "link", "config", "link in config", "link in params", "link on the queue"]
)
def test_neither_retention_nor_gc_deletes_a_checkpoint_that_a_waiting_job_names(cluster, tmp_path, naming):
    source = "save({'step': 1}, {'w': 1}); wait_for('go'); save({'step': 2}, {'w': 2})"
    owner = start(source, keep_checkpoints=1, storage_path=tmp_path / "runs")
    weights = Path(until(owner.checkpoints)[0]["path"], "w")
    (tmp_path / "best").symlink_to(weights.parent)
    named = tmp_path / "best/w" if "link" in naming else weights
    if "config" in naming:
        config, scaling = {"other": Path("/data/checkpoints/base"), "w": named}, train.ScalingConfig(num_workers=99)
        user = train.DataParallelTrainer(lambda _: None, train_loop_config=config, scaling_config=scaling).submit()
    elif "params" in naming:
        user = fleet.submit(["true"], params={"from": [str(named)]}, workers=99)
    elif "queue" in naming:
        with Celery(broker=cluster.redis.url) as app:
            spec = {"command": ["cat", str(named)], "workers": 99}
            sent = app.send_task("fleet.submit", args=[spec], queue="fleet", ignore_result=True).id
        until(lambda: cluster.redis.client.sismember(keys.LIVE, sent))
        user = fleet.get_job(sent)
    else:
        user = fleet.submit(["cat", f"--file={named}"], workers=99)
    Gate.open("go")
    assert owner.wait(60) == "succeeded"
    assert user.id in cli("gc", owner.id, "--yes", code=None).stdout
    assert steps(owner) == [1]


def test_a_submission_whose_reply_is_lost_keeps_its_stored_record(cluster, monkeypatch):
    client, storage = redis.Redis.from_url(cluster.redis.url), open_storage(cluster.storage)
    send = client.evalsha

    def lose_reply(*arguments):
        send(*arguments)
        raise redis.TimeoutError("Timeout reading from socket")

    monkeypatch.setattr(client, "evalsha", lose_reply)
    job_id = f"job-{os.urandom(6).hex()}"
    with pytest.raises((fleet.FleetError, redis.TimeoutError)) as caught:
        admission.submit(client, storage, job_id, JobSpec(command=["true"], workers=99))
    assert json.loads(storage.get(layout.job(job_id, "submitted.json")))["id"] == job_id
    assert storage.exists(layout.unfinished(client.get(keys.IDENTITY).decode(), job_id))
    assert f"fleet status {job_id}" in str(caught.value)
