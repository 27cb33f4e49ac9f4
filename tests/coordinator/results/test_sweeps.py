"""A queued spec with a `sweep` section runs as the same job file would, and its result describes the best trial."""

import json
import os
import signal
import uuid
from pathlib import Path

import pytest
from celery import chain
from celery.exceptions import TaskRevokedError

import fleet
from fleet import tune
from fleet.model import features, layout
from fleet.model.errors import SpecError, StorageError
from fleet.store.jobs import sweep_runs
from fleet.store.objects.storage import open_storage
from fleet.store.tasks import specs
from tests.harness import cli, script, until
from tests.harness.jobs import PRELUDE, Gate

LONG = 120
# The trial x=3 has the best checkpoint of all, and x=2 has the best last result.
TRAIN = """
x = json.loads(sys.argv[1])
Path("out.txt").write_text(str(x))
for step, loss in enumerate({2: [5, 1, 2], 3: [0, 8, 9]}.get(x, [7, 7, 7])):
    save({"loss": loss}, {"model": f"{x}.{step}"})
    if "HOLD" in os.environ:
        wait_for(os.environ["HOLD"])
"""
OWN = """
import os, pathlib
from fleet import tune

class Ranking(tune.schedulers.FIFOScheduler):
    def __init__(self):
        super().__init__()
        self.set_search_properties("loss", "min")

class Counter(tune.Callback):
    def __init__(self, name):
        with pathlib.Path(os.environ["GATES"], name).open("a") as file:
            file.write("built\\n")
"""
GRID = {"metric": "loss", "mode": "min", "space": {"x": {"grid_search": [1, 2, 3]}}}


@pytest.fixture
def spec(cluster):
    script(PRELUDE + TRAIN, "project/train.py")
    script(OWN, "project/own.py")
    packed = cli("pack", "project").stdout.strip()

    def make(sweep=GRID, hold=None, **keys):
        env = {"GATES": str(Gate.folder()), **({"HOLD": hold} if hold else {})}
        return {"command": "train.py {x}", "working_dir": packed, "env": env, "sweep": sweep, **keys}

    return make


def task(shop, spec):
    return shop.app.signature("fleet.submit", [spec], queue="fleet")


def read(url):
    folder, _, name = url.rpartition("/")
    return open_storage(folder).get(name).decode()


def reporting(result):
    until(lambda: result.state == "STARTED" and result.info["metrics"], "a trial's first report")
    return fleet.get_job(result.id)


@pytest.mark.parametrize("own_storage", [False, True])
def test_the_result_describes_the_best_trial_and_the_next_job_goes_on_from_it(shop, cluster, spec, own_storage):
    keys = {"name": "search", "storage_path": f"{cluster.storage}-sweeps"} if own_storage else {}
    source = "train.report({'model': load('model'), 'out': Path('best/out.txt').read_text()})"
    last = chain(task(shop, spec(**keys)), shop.job(source, start_from="previous:best", input="previous:best")).delay()
    assert last.get(LONG)["metrics"] == {"model": "2.1", "out": "2"}
    result, status = last.parent.get(LONG), fleet.get_job(last.parent.id).status()["sweep"]
    assert (status["planned"], status["trials"]) == (3, {"succeeded": 3})
    assert [result[key] for key in ("trial", "config", "metrics")] == [
        status["best"][key] for key in ("job", "config", "metrics")
    ]
    assert (result["id"], result["config"], read(result["outputs"]["out.txt"])) == (last.parent.id, {"x": 2}, "2")
    assert [read(f"{result[key]}/model") for key in ("checkpoint", "best_checkpoint")] == ["2.2", "2.1"]
    assert result["trial"] in cli("trials", result["id"]).stdout
    for where in (result["id"], result["path"]):
        assert tune.Tuner.restore(where).get_results().get_best_result().config == {"x": 2}


def test_a_lost_driver_goes_on_with_the_definition_that_the_first_built_from_the_archive(shop, spec):
    section = {"space": GRID["space"], "scheduler": "own:Ranking", "callbacks": [{"type": "own:Counter", "name": "n"}]}
    job = reporting(result := task(shop, spec(section, hold="go")).delay())
    assert result.info["state"] == "running"
    os.kill(first := job.status()["driver"]["pid"], signal.SIGKILL)
    until(lambda: (job.status()["driver"] or {}).get("pid") not in (None, first), "another driver")
    Gate.open("go")
    assert result.get(LONG)["config"] == {"x": 2}
    assert job.status()["sweep"]["trials"] == {"succeeded": 3}
    assert (Gate.folder() / "n").read_text() == "built\n"


def test_a_cancelled_sweep_is_restored_by_a_message_or_by_a_tuner(shop, spec):
    def restore(name, **options):
        return task(shop, spec({**GRID, "restore": name, **options.pop("section", {})}, **options)).delay()

    def cancel(result):
        shop.app.send_task("fleet.cancel", [result.id], queue="fleet")
        with pytest.raises(TaskRevokedError):
            result.get(LONG)

    job = reporting(first := task(shop, spec(hold="never")).delay())
    with pytest.raises(SpecError, match=r"sweep\.restore: .* has not ended"):
        restore(first.id).get(LONG)
    cancel(first)
    other_search = restore(first.id, section={"space": {"x": {"grid_search": [4]}}})
    with pytest.raises(Exception, match="not remove one or change what is searched"):
        other_search.get(LONG)
    with pytest.raises(SpecError, match=f"nothing to restore; restore {first.id}"):
        restore(other_search.id).get(LONG)
    reporting(second := restore(job.status()["path"], hold="never"))
    cancel(second)
    trainable = tune.Script("train.py {x}", working_dir=spec()["working_dir"])
    assert tune.Tuner.restore(first.id, trainable).fit().get_best_result().config == {"x": 2}
    last = restore(first.id).get(LONG)
    assert (last["config"], read(last["outputs"]["out.txt"])) == ({"x": 2}, "2")
    assert fleet.get_job(last["id"]).status()["sweep"]["trials"] == {"succeeded": 3}


def test_a_step_can_restore_the_previous_sweep_and_run_its_failed_trials_again(shop, spec):
    failing = spec({**GRID, "needs_success": False}, command="false")
    last = chain(task(shop, failing), task(shop, spec({**GRID, "restore": "previous", "errored": "restart"}))).delay()
    assert (last.get(LONG)["config"], last.parent.get(LONG)["config"]) == ({"x": 2}, None)


def test_a_restore_waits_for_the_fleets_storage_and_is_refused_if_another_fails(cluster, proxy, s3_server):
    def link(path):
        restoring = specs.parse({"command": "true", "sweep": {"restore": path}}, [], None, [])
        sweep_runs.link_restored(cluster.redis.client, storage, restoring)

    storage = open_storage(s3_server.prefix())
    proxy.rule = lambda method, path: 503
    with pytest.raises(StorageError) as outage:
        link(layout.join(storage.url, layout.job("earlier")))
    assert outage.value.transient
    with pytest.raises(SpecError, match=r"sweep\.restore: cannot read"):
        link(f"{storage.url}-own/earlier")


def test_a_sweep_needs_no_code_or_metric_and_leaves_other_tasks_ids_alone(shop):
    name = f"tuning run/{uuid.uuid4().hex}"
    section = {"space": {"x": 1}, "bundles": [{"CPU": 1}], "stop": {"loss": float("inf")}}
    sweep = {"command": "python -c pass", "sweep": section}
    first = task(shop, sweep).apply_async(task_id=f"{name}a").get(LONG)
    assert [first[key] for key in ("metrics", "checkpoint", "config", "trial", "outputs")] == [None] * 4 + [{}]
    (trial,) = json.loads(cli("trials", "--json", first["id"]).stdout)
    assert len(fleet.get_job(trial["job"]).status()["attempts"][0]["ranks"]) == 2
    other = shop.job().apply_async(task_id=trial["job"].replace(first["id"], name)).get(LONG)
    task(shop, sweep).apply_async(task_id=name).get(LONG)
    assert fleet.get_job(other["id"]).status()["trial"] is None


def test_an_error_that_only_the_driver_can_find_fails_the_job_with_its_cause(shop, spec):
    causes = {
        "No module named 'absent'": {"searcher": "absent:Searcher"},
        "did you mean 'max_t'": {"scheduler": {"type": "asha", "max_tt": 3}},
        "the command has {x}, but the parameters are y": {"space": {"y": 1}},
    }
    for cause, section in causes.items():
        result = task(shop, spec({**GRID, **section})).delay()
        assert cause in str(result.get(LONG, propagate=False))
        status = fleet.get_job(result.id).status()
        assert (status["state"], status["sweep"]["trials"]) == ("failed", {})
        assert not open_storage(status["path"]).exists(layout.SWEEP_INDEX)


def test_a_sweep_whose_trials_no_node_could_hold_fails(shop, spec):
    with pytest.raises(Exception, match="no nodes can hold"):
        task(shop, spec({**GRID, "bundles": [{"CPU": 999}]})).delay().get(LONG)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"sweep": {"num_sample": 2}}, "unknown key 'sweep.num_sample' .did you mean 'num_samples'"),
        ({"sweep": {"blob": "0" * 64}}, "unknown key 'sweep.blob'"),
        ({"sweep": {"errored": "resume"}}, "sweep.errored is for"),
        ({"sweep": {"space": {"url": "https://me:hunter2hunter2@host/x"}}}, "sweep holds a token or a password"),
        ({"sweep": {"space": {"x": "x" * 600_000}}}, "over the limit of 512 KiB"),
        ({"sweep": {}, "params": {"x": 1}}, "put constants in sweep.space"),
        ({"sweep": {}, "working_dir": str(Path.home())}, "working_dir: each trial"),
        ({"python": "venv/bin/python"}, "python must be"),
    ],
)
def test_what_a_message_cannot_honour_is_refused_by_name(keys, cause):
    with pytest.raises(SpecError, match=cause):
        specs.parse({"command": "train.py", **keys}, [], None, [])


def test_only_upgraded_nodes_may_drive_a_queued_sweep():
    spec = specs.parse({"command": "train.py", "sweep": {}}, [], None, [])
    assert features.required(spec) == {features.SWEEP_SECTION}


def test_a_tasks_time_limit_is_refused_since_it_would_limit_only_each_trial():
    with pytest.raises(SpecError, match="time_budget_s"):
        specs.parse({"command": "true", "sweep": {"num_samples": 2}}, [], None, [60, None])
