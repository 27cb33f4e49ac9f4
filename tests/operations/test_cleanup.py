"""`fleet gc` and `fleet rm` delete what they say, and nothing else."""

import errno
import json
import os
import pty
import shutil
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fleet
from fleet import data, train, tune
from fleet.admin.gc import leftovers, removal
from fleet.admin.gc.catalog import JobCatalog
from fleet.client import connection
from fleet.model import layout
from fleet.model.errors import JobNotFoundError, SpecError
from fleet.model.spec import parse_spec
from fleet.store.checkpoints import deletion_notices
from fleet.store.jobs import admission, recovery
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from fleet.system import files
from tests.harness import Cluster, Gate, cli, log_of, run, script, start, until

SAVES = """
print("hello")
Path("out.txt").write_text("made")
for score in (1, 5, 2):
    save({"score": score}, {"weights": bytes(1000)})
"""


@pytest.fixture(scope="module")
def _on_a_folder(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cleanup")) as made:
        yield made.start("a")


@pytest.fixture
def folder(_on_a_folder, monkeypatch):
    _on_a_folder.export(monkeypatch)
    return _on_a_folder


@pytest.fixture(params=["folder", "cluster"])
def either(request):
    """A fleet on a folder, and one on S3."""
    return request.getfixturevalue(request.param)


def own_storage(fleet_under_test, tmp_path):
    url = fleet_under_test.storage
    return f"{url}-own/{os.urandom(4).hex()}" if "://" in url else str(tmp_path / "own")


def finished(source=SAVES, **options):
    job = run(source, **options)
    job.result()  # Waits until it is in storage.
    return job


def command(*arguments, code=0):
    return json.loads(cli(*arguments, "--json", code=code).stdout)


def outcomes(report):
    return [item["outcome"] for item in report["items"]]


def catalog():
    current = connection.current()
    return JobCatalog(current.redis(), current.storage())


def carried_out(plan):
    plan.execute()
    return [(item.kind, item.outcome) for item in plan.items]


def gc(*ids, keep=()):
    return removal.checkpoints(found := catalog(), found.named(ids), keep)


def rm(*ids):
    return removal.jobs(found := catalog(), found.named(ids))


def traces_of(fleet_under_test, text):
    stored = [key for key in open_storage(fleet_under_test.storage).keys("") if text in key]
    redis = fleet_under_test.redis.client
    members = [*redis.keys(), *redis.zrange(keys.JOBS, 0, -1), *redis.zrange(keys.ARCHIVED, 0, -1)]
    members += [*redis.hkeys(keys.UNARCHIVED), *redis.hkeys(keys.UNCOMPACTED)]
    return stored + [name for name in members if text.encode() in name]


def test_one_command_removes_several_jobs_checkpoints_and_leaves_their_logs_and_metrics(either):
    first, second, other = (finished(checkpoint_score="score") for _ in range(3))
    storage = open_storage(either.storage)
    before = [(log_of(job), job.metrics()) for job in (first, second)], storage.keys(layout.job(first.id))

    said = command("gc", first.id, second.id, "--dry-run")
    assert (said["bytes"], outcomes(said)) == (6000, ["removed"] * 6)
    assert storage.keys(layout.job(first.id)) == before[1]
    assert "removed 6 checkpoints, 5.9 KiB (6000 bytes)" in cli("gc", first.id, second.id).stdout

    assert [(log_of(job), job.metrics()) for job in (first, second)] == before[0]
    assert storage.keys(layout.job(first.id)) == [key for key in before[1] if not key.startswith(("check", "mani"))]
    assert (first.status()["state"], first.checkpoints(), first.result().checkpoint) == ("succeeded", [], None)
    assert first.result().metrics["score"] == 2
    assert first.download("got") == [str(Path("got/outputs").absolute())]

    carried_out(gc(other.id, keep=["best", "latest"]))
    assert [each["metrics"]["score"] for each in other.checkpoints()] == [5, 2]
    carried_out(gc(other.id, keep=["best"]))
    assert [each["metrics"]["score"] for each in other.checkpoints()] == [5]


def test_rm_leaves_no_trace_of_a_job_and_all_that_its_user_wrote(either, tmp_path):
    plain, named = finished(), finished(name="run", storage_path=(url := own_storage(either, tmp_path)))
    own, redis = open_storage(url), either.redis.client
    inside = named.checkpoint().path.removeprefix(f"{url}/")
    theirs = ["notes", "run/checkpoints/mine/w", f"run/jobs/{named.id}/plot.png", f"{inside}/converted.onnx"]
    own.put_all(dict.fromkeys(theirs, b"mine"))
    redis.hset(keys.UNCOMPACTED, f"log/{plain.id}", 1)
    stored = open_storage(either.storage).describe_folder(layout.job(plain.id))

    said = command("rm", plain.id, named.id)

    assert outcomes(said) == ["removed"] * 2
    assert said["items"][0]["bytes"] == sum(stat.size for key, stat in stored.items() if "manifests/" not in key)
    assert traces_of(either, plain.id) == traces_of(either, named.id) == []
    assert {plain.id, named.id}.isdisjoint(each["id"] for each in recovery.missing(redis, open_storage(either.storage)))
    with pytest.raises(JobNotFoundError):
        plain.result()
    carried_out(leftovers.plan(catalog(), time.time() - 3600))
    assert [key for key in own.keys("") if not key.endswith(".removed.json")] == sorted(theirs)


def test_rm_takes_the_block_hashes_of_a_large_file_too(either):
    job = finished('save({}, {"weights": bytes(5 << 20)})')
    assert any("/.blocks/" in key for key in traces_of(either, job.id))
    command("rm", job.id, "--yes")
    assert traces_of(either, job.id) == []


def test_nothing_goes_unless_every_id_is_a_finished_job_and_no_name_is_in_doubt(folder):
    twins, live = [finished(name="twin") for _ in range(2)], start("wait_for('end')")
    for arguments, code, said in (
        (["rm", twins[0].id, "absent"], 1, "there is no job 'absent'"),
        (["gc", twins[0].id, live.id], 1, "cancel it first"),
        (["rm", "twin"], 2, f"{twins[0].id}, {twins[1].id}"),
        (["rm", ""], 1, "there is no job ''"),
        (["rm"], 2, "name the jobs"),
        (["rm", "--older-than", "30"], 2, "with its unit"),
        (["gc", "--older-than", "0s"], 2, "--yes"),
        (["gc", twins[0].id, "--keep", "all"], 2, "best or latest"),
    ):
        assert said in cli(*arguments, code=code, stdin=subprocess.DEVNULL).stderr
    assert carried_out(gc(twins[0].id, keep=["best"])) == [("checkpoint", "skipped")] * 3  # It has no score.
    terminal, keyboard = pty.openpty()
    os.write(terminal, b"n\n")
    assert "nothing was removed" in cli("rm", "--older-than", "0s", code=1, stdin=keyboard).stderr
    assert command("rm", "--older-than", "1h", "--yes")["items"] == []
    assert [len(job.checkpoints()) for job in twins] == [3, 3]

    os.write(terminal, b"y\n")
    cli("rm", "--older-than", "0s", stdin=keyboard)
    assert [record["id"] for record in catalog().jobs] == [live.id]
    Gate.open("end")
    assert live.wait() == "succeeded"


def test_ids_may_be_any_text_and_one_may_begin_with_another(folder, tmp_path):
    ids = ["a", "a.1", "../*?[é] /x", "..", "%2E."]
    source = "import os; open(os.environ['FLEET_CHECKPOINT_DIR'] + '/w', 'w').write(os.environ['FLEET_JOB_ID'])"
    fields = {"name": "run", "storage_path": str(tmp_path / "own"), "keep_checkpoints": 9}
    spec = parse_spec({"command": ["python", "-c", source], **fields})
    for job_id in ids:
        admission.submit(folder.redis.client, open_storage(folder.storage), job_id, spec)
        fleet.get_job(job_id).result()
    while len(ids) > 1:
        assert carried_out(rm(ids.pop(0))) == [("job", "removed")]
        assert [each["job_id"] for each in fleet.get_job(ids[-1]).checkpoints()] == ids


def test_what_an_unfinished_job_needs_stays_though_it_came_after_the_plan(folder, tmp_path):
    run_options = {"name": "long", "storage_path": str(tmp_path / "own")}
    donor, older = finished(), finished(**run_options)
    Path("link").symlink_to(folder.storage)
    script("link", ".fleetignore")  # Or the jobs' code would have the whole storage, which is being written to.
    planned = gc(donor.id, older.id)
    linked = donor.checkpoint().path.replace(folder.storage, "link")
    waiting = [start("", workers=9, start_from=linked), start("", workers=9, resume=True, **run_options)]

    assert [outcome for _, outcome in carried_out(planned)] == ["removed"] * 2 + ["skipped"] * 4
    said = command("rm", donor.id, older.id, code=1)
    assert [item["reason"] for item in said["items"]] == [
        f"job {job.id} needs it, and has not finished" for job in waiting
    ]
    # Another fleet on this storage, which cannot see our Redis, spares them too.
    stranger = JobCatalog(None, open_storage(folder.storage))
    assert removal.checkpoints(stranger, stranger.named([donor.id, older.id])).to_remove == []
    for job in waiting:
        job.cancel()
        job.result(raise_on_error=False)
    assert carried_out(gc(donor.id, older.id)) == [("checkpoint", "removed")] * 4


def test_a_submission_that_meets_a_deletion_gets_its_code_back_or_is_refused(either, tmp_path):
    storage, donor = (
        open_storage(either.storage),
        finished(name="r", storage_path=(url := own_storage(either, tmp_path))),
    )
    name, path = script("print('ran')"), donor.checkpoint().path
    (first := fleet.submit(name)).result()
    blob = layout.blob(first.status()["spec"]["code"])

    def meanwhile(places, delete, **options):
        marks = set(storage.keys(layout.UNFINISHED))
        with ThreadPoolExecutor() as pool, deletion_notices.announce(storage, places):
            submitting = pool.submit(fleet.submit, name, **options)
            until(lambda: set(storage.keys(layout.UNFINISHED)) - marks, "the job to be stored")
            delete()
        return submitting.result()

    assert meanwhile([blob], lambda: storage.delete(blob)).wait() == "succeeded"
    assert storage.exists(blob)
    plan, same_run = gc(donor.id), {"name": "r", "storage_path": url, "resume": True}
    for item, options in ((plan.items[2], {"start_from": path}), (plan.items[1], same_run)):
        with pytest.raises(SpecError, match="was removed while the job was being submitted"):
            meanwhile(item.places, item.steps[0], **options)


def test_rm_that_dies_at_any_point_is_finished_by_running_it_again(folder, tmp_path, monkeypatch):
    class Died(BaseException):
        pass

    storage, kind, lock = open_storage(folder.storage), type(open_storage(folder.storage)), threading.Lock()
    job, deaths = finished(name="run", storage_path=str(tmp_path / "own")), 0
    spent = []

    def once(original):
        def delete(self, key):
            with lock:
                if os.path.exists(f"{self.url}/{key}") and not key.startswith(deletion_notices.FOLDER):
                    if spent:
                        raise Died
                    spent.append(key)
                original(self, key)

        return delete

    for method in ("delete", "delete_folder"):
        monkeypatch.setattr(kind, method, once(getattr(kind, method)))
    while True:
        spent.clear()
        try:
            rm(job.id).execute()
            break
        except Died:
            deaths += 1
        assert job.status()["state"] == "succeeded"
        assert all(Path(each["path"], "weights").exists() for each in job.checkpoints())
        assert all(record["finished_at"] for record in recovery.missing(folder.redis.client, storage))
    assert deaths > 10
    assert traces_of(folder, job.id) == list(files.walk(tmp_path / "own")) == []


def test_storage_that_is_full_can_be_emptied_and_a_copy_of_it_does_not_reach_the_original(
    folder, tmp_path, monkeypatch
):
    job, write_all = finished(), files.write_all
    shutil.copytree(f"{folder.storage}/jobs/{job.id}", tmp_path / "copy/jobs" / job.id)
    copy = JobCatalog(None, open_storage(str(tmp_path / "copy")))
    assert removal.checkpoints(copy, copy.jobs).to_remove == removal.jobs(copy, copy.jobs).to_remove == []

    def unless_full(contents):
        if len(job.checkpoints()) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_all(contents)

    monkeypatch.setattr(files, "write_all", unless_full)
    assert carried_out(gc(job.id)) == [("checkpoint", "removed")] * 3
    assert job.checkpoints() == []


def test_a_sweep_goes_with_its_trials_but_not_from_under_one_that_restores_it(either, tmp_path):
    gates = str(Gate.folder())

    def trial(config):
        if train.get_checkpoint():
            until(lambda: Path(gates, "end").exists())
        for step in (1, 2):
            Path("c").mkdir(exist_ok=True)
            Path("c/w").write_bytes(bytes(100))
            tune.report({"score": config["x"] * step}, checkpoint=train.Checkpoint("c"))
        if config["x"] == 2 and not Path(gates, "end").exists():
            raise ValueError

    def until(condition):
        while not condition():
            time.sleep(0.01)

    url = own_storage(either, tmp_path)
    tuning, where = tune.TuneConfig(metric="score", mode="min"), tune.RunConfig(name="s", storage_path=url)
    first = tune.Tuner(
        trial, param_space={"x": tune.grid_search([1, 2])}, tune_config=tuning, run_config=where
    ).submit()
    first.result()
    second, one = tune.Tuner.restore(first.id, trial, resume_errored=True).submit(), first.trials()[0]["job"]
    assert carried_out(gc(first.id, one)) == [("checkpoint", "skipped")] * 4
    Gate.open("end")
    second.result()

    assert "name both" in rm(first.id).items[0].reason
    with pytest.raises(SpecError, match="goes with its sweep"):
        rm(one)
    carried_out(gc(second.id, keep=["latest", "best"]))
    assert sorted(each["metrics"]["score"] for each in second.checkpoints()) == [1, 2, 4]
    carried_out(gc(second.id))
    assert [(each.metrics["score"], each.checkpoint) for each in second.result()] == [(2, None), (4, None)]
    lost = f"{first.id}-r1-00007"  # As a failover leaves a trial that the journal has forgotten.
    open_storage(url).put(f"s/jobs/{lost}/checkpoints/{lost}.1.000001/checkpoint_000001/w", b"weights")
    open_storage(either.storage).put(f"jobs/{first.id}-00008/log/000000000001-000000000001.v1.jsonl", b"[]")
    assert carried_out(rm(first.id, second.id)) == [("job", "removed")] * 2
    assert traces_of(either, first.id) == traces_of(either, second.id) == open_storage(url).keys("") == []


def test_keeping_a_sweeps_best_keeps_the_trial_that_it_calls_best_too(cluster):
    def trial(config):
        for loss in config["losses"]:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "weights").touch()
                tune.report({"loss": loss}, checkpoint=tune.Checkpoint.from_directory(folder))

    space, tuning = {"losses": tune.grid_search([(9, 5, 3), (9, 2, 8)])}, tune.TuneConfig(metric="loss", mode="min")
    (sweep := tune.Tuner(trial, param_space=space, tune_config=tuning).submit()).result()
    carried_out(gc(sweep.id, keep=["best"]))
    assert sorted(each["metrics"]["loss"] for each in sweep.checkpoints()) == [2, 3]
    assert sweep.result().get_best_result().checkpoint


def test_gc_with_no_job_removes_only_what_nothing_refers_to(either, s3):
    storage = open_storage(either.storage)

    def with_data(rows):
        dataset = data.from_items([{"x": x} for x in rows])
        known = set(storage.keys("blobs"))
        (job := train.DataParallelTrainer(lambda: None, datasets={"train": dataset}).submit()).result()
        return job, {layout.blob(name) for name in set(storage.keys("blobs")) - known}

    def upload(key):
        if "://" not in storage.url:
            return storage.put(f"{key.rpartition('/')[0]}/{files.PARTIAL}0", bytes(7))
        which = {"Bucket": s3.bucket, "Key": f"{storage.url}/{key}".removeprefix(f"s3://{s3.bucket}/")}
        begun = s3.client.create_multipart_upload(**which)["UploadId"]
        return s3.client.upload_part(**which, UploadId=begun, PartNumber=1, Body=bytes(7))

    (kept, its_blobs), (gone, unused) = with_data([os.getpid(), 1]), with_data([os.getpid(), 2])
    assert len(unused) == 2  # Its function and its dataset. Its code is the other's too.
    live = start("wait_for('end')")
    carried_out(rm(gone.id))
    slot = {job: layout.job(job.id, layout.slot(layout.checkpoint_id(job.id, 1, 7)), "c") for job in (kept, live)}
    junk = [f"{slot[kept]}/w", ".probe-0123456789abcdef", layout.job(gone.id, "log.summary.json")]
    spared = [f"{slot[live]}/w", ".probe-mine", "blobs/mine", "jobs/mine/notes"]
    storage.put_all(dict.fromkeys([*junk, *spared], b"x"))
    upload(layout.job(kept.id, "outputs/000001.000000/big"))
    upload(layout.job(live.id, "outputs/000001.000000/big"))

    assert command("gc")["items"] == []  # All of it is too new.
    said = command("gc", "--min-age", "0s")

    assert [item["bytes"] for item in said["items"] if item["kind"] == "upload"] == [7]
    assert not any(map(storage.exists, [*junk, *unused]))
    assert all(map(storage.exists, [*spared, *its_blobs]))
    assert leftovers.plan(catalog(), time.time()).to_remove == []
    Gate.open("end")
    live.result()
    storage.delete_folder("jobs/mine")

    # A blob that was unused when the plan was made, and a record that cannot be read.
    carried_out(rm(kept.id))
    plan = leftovers.plan(catalog(), time.time())
    function = layout.blob(with_data([os.getpid(), 1])[0].status()["spec"]["function"]["blob"])
    carried_out(plan)
    (reused,) = [key for key in its_blobs if key.encode() in storage.get(function)]
    assert storage.exists(reused)
    storage.put_all({"jobs/new/record.json": b'{"version": 99}', layout.blob("0" * 64): b""})
    assert ("blob", "failed") in carried_out(leftovers.plan(catalog(), time.time()))
    assert storage.exists(layout.blob("0" * 64))
    storage.delete_folder("jobs/new")
