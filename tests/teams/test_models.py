"""Named models: what keeps one, who may change one, and what happens while it is being copied."""

import json
import os
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fleet
from fleet import train, tune
from fleet.client import connection
from fleet.model import layout, limits
from fleet.model.errors import DamagedCheckpointError, FleetError, MissingObjectError, NotAllowedError, SpecError
from fleet.store import leases
from fleet.store.checkpoints import manifests
from fleet.store.models import adding, holds, versions
from fleet.store.objects import between, s3_uploads
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from tests.harness import Gate, cli, log_of, release, run, script, start, until
from tests.harness.jobs import PRELUDE

THREE_SAVES = """
    for step in (1, 2, 3):
        save({'step': step}, {'w': step})
        wait_for(f'after{step}')
"""


@pytest.fixture
def name(tmp_path):
    return f"équipe/{tmp_path.name}"


@pytest.fixture
def direct(team, monkeypatch):
    monkeypatch.delenv("FLEET_URL")
    team.cluster.export(monkeypatch)
    return team


@pytest.fixture
def slow_copy(monkeypatch):
    """Begins to add a model, and holds its copy. Calling what that returns lets it go on, and gives the model."""
    began, go, copy = threading.Event(), threading.Event(), between.copy

    def held(*arguments):
        began.set()
        go.wait()
        copy(*arguments)

    def begin(*arguments):
        added = pool.submit(fleet.add_model, *arguments)
        until(lambda: began.is_set() or (added.done() and added.result()), "the copy to begin")
        return lambda: go.set() or added.result()

    monkeypatch.setattr(between, "copy", held)
    with ThreadPoolExecutor() as pool:
        yield begin
        go.set()


def weights(model):
    return Path(model.checkpoint.to_directory(f"copy{time.monotonic_ns()}"), "w").read_text()


def steps(job):
    return [each["metrics"]["step"] for each in job.checkpoints()]


def stored_checkpoint(root, content=b"weights"):
    """A committed checkpoint that belongs to no job."""
    storage, checkpoint_id = open_storage(str(root)), layout.checkpoint_id("gone", 1, 1)
    storage.put(key := f"{layout.slot(checkpoint_id)}/c/w", content)
    file = {"path": "w", "key": "c/w", "size": len(content), "sha256": storage.sha256(key)}
    manifest = {"version": 1, "id": checkpoint_id, "job_id": "gone", "folder": "c", "metrics": "{}", "files": [file]}
    storage.put(layout.manifest(checkpoint_id), json.dumps({**manifest, "number": 1, "time": 1}).encode())
    return f"{root}/{layout.slot(checkpoint_id)}/c"


def use_storage(new_cluster, url=None):
    """Models need no coordinator."""
    return open_storage(new_cluster(url).storage)


def add(name, path, request_id="request"):
    return connection.current().add_model(name, path, request_id, 30)


def leftovers(*options):
    items = json.loads(cli("gc", "--json", *options).stdout)["items"]
    return [item["path"] for item in items if (item["kind"], item["outcome"]) == ("model", "removed")]


def test_a_model_outlives_its_job_and_is_kept_for_a_job_that_starts_from_it(team, name):
    script("", "tracked.py")
    git = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm first && git rev-parse HEAD"
    commit = subprocess.check_output(git, shell=True, text=True).strip()
    saves = "save({'loss': 1}, {'w': 'best'}); save({'loss': 2}, {'w': 'last'})"
    job = run(saves, checkpoint_score="loss", checkpoint_order="min")
    assert cli("models", "add", name, f"{job.id}:best").stdout == f"{name}@1\n"
    cli("rm", job.id)

    (listed,) = json.loads(cli("models", "list", name, "--json").stdout)
    assert (listed["job"], listed["owner"], listed["metrics"]["loss"]) == (job.id, "ada", 1)
    assert listed["git"]["commit"] == commit
    assert Path(cli("download", f"{name}@1").stdout.strip(), "w").read_text() == "best"

    first = start("wait_for('go')")
    second = start("print('from', load('w'))", start_from=f"{name}@1", after=[first.id])
    with pytest.raises(FleetError, match=f"job {second.id} needs model"):
        fleet.remove_model(f"{name}@1")
    Gate.open("go")
    assert (second.wait(100), "from best" in log_of(second)) == ("succeeded", True)

    assert fleet.add_model(f"{name}.b", f"{name}@1").git["commit"] == commit
    cli("models", "remove", f"{name}@1")
    assert (fleet.list_models(name), open_storage(listed["path"]).keys("")) == ([], [])
    assert "there is no model" in cli("download", f"{name}@1", code=1).stderr
    with pytest.raises(SpecError, match="has been removed"):
        start("", start_from=f"{name}@1")
    with pytest.raises(MissingObjectError, match="there is no model"):
        fleet.remove_model(f"{name}@1")
    assert str(fleet.add_model(name, f"{name}.b@1")) == f"{name}@2"


def test_a_name_is_its_first_adders_and_a_job_acts_as_its_owner(team, name, tmp_path):
    job = run("save({}, {'w': 'ada'})")
    team.become("grace")
    run(f"import fleet; assert str(fleet.add_model({name!r}, {job.id!r})) == {name + '@1'!r}")
    team.become("ada")
    for refused in (lambda: fleet.add_model(name, job), lambda: fleet.remove_model(f"{name}@1")):
        with pytest.raises(NotAllowedError, match="belongs to grace"):
            refused()
    with pytest.raises(NotAllowedError, match="reaches only"):
        add("outside", stored_checkpoint(tmp_path / "outside"))
    with pytest.raises(MissingObjectError):
        add("outside", job.id)  # The server has not seen where a job's id leads.

    team.become("root")
    assert fleet.add_model(name, job).owner == "grace"
    fleet.remove_model(f"{name}@1")
    team.become("vera")
    assert [(each.version, weights(each)) for each in fleet.list_models(name)] == [(2, "ada")]


def test_a_sweep_gives_its_best_trials_checkpoint_and_starts_from_a_model(team, name):
    fleet.add_model(name, run("save({}, {'w': 10})"))

    def trial(config):
        with tune.get_checkpoint().as_directory() as start:
            total = int(Path(start, "w").read_text()) + config["x"]
        Path(folder := tempfile.mkdtemp(), "w").write_text(str(total))
        tune.report({"total": total}, checkpoint=tune.Checkpoint.from_directory(folder))

    tuning, running = tune.TuneConfig(metric="total", mode="max"), tune.RunConfig(start_from=f"{name}@1")
    sweep = tune.Tuner(
        trial, param_space={"x": tune.grid_search([2, 1])}, tune_config=tuning, run_config=running
    ).submit()
    assert sweep.wait(100) == "succeeded", log_of(sweep)
    model = fleet.add_model(name, sweep)
    cli("rm", sweep.id)
    assert (weights(model), model.job) == ("12", f"{sweep.id}-00000")


def test_adds_at_once_get_different_versions_and_a_repeated_request_makes_none(team, name):
    path, backend = run("save({}, {'w': 1})").checkpoint().path, connection.current()
    with ThreadPoolExecutor(6) as pool:
        added = list(pool.map(lambda request: add(name, path, request)["version"], "abcdaa"))
    assert (sorted(added[:4]), added[4:]) == ([1, 2, 3, 4], [added[0]] * 2)
    assert backend.add_model(name, path, "slow", 0) is None
    assert add(name, path, "slow")["version"] == add(name, path, "slow")["version"] == 5
    for _ in range(2):
        backend.remove_model(f"{name}@5", "removal")
    assert [each["version"] for each in backend.models(name)] == [4, 3, 2, 1]


def test_retention_gc_and_rm_leave_a_checkpoint_while_it_is_copied(direct, name, slow_copy):
    job = start(THREE_SAVES, keep_checkpoints=1)
    until(lambda: steps(job) == [1])
    finish = slow_copy(name, job)
    Gate.open("after1")
    until(lambda: "a model is being copied from it" in log_of(job))
    Gate.open("after2"), Gate.open("after3")
    assert (job.wait(100), steps(job)) == ("succeeded", [1, 3])
    for command in ("gc", "rm"):
        assert "a model is being copied from it" in cli(command, job.id, code=1).stdout
    model = finish()
    cli("rm", job.id)
    assert (model.path.rpartition("/")[0] in leftovers("--min-age", "0s"), weights(model)) == (False, "1")


def test_under_the_previous_coordinator_a_copy_that_loses_its_source_takes_the_next(new_cluster, tmp_path, slow_copy):
    previous, own = release.install(tmp_path / "release"), new_cluster()
    own.add_coordinator(**previous), own.add_worker("a", **previous)
    until(lambda: own.redis.client.exists(keys.CONFIG))
    source = script(f"{PRELUDE}if True:{THREE_SAVES}")
    options = ("--keep-checkpoints", 1, "--env", f"GATES={Gate.folder()}")
    job = fleet.get_job(cli("submit", *options, source, env={**os.environ, **previous}).stdout.strip())
    until(lambda: steps(job) == [1])
    first, finish = job.checkpoint().path, slow_copy("m", job)
    Gate.open("after1")
    until(lambda: not os.path.exists(first))
    model = finish()
    Gate.open("after2")
    until(lambda: steps(job) == [3])

    own.close()
    new_cluster(own.storage)
    assert (fleet.list_models(), model.metrics["step"], weights(model)) == ([model], 2, "2")
    assert len(os.listdir(f"{own.storage}/models/checkpoints")) == 1


def test_a_rank_adds_its_own_checkpoint_and_a_stopped_local_fleet_still_has_it():
    run("""
        import fleet
        save({'loss': 0.5}, {'w': 'local'}, checkpoint_upload_mode=train.CheckpointUploadMode.SYNC)
        fleet.add_model('m', os.environ['FLEET_JOB_ID'])
    """)
    cli("down")
    assert "loss=0.5" in cli("models", "list").stdout
    model = fleet.get_model("m@1")
    assert weights(model) == "local"
    fleet.remove_model(model)
    assert (os.path.exists(model.path), connection.current().info().stopped) == (False, True)


def test_only_a_whole_committed_checkpoint_under_a_plain_name_is_accepted(new_cluster, tmp_path):
    storage = use_storage(new_cluster)
    spoilers = {
        "w is missing": Path.unlink,
        "3 bytes instead of 7": lambda file: file.write_text("cut"),
        "does not match its hash": lambda file: (file.write_text("altered"), os.utime(file, (2**32, 2**32))),
        "is a link": lambda file: file.symlink_to(file.rename(tmp_path / "elsewhere")),
        "has no manifest": lambda file: next(file.parents[3].glob("manifests/*")).unlink(),
    }
    for number, (cause, spoil) in enumerate(spoilers.items()):
        path = stored_checkpoint(tmp_path / str(number) / "jobs/gone")
        spoil(Path(path, "w"))
        with pytest.raises(DamagedCheckpointError, match=cause):
            fleet.add_model("m", path)
    with pytest.raises(MissingObjectError, match="no committed checkpoint"):
        fleet.add_model("m", Path(script("", "plain/w")).parent)
    for bad in ("", "../up", "a@1", "a b", "a\n", "x" * (limits.MODEL_NAME_CHARS + 1)):
        with pytest.raises(SpecError, match="a model's name"):
            add(bad, path)
    assert storage.keys(layout.MODELS) == []

    path = stored_checkpoint(tmp_path / "whole")
    assert [fleet.add_model(each, path).version for each in ("a", "A", "a/1", "a/../a", "模" * 100)] == [1] * 5


@pytest.mark.parametrize(("source", "target"), [("bucket", "bucket"), ("bucket", "folder"), ("folder", "bucket")])
def test_a_copy_between_storages_outlasts_failures(new_cluster, s3_server, proxy, tmp_path, source, target):
    storage = use_storage(new_cluster, s3_server.prefix() if target == "bucket" else None)
    path = stored_checkpoint(s3_server.prefix() if source == "bucket" else tmp_path / "run")
    fleet.train.Checkpoint(path).set_metadata({"note": "kept"})
    verdicts = {"/c/w": [503] * 5}  # A quick request gives up after four.
    if target == "bucket":
        verdicts["/versions/"] = ["drop", 503, 503, 503]

    def rule(method, url):
        left = next((each for part, each in verdicts.items() if part in url and "?" not in url), None)
        return left.pop(0) if left else None

    proxy.rule = rule
    model = fleet.add_model("m", path)
    manifests.discard(open_storage(path.rsplit("/", 3)[0]), path.split("/")[-2])
    assert (any(verdicts.values()), fleet.list_models(), len(versions.listed(storage))) == (False, [model], 1)
    assert (weights(model), model.checkpoint.get_metadata()) == ("weights", {"note": "kept"})


def test_a_large_file_is_copied_from_another_bucket_in_parts_within_the_server(
    new_cluster, s3_server, proxy, monkeypatch
):
    monkeypatch.setattr(s3_uploads, "COPY_PART_BYTES", 5 * limits.MIB)
    use_storage(new_cluster, s3_server.prefix())
    s3_server.client.create_bucket(Bucket="other")
    path, sent = stored_checkpoint("s3://other/run", b"x" * (11 * limits.MIB)), []
    proxy.rule = lambda method, url: sent.append((method, len(proxy.request.body))) if "partNumber" in url else None
    assert (len(weights(fleet.add_model("m", path))), sent) == (11 * limits.MIB, [("PUT", 0)] * 3)


def test_gc_takes_only_the_copies_that_can_never_be_a_version(new_cluster, tmp_path):
    storage, path = use_storage(new_cluster), stored_checkpoint(tmp_path / "run")
    models = {name: fleet.add_model(name, path) for name in ("kept", "unreadable", "removed", "copying", "died")}
    found = {name: versions.listed(storage, name)[0] for name in models}
    storage.put(found["unreadable"].key, b"{")
    storage.put(versions.removal_key("removed", 1, "interrupted"), b"")
    storage.delete(found["copying"].key), storage.delete(found["died"].key)
    storage.put(dead_hold := f"{holds.FOLDER}/{found['died'].token}.source", b"")
    for file in filter(Path.is_file, Path(storage.url).rglob("*")):
        os.utime(file, (1, 1))
    storage.put(f"{holds.FOLDER}/{found['copying'].token}.source", b"")
    models["late"] = fleet.add_model("late", path)
    storage.delete(versions.listed(storage, "late")[0].key)

    gone = {os.path.dirname(models[name].path) for name in ("removed", "died")}
    assert set(leftovers("--min-age", "0s")) == {*gone, f"{storage.url}/{dead_hold}"}
    assert [name for name, each in models.items() if not os.path.exists(each.path)] == ["removed", "died"]


def test_a_dead_lock_is_passed_and_a_write_that_outlasts_its_lock_takes_no_number(new_cluster, tmp_path, monkeypatch):
    storage, path = use_storage(new_cluster), stored_checkpoint(tmp_path / "run")
    put, stuck = type(storage).put, []

    def stalling(self, key, data):
        if "/versions/" in key and not stuck:
            stuck.append(key)
            (lock,) = Path(storage.url, adding.LOCKS).glob("*/*")
            os.utime(lock, (0, time.time() - 2 * leases.LEASE_S))
            assert add("m", path, "prompt")["version"] == 1
            os.utime(Path(storage.url, versions.listed(storage, "m")[0].key), (1, 1))
        put(self, key, data)

    monkeypatch.setattr(type(storage), "put", stalling)
    assert add("m", path, "stuck")["version"] == 2
    assert [each.version for each in fleet.list_models()] == [2, 1]


def test_a_rerun_keeps_the_model_that_its_pickled_config_names(team, tmp_path):
    model = fleet.add_model(tmp_path.name, run("save({}, {'w': 1})"))
    config, too_large = {"weights": model.path}, train.ScalingConfig(num_workers=64)
    first = train.DataParallelTrainer(lambda config: None, train_loop_config=config, scaling_config=too_large).submit()
    first.cancel(), first.wait(100)
    again = fleet.rerun(first)
    with pytest.raises(fleet.FleetError, match=again.id):
        fleet.remove_model(model)
