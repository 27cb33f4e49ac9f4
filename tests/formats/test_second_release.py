"""What 0.2.0 added to format 1 must always open."""

import base64
import json
import zipfile
from pathlib import Path

import pytest
from celery import Celery

import fleet
from fleet import data, tune
from fleet.capacity.ledger import Ledger
from fleet.model import codec, layout
from fleet.model.checkpoints import Manifest
from fleet.model.jobs import Job
from fleet.model.nodes import Node
from fleet.model.run_inputs import RunInputs
from fleet.server import queries
from fleet.store import node_closures, users
from fleet.store.checkpoints import late_scores, restoring, uploaded
from fleet.store.checkpoints.folder_details import Details
from fleet.store.jobs import catalog, entries, names
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from fleet.store.tasks import results
from fleet.train import Checkpoint, Result
from tests.formats import samples, snapshot, sweep
from tests.formats.second_release import LARGE, TOKEN, TRAIN
from tests.harness import cli, log_of, reported, script, until


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    with zipfile.ZipFile(Path(__file__).with_name("v1") / "second_release.zip") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("recorded"))
    return folder


@pytest.fixture
def storage(recorded, tmp_path):
    snapshot.copy(recorded / "storage", tmp_path / "storage", snapshot.ROOT, str(tmp_path))
    return tmp_path / "storage"


def lost(stored, read, path=""):
    """The places where `read` lacks what was stored. It may have more."""
    if isinstance(stored, list) and isinstance(read, list) and len(stored) == len(read):
        stored, read = dict(enumerate(stored)), dict(enumerate(read))
    if isinstance(stored, dict) and isinstance(read, dict):
        return [each for key in stored for each in lost(stored[key], read.get(key, ...), f"{path}/{key}")]
    return [] if stored == read else [path]


def test_no_stored_field_is_dropped_by_its_reader(recorded):
    """A reader ignores a field that it does not know, so one that had been renamed would fall to its default."""
    read = []
    for pattern, kind in {
        "submitted.json": Job,
        "live.json": Job,
        "record.json": Job,
        "jobs/*/manifests/*.json": Manifest,
        "inputs.json": RunInputs,
        "nodes/*/*.json": node_closures.ClosureRecord,
        "output-details/*.json": Details,
        ".fleet-folder.json": Details,
    }.items():
        paths = list(recorded.rglob(pattern))
        assert paths, pattern
        read += [(json.loads(stored), codec.decode(kind, stored)) for stored in map(Path.read_bytes, paths)]
    for _, key, *arguments in json.loads((recorded / "redis.json").read_text()):
        if key == keys.NODES:
            read.append((json.loads(arguments[1]), codec.decode(Node, arguments[1])))
    for line in (recorded / "samples").read_bytes().splitlines():
        name, body = line.split(b" ", 1)
        if kind := samples.DOCUMENTS.get(name.decode()):
            read.append((json.loads(body), codec.decode(kind, body)))
        else:
            read.append((json.loads(body.partition(b" ")[2]), codec.decode_event(line)))

    assert {Job, Node, *samples.DOCUMENTS.values()} <= {type(value) for _, value in read}
    for stored, value in read:
        assert lost(stored, {"version": 1} | json.loads(codec.encode(value))) == [], type(value)


@pytest.mark.parametrize("redis", [True, False], ids=["with its Redis", "from storage alone"])
def test_a_fleet_keeps_its_jobs_models_and_requests(recorded, new_cluster, redis):
    own = new_cluster()
    snapshot.restore(recorded, own, redis=redis)
    cli("recover", "--take-over")
    client, stored = own.redis.client, open_storage(own.storage)
    if not redis:
        own.add_coordinator()  # It takes up the stored requests, drains and cancellations.
        until(lambda: client.zscore(keys.REVOKED, "never-sent"))
        until(lambda: "b" in node_closures.known(client))
        until(lambda: [fleet.get_job("paused").status()[key] for key in ("state", "priority")] == ["paused", 7])
    assert client.zscore(keys.REVOKED, "never-sent")
    assert node_closures.known(client)["b"].closure.reason == "new driver"
    paused = fleet.get_job("paused").status()
    assert (paused["state"], paused["priority"], paused["spec"]["input"]) == ("paused", 7, ["files:data"])

    [found] = fleet.find_jobs(owner="grace", tags={"paper": "yes"}, rank_by="loss")
    trained = fleet.get_job(found["id"])
    assert (found["name"], found["value"], trained.status()["git"]["dirty"]) == ("lr=0.1", 0.25, True)
    assert b"+# An edit." in trained.diff()
    with pytest.raises(fleet.FleetError, match="the script"):
        fleet.submit(script("pass"), name="lr=0.1", storage_path=f"{own.storage}/runs", workers=2, params={"lr": 0.1})

    [model] = fleet.list_models("best")
    assert (str(model), model.owner, model.job, model.metrics) == ("best@2", "ada", trained.id, {"loss": 0.5})
    assert Path(model.checkpoint.to_directory("model"), "rank1.pt").is_file()

    [plain] = fleet.find_jobs(owner="ada")
    fleet.get_job(plain["id"]).download("plain")
    assert [Path("plain/checkpoint", name).read_text() for name in ("weights", "last")] == ["plain", "plain"]
    assert Path("plain/checkpoint/empty").is_dir()
    assert Path("plain/outputs/run.sh").stat().st_mode & 0o100

    search = fleet.get_job("search")
    assert [(trial["config"]["x"], trial["metrics"]["loss"]) for trial in search.trials()] == [(2, 2), (1, 1)]
    assert results.stored(stored, "search").value["trial"] == search.trials()[1]["job"]


def test_a_coordinator_commits_and_delivers_what_its_predecessor_never_read(recorded, new_cluster):
    own = new_cluster()
    snapshot.restore(recorded, own)
    client = own.redis.client
    assert users.by_token(client, TOKEN).role == "admin"
    audited = [(each["user"], each["action"], each["subject"]) for each in json.loads(cli("audit", "--json").stdout)]
    assert ("ada", "remove a model's version", "best@1") in audited

    cli("recover", "--take-over")
    own.add_coordinator()
    job = fleet.get_job("uncommitted")
    assert job.wait(100) == "succeeded", log_of(job)
    folder = Path(job.checkpoint().to_directory("got"))
    assert [(folder / name).read_text() for name in ("mine", ".fleet-ranks/1/mine", "1/129")] == ["0", "1", "129"]
    message = json.loads(until(lambda: client.lpop("shop")))
    [result], *_ = json.loads(base64.b64decode(message["body"]))
    assert (message["headers"]["task"], result["id"], result["metrics"]) == ("publish", "uncommitted", {"step": 1})


def test_indexes_results_uploads_and_machines_are_read_from_storage(storage):
    stored = open_storage(str(storage))
    assert list(names.indexed(stored, "names/jobs", "files.py")) == ["files"]
    shard = catalog.read_shard(stored, catalog.shard_of("files"))
    [entry] = [each for each in map(entries.decode, shard.splitlines()) if each["job"]["id"] == "files"]
    assert entry["metrics"] == {"loss": 0.75}
    assert catalog.Marks(stored).ended == set(names.indexed(stored, "names/jobs", "plain")) != set()

    ending = results.stored(stored, "files")
    assert (ending.state, ending.value["metrics"]) == ("succeeded", {"loss": 0.75})
    assert Path(ending.value["outputs"]["output.txt"]).read_text() == "é"
    assert queries.space({"id": "search", "home": str(storage)})["parameters"] == [["x", "grid_search([2, 1])"]]

    [(upload, _)] = uploaded.stored(stored)
    assert Path(Checkpoint(upload.path).to_directory("upload"), "w").read_text() == "uploaded"
    [machine] = (ledger := Ledger(stored, "rented")).load()
    assert (machine.phase, ledger.owns(machine.name)) == ("started", True)


def test_a_checkpoint_has_each_ranks_file_and_is_checked_by_its_blocks(storage):
    checkpoint = Result.from_path(storage / "jobs/files").checkpoint
    folder = Path(checkpoint.to_directory("got"))
    assert [(folder / name).read_text() for name in ("mine", ".fleet-ranks/1/mine")] == ["0", "1"]
    assert (folder / "large").read_bytes() == LARGE

    # Without its blocks' hashes, a reader would hash the whole file, and find this damage.
    Path(checkpoint.path, "large").write_bytes(LARGE[:-1] + b"!")
    place = restoring.begin(checkpoint.path, Path("part").absolute()).fetch_spans({"large": [(0, 10)]})["large"]
    assert Path(place).read_bytes()[:10] == LARGE[:10]


def test_a_saved_state_gives_each_rank_its_own_back(storage, cluster):
    [path] = storage.glob("runs/*/jobs/*/results/*")
    rows = [row for line in path.read_text().splitlines() for row in json.loads(line) if row["kind"] == "report"]
    expected = {row["rank"]: row["metrics"] for row in rows if "note" in row["metrics"]}
    assert all(expected[0][key] != expected[1][key] for key in ("note", "own", "draw", "batches"))

    job = fleet.submit(script(TRAIN), workers=2, start_from=storage / "runs/lr=0.1")
    assert job.wait(200) == "succeeded", log_of(job)
    assert {rank: reported(job, rank)[-1] for rank in (0, 1)} == expected


def test_a_task_can_still_name_a_pack(storage, cluster):
    [pack] = storage.glob("packs/*.zip")
    spec = {"command": "trial.py 3", "working_dir": str(pack)}
    with Celery(broker=cluster.redis.url, set_as_current=False) as app:
        sent = app.send_task(keys.SUBMIT_TASK, [spec], queue=keys.SUBMIT_QUEUE)
    until(lambda: cluster.redis.client.exists(keys.record(sent.id)))
    assert fleet.get_job(sent.id).result(200).metrics["loss"] == 3


@pytest.mark.parametrize("snapshots", [True, False], ids=["from its snapshot", "from its journal alone"])
def test_a_sweep_has_its_results_and_goes_on(recorded, cluster, tmp_path, snapshots):
    snapshot.copy(recorded / "sweep", path := tmp_path / "sweep", snapshot.ROOT, str(path))
    if not snapshots:
        next(path.glob("jobs/*/snapshot.pkl")).unlink()

    def scores(grid):
        return [[(metrics["score"], metrics["from"]) for metrics in result.metrics_history] for result in grid]

    assert scores(tune.Tuner.restore(path).get_results()) == [[(2, 0), (4, 0)], [(1, 0)], [(3, 0)]]
    job = tune.Tuner.restore(path, tune.Script(script(sweep.TRIAL))).submit()
    assert scores(job.result(100))[2:] == [[(3, 0), (6, 1)], [(2.5, 0), (5, 0)], [(4, 0), (8, 0)]]
    assert job.status()["warnings"] == []  # A snapshot that does not load is named here.


def test_a_position_in_a_dataset_still_means_the_same_rows(recorded):
    shard = data.range(20).random_shuffle().streaming_split(3, equal=False)[0]
    saved = json.loads((recorded / "position.json").read_text())
    shard.load_state_dict(saved["state"])
    assert [row["id"] for row in shard.iter_rows()] == saved["rows"]


def test_a_late_validation_and_a_name_that_is_not_text_are_read_as_they_were_stored(tmp_path):
    """The fixture has neither, so their stored forms are spelled out here."""
    root, checkpoint_id = open_storage(str(tmp_path)), "job-a/000001-shared-000001"
    root.put(f"{layout.slot(checkpoint_id)}/.validation/metrics.json", b'{"version": 1, "metrics": "{\\"loss\\": 2}"}')
    manifest = {"id": checkpoint_id, "metrics": '{"step": 1, "interim": true}'}
    assert late_scores.metrics_of(root, manifest) == {"step": 1, "loss": 2}

    Path(".fleet-renamed-0").write_text("weights")
    Details.parse(b'{"version": 1, "stored_as": {"caf\\udce9": ".fleet-renamed-0"}}').apply(Path.cwd())
    assert Path("caf\udce9").read_text() == "weights"
