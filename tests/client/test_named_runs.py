"""A named run goes on only as the same run, and a new job can start from any other's checkpoint."""

import argparse
import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pandas
import pyarrow
import pytest
import torch
from celery import Celery

import fleet
from fleet import train, tune
from fleet.client.submission import source_inputs
from fleet.model import layout, run_inputs
from fleet.model.errors import JobNotFoundError, SpecError
from fleet.model.spec import parse_spec
from fleet.store.checkpoints import selection
from fleet.store.jobs import names
from fleet.store.jobs.history import History
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from fleet.train import function_inputs
from tests.harness import Gate, cli, log_of, reported, run, script, start, until
from tests.train.helpers import contents, finished, report_files, trainer

COUNTS = """
    import os, sys
    from pathlib import Path
    import model
    saved = Path(os.environ["FLEET_CHECKPOINT_DIR"], "runs")
    saved.write_text(str(int(saved.read_text()) + 1 if saved.exists() else 1))
    sys.exit(model.EXIT_CODE)
"""
SCORES = "[save({'loss': loss}, {'w': loss}) for loss in (3, 1, 2)]"
BY_LOSS = {"checkpoint_score": "loss", "checkpoint_order": "min"}


def sent(cluster, **spec):
    with Celery(broker=cluster.redis.url, set_as_current=False) as app:
        job_id = app.send_task("fleet.submit", [spec], queue="fleet").id
    until(lambda: cluster.redis.client.exists(keys.record(job_id)))
    return fleet.get_job(job_id)


def start_of(given, **options):
    """The checkpoint that a job is given. The job is too large to start."""
    job = fleet.submit("true", start_from=given, workers=99, **options)
    job.cancel()
    return job.status()["spec"]["start_from"]


def test_a_named_run_with_another_command_or_config_is_refused_unless_it_is_told_to_resume(cluster, tmp_path):
    script(COUNTS), script("EXIT_CODE = 0", "model.py"), script("decay: 1", "settings.yaml")
    command = ["train.py", "--lr", "1", "--config=settings.yaml"]
    same = {"name": "run", "storage_path": str(tmp_path / "runs"), "params": {"a": {"b": 1}}, "env": {"SEED": "1"}}
    finished(fleet.submit(command, **same))

    for changed, options, said in (
        (
            ["train.py", "--lr", "2"],
            {},
            "had `--lr 1 --config=settings.yaml`, and now has `--lr 2`",
        ),
        (command, {"params": {"a": {"b": 2}}}, "params.a.b was 1, and is now 2"),
        (command, {"env": {"SEED": "2"}}, "env.SEED was '1', and is now '2'"),
        (command, {"env": {"SEED": "1", "LR": "2"}}, "env.LR was not given, and is now '2'"),
    ):
        with pytest.raises(SpecError, match=r"Choose another name.*--resume") as refusal:
            fleet.submit(changed, **{**same, **options})
        assert said in str(refusal.value)
    assert "and now has `true`" in sent(cluster, command="true", **same).status()["reason"]
    script("decay: 2", "settings.yaml")
    file = script(json.dumps({"command": command, **same}), "job.json")
    assert "settings.yaml has changed" in cli("submit", file, code=2).stderr

    resumed = finished(fleet.get_job(cli("submit", "--resume", file).stdout.strip()))
    assert "settings.yaml has changed" in log_of(resumed)
    assert "resume" not in resumed.status()["spec"]
    operational = {"cpus_per_worker": 2, "max_failures": 1, "env": {"SEED": "1", "NCCL_DEBUG": "WARN"}}
    again = finished(fleet.submit(["python3", "./train.py", *command[1:]], **{**same, **operational}))
    assert contents(again.checkpoint())["runs"] == "3"


def test_edited_code_repairs_a_failed_run_and_does_not_pass_for_a_finished_one(cluster, tmp_path):
    source = "import model; save({}, {'n': int(load('n', 0)) + 1}); sys.exit(model.EXIT_CODE)"
    same = {"name": "run", "storage_path": tmp_path / "runs"}
    script("EXIT_CODE = 1", "model.py")
    run(source, "failed", **same)
    script("EXIT_CODE = 0", "model.py")
    repaired = run(source, **same)
    assert (contents(repaired.checkpoint()), "model.py has changed" in log_of(repaired)) == ({"n": "2"}, True)

    script("EXIT_CODE = 0\nLR = 2", "model.py")
    with pytest.raises(SpecError, match=r"has finished.*model\.py has changed"):
        start(source, **same)
    script("# Only a remark.\nEXIT_CODE =  0", "model.py")
    start(source, workers=99, **same)


def test_a_trainers_run_refuses_another_config_or_starting_point_and_names_the_one_that_it_passes_over(cluster):
    def loop(config):
        report_files({}, {"w": f"{contents(train.get_checkpoint())['w']} {config['lr']}"})

    def named(lr, origin, **options):
        first = train.Checkpoint.from_directory(origin)
        return trainer(loop, config={"lr": lr}, start=first, name="run", storage_path="runs", **options).submit()

    script("base", "base/w"), script("other", "other/w")
    finished(named(1, "base"))
    with pytest.raises(SpecError, match=r"train_loop_config\.lr was 1, and is now 5"):
        named(5, "base")
    with pytest.raises(SpecError, match=r"start_from was .*/base, and is now .*/other"):
        named(1, "other")
    job = finished(named(5, "base", resume=True))
    assert contents(job.checkpoint()) == {"w": "base 1 5"}
    assert f"and not from resume_from_checkpoint ({os.path.abspath('base')})" in log_of(job)


def test_resume_is_refused_where_there_is_no_run_for_it_to_continue(cluster):
    with pytest.raises(SpecError, match="needs both name and storage_path"):
        fleet.submit("true", name="label", resume=True)
    assert "needs both name" in sent(cluster, command="true", resume=True).status()["reason"]
    with pytest.raises(SpecError, match=r"Tuner\.restore"):
        tune.Tuner(lambda config: 1, run_config=tune.RunConfig("s", "sweeps", resume=True)).submit()


@dataclasses.dataclass
class Optimizer:
    lr: float = 1.0


def training(lr=1, width=8, rows=4):
    arguments, table = argparse.Namespace(lr=lr), numpy.arange(rows)

    class Model:
        size = width

    return lambda: (arguments.lr, Model(), table)


@pytest.mark.parametrize(
    ("function", "config", "said"),
    [
        (training(), {"optimizer": Optimizer(2)}, "train_loop_config.optimizer.lr was 1, and is now 2"),
        (training(), {"optimizer": Optimizer(), "sizes": {2, 1}}, "train_loop_config.sizes was not given, and is now"),
        (training(lr=0.5), {"optimizer": Optimizer()}, "arguments.lr was 1, and is now 0.5"),
        (training(width=9), {"optimizer": Optimizer()}, "Model.size was 8, and is now 9"),
        (training(rows=5), {"optimizer": Optimizer()}, "table has changed"),
        (training(), {"optimizer": Optimizer(1)}, None),
    ],
)
def test_a_change_is_found_in_a_config_object_and_in_what_a_function_captures(function, config, said):
    def submission(function, config):
        spec = parse_spec({"command": "-"}).model_dump()
        return run_inputs.Submission(spec, function_inputs.of_trainer(function, config, {}))

    pair = submission(training(), {"optimizer": Optimizer()}), submission(function, config)
    changes = [*run_inputs.setting_changes(*pair), *run_inputs.code_changes(*pair)]
    assert [said in change for change in changes] == ([True] if said else [])


def changes_between(before, now):
    """Those that make it another run, and those that only a finished run refuses."""
    spec = parse_spec({"command": "-"}).model_dump()
    pair = run_inputs.Submission(spec, before), run_inputs.Submission(spec, now)
    return run_inputs.setting_changes(*pair), run_inputs.code_changes(*pair)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.full((3,), n))),
        lambda n: torch.nn.CrossEntropyLoss(weight=torch.tensor([1.0, n])),
        lambda n: pandas.DataFrame({"a": range(500), "b": [["x", n if row == 250 else 0] for row in range(500)]}),
        lambda n: pandas.Series(["a", str(n)]),
        lambda n: pyarrow.table({"a": [n if row == 250 else 0 for row in range(500)]}),
    ],
)
def test_other_data_in_a_config_is_a_change_and_equal_data_is_not(make):
    first, same, other = (function_inputs.of_trainer(print, {"x": make(n)}, {}) for n in (1, 1, 2))
    assert changes_between(first, same) == ([], [])
    assert changes_between(first, other)[1]


def test_other_layers_make_another_run_and_fresh_weights_do_not():
    def described(dropout):
        layers = torch.nn.Linear(2, 2), torch.nn.LazyLinear(2), torch.nn.Dropout(dropout)
        return function_inputs.of_trainer(print, {"model": torch.nn.Sequential(*layers)}, {})

    assert changes_between(described(0.1), described(0.1)) == ([], ["the state of train_loop_config.model has changed"])
    assert changes_between(described(0.1), described(0.2))[0] == ["train_loop_config.model has changed"]


@pytest.mark.parametrize(
    ("command", "edited", "text", "said"),
    [
        ("sh run.sh", "conf/exp.yaml", "lr: 2", "conf/exp.yaml"),
        ("python train.py conf/exp.yaml", "base.yaml", "lr: 2", "base.yaml"),
        ("python train.py conf/exp.yaml", "conf/tagged.yaml", "lr: 2", "conf/tagged.yaml"),
        ("python train.py @args.txt", "args.txt", "--lr=2", "args.txt"),
        ("python train.py @args.txt", "base.yaml", "lr: 2", "base.yaml"),
        ("python train.py --config x.py", "x.py", "lr = 2", "x.py"),
        ("python train.py configs/y.py", "x.py", "lr = 2", "x.py"),
        ("sh run.sh", "base.yaml", "# Tuned.\n\nlr:   1  # Or 2.", None),
        ("sh run.sh", "scores.yaml", "loss: 0", None),
        ("sh run.sh", "train.py", "mended = True", None),
        ("python train.py --config x.py", "x.py", "lr = 1  # Or 2.", None),
    ],
)
def test_a_config_is_a_setting_however_the_command_reaches_it(command, edited, text, said):
    for name, content in {
        "train.py": "",
        "run.sh": 'python train.py \\\n --config "conf/exp.yaml"',
        "conf/exp.yaml": "_base_: [exp.yaml, ../base.yaml]\nmodel: !include tagged.yaml\noutput: scores.yaml",
        "args.txt": "--config\nbase.yaml",
        "configs/y.py": "_base_ = ['../x.py']",
        "x.py": "lr = 1",
        **dict.fromkeys(("base.yaml", "conf/tagged.yaml", "scores.yaml"), "lr: 1"),
    }.items():
        script(content, name)
    before = source_inputs.of_command(command.split(), Path.cwd())
    script(text, edited)
    settings, _ = changes_between(before, source_inputs.of_command(command.split(), Path.cwd()))
    assert settings == ([f"{said} has changed"] if said else [])


def test_a_shell_variable_counts_if_the_code_names_it_and_it_is_no_credential_or_detail_of_the_session(monkeypatch):
    script("import os; [os.environ[name] for name in ('LR', 'HF_MODEL', 'HF_HOME', 'HF_TOKEN', 'SLURM_JOB_ID')]")
    script("python train.py --decay ${DECAY:-0}", "run.sh")

    def described(value):
        for name in ("LR", "HF_MODEL", "DECAY", "HF_HOME", "HF_TOKEN", "SLURM_JOB_ID", "UNREAD", "APP_SEED"):
            monkeypatch.setenv(name, value)
        return source_inputs.of_command(["sh", "run.sh"], Path.cwd())

    settings, _ = changes_between(described("first-value"), described("second-value"))
    assert settings == [f"the variable {name} has changed" for name in ("APP_SEED", "DECAY", "HF_MODEL", "LR")]


def test_a_job_that_adds_nothing_to_a_finished_run_says_whose_result_it_returns(cluster, tmp_path):
    orders = tmp_path / "orders"
    source = f"step = int(open({str(orders)!r}).read()); step and save({{'step': step}}, {{'w': step}})"

    def continued(step):
        orders.write_text(str(step))
        return run(source, name="run", storage_path=tmp_path / "runs")

    first, idle, saved_again, trained = map(continued, (5, 0, 5, 6))
    for job in (idle, saved_again):
        said = f"returns the result of the earlier job {first.id}"
        assert (said in log_of(job), said in str(job.status()["warnings"])) == (True, True)
        assert job.result().reused_from == first.id
    assert (first.result().reused_from, trained.result().reused_from) == (None, None)


def test_a_description_holds_no_credential_and_survives_an_object_that_cannot_be_read():
    class Awkward:
        __slots__ = ()

        def __repr__(self):
            raise RuntimeError

    class Settings:
        def __init__(self):
            self.lr = 2

    config = {"hf_token": "not-to-be-stored", "variables": os.environ, "odd": Awkward(), "settings": Settings()}
    assert function_inputs.of_trainer(lambda: None, config, {}).config == {
        "train_loop_config.odd": "Awkward",
        "train_loop_config.settings": "Settings",
        "train_loop_config.settings.lr": "2",
    }


def test_a_functions_description_is_the_same_in_another_process_and_after_a_remark():
    source = """
        import dataclasses, json, logging, pathlib
        from fleet.train import function_inputs
        NAMES, LOG = {"a", "b", "c"}, logging.getLogger("mine")
        class Model:
            def step(self):
                return "x" in {"x", "y", "z"} and 0.1
        def loop(config):
            import helper
            LOG.info([Model().step() for _ in NAMES])
        inputs = function_inputs.of_trainer(loop, {"kind": Model, "out": pathlib.Path("o"), "lock": object()}, {})
        print(json.dumps(dataclasses.asdict(inputs)))
    """

    def described(text, seed):
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        return json.loads(subprocess.check_output([sys.executable, script(text)], env=environment))

    script("", "helper.py")
    first = described(source, "1")
    assert first == described(source.replace("import helper", "import helper  # Ours.\n"), "2")
    edited = described(source.replace("0.1", "0.2"), "1")["code"]
    assert [name for name in edited if edited[name] != first["code"][name]] == ["the code of Model.step"]
    assert "helper.py" in edited


def test_a_commands_inputs_are_the_files_that_it_imports_and_reads_and_not_those_that_it_writes():
    script("from . import net\nimport os\nopen('conf/base.yaml')", "package/__main__.py")
    for name in ("package/__init__.py", "package/net.py", "unused.py", "conf/base.yaml", "a.json", "scores.json"):
        script("", name)
    inputs = source_inputs.of_command(["python", "-m", "package", "--config", "a.json", "-o=scores.json"], Path.cwd())
    assert list(inputs.config_files) == ["a.json"]
    assert {"package/__main__.py", "package/net.py", "conf/base.yaml"} <= inputs.code.keys()
    assert "unused.py" not in inputs.code


def test_a_run_is_in_the_folder_of_its_name_and_one_that_the_first_release_began_stays_where_it_is(cluster, s3):
    name, source = "team/lr=0.1, réseau 10:30?", "save({'n': (n := int(load('n', 0)) + 1)}, {'n': n})"
    bucket = s3.prefix()
    run(source, name=name, storage_path=bucket).result()
    assert train.Result.from_path(f"{bucket}/{name}").metrics == {"n": 1}
    tune.Tuner(lambda config: 1, run_config=tune.RunConfig(name=name, storage_path="sweeps")).submit().result()
    assert tune.Tuner.can_restore(os.path.join("sweeps", name))

    run(source, name="old", storage_path="runs").result()
    shutil.move("runs/old", encoded := f"runs/{layout.segment(name)}")
    next(Path(encoded).glob("jobs/*/inputs.json")).unlink()
    job = start(source, name=name, storage_path="runs", resume=True)
    assert (job.result().metrics, job.result().path) == ({"n": 2}, os.path.abspath(encoded))


@pytest.mark.parametrize("name", ["..", "../up", "/etc", "a//b", "a/checkpoints", "a\nb", "é" * 200])
def test_a_name_leads_neither_out_of_the_storage_path_nor_into_another_run(name):
    assert layout.run_folder("/runs", name) == f"/runs/{layout.segment(name)}"


def test_a_job_starts_from_another_by_its_id_its_name_or_its_folder(cluster, tmp_path):
    donor = run(SCORES, name="donor", storage_path="runs", **BY_LOSS)
    donor.result()
    best, latest = donor.checkpoint("best").path, donor.checkpoint().path
    os.makedirs(f"{donor.id}/outputs")  # As `fleet download` leaves it.
    for given, expected in {
        donor: latest,
        donor.id: latest,
        f"{donor.id}:best": best,
        "donor:latest": latest,
        "runs/donor": latest,
        "runs/donor/checkpoints": latest,
        "runs/donor:best": best,
        f"{cluster.storage}/jobs/{donor.id}:best": best,
        donor.checkpoints()[1]["id"]: best,
        os.path.dirname(best): best,
    }.items():
        assert start_of(given) == expected, given
    assert sent(cluster, command="true", start_from="donor:best").status()["spec"]["start_from"] == best
    script("", "donor/unrelated")
    file = script("command: 'true'\nstart_from: donor", "jobs/job.yaml")
    assert fleet.submit(file).status()["spec"]["start_from"] == latest
    job = trainer(lambda: contents(train.get_checkpoint()), start_from="donor:best").submit()
    assert job.result().return_value == {"w": "1"}
    assert f"it starts from {best}" in log_of(job)

    later = run("save({'loss': 0}, {'w': 0})", name="donor", storage_path="runs", resume=True, **BY_LOSS)
    assert (start_of(donor.id), start_of("runs/donor")) == (latest, later.checkpoint().path)


def test_a_start_that_is_no_checkpoint_is_refused_with_the_cause(cluster):
    empty, unscored = run("pass", name="empty", storage_path="runs"), start("save({}, {'w': 1}); wait_for('end')")
    empty.result(), until(unscored.checkpoints)
    script("", "plain/w")
    for given, options, said in (
        ("absent", {}, "no job has that id or name"),
        (empty.id, {}, "has no checkpoints"),
        ("runs/empty", {}, "has no checkpoints"),
        ("runs", {}, "holds whole runs"),
        ("./plain:best", {}, "is neither"),
        (f"{unscored.id}:best", {}, "has no checkpoint score"),
        (f"{unscored.id}:best", {"after": unscored.id}, "has no checkpoint score"),
    ):
        with pytest.raises(SpecError, match=said):
            fleet.submit("true", start_from=given, **options)


@pytest.mark.parametrize("where", [{}, {"name": "donor", "storage_path": "runs"}], ids=["the fleet's", "a run's"])
def test_a_checkpoint_without_its_manifest_is_refused_and_a_download_of_it_is_not(cluster, where):
    donor = run("save({}, {'w': 1, 'deep/w': 2})", **where)
    donor.result()
    (saved,) = donor.checkpoints()
    path, slot = saved["path"], saved["path"].rpartition("/")[0]
    (download, *_) = donor.download(f"checkpoints/{saved['id']}")
    root = open_storage(path.partition("/checkpoints/")[0])
    root.put(layout.manifest(saved["id"]), b"{")
    with pytest.raises(fleet.FleetError, match="is damaged"):
        fleet.submit("true", start_from=slot)
    root.delete(layout.manifest(saved["id"]))
    for given in (path, slot, f"{path}/deep"):
        with pytest.raises(fleet.FleetError, match=r"has no manifest .* `fleet checkpoints`"):
            fleet.submit("true", start_from=given)
    with pytest.raises(fleet.FleetError, match="has no manifest"):
        train.Checkpoint(path).to_directory()
    with pytest.raises(fleet.FleetError, match="has no manifest"), train.Checkpoint(path).as_directory():
        pass
    run("assert Path(train.get_checkpoint().path, 'w').read_text() == '1'", start_from=download)


def test_a_job_fails_if_its_start_loses_its_manifest_while_it_waits(cluster):
    donor, blocker = run("save({}, {'w': 1})"), start("wait_for('end')")
    (saved,) = donor.checkpoints()
    job = start("pass", start_from=saved["path"], after=blocker.id)
    open_storage(saved["path"].partition("/checkpoints/")[0]).delete(layout.manifest(saved["id"]))
    Gate.open("end")
    assert (job.wait(60), "has no manifest" in job.status()["reason"]) == ("failed", True)


def test_the_chosen_checkpoint_outlasts_retention_and_one_that_goes_during_submission_is_replaced(cluster, monkeypatch):
    source = "[(wait_for(gate), save({}, {'w': gate})) for gate in ('one', 'two', 'three')]"
    donor, choose = start(source, keep_checkpoints=1), selection.choose
    Gate.open("one")
    first = until(donor.checkpoints)[0]["path"]

    def choose_slowly(*arguments):
        chosen = choose(*arguments)
        Gate.open("two")
        until(lambda: not open_storage(first).keys(""), "retention to delete the first checkpoint")
        return chosen

    monkeypatch.setattr(selection, "choose", choose_slowly)
    start("wait_for('end')", resources_per_worker={"licence": 1})
    heir = start("train.log({'from': load('w')})", start_from=donor.id, resources_per_worker={"licence": 1})
    Gate.open("three")
    finished(donor)
    Gate.open("end")
    assert reported(finished(heir)) == [{"from": "two"}]


def test_a_sweep_ranks_by_its_own_mode_lends_its_best_and_has_its_trials_found_by_name(cluster):
    def trial(config):
        for loss in (config["x"], 9):
            report_files({"val_loss": loss}, {"w": loss})

    saving = tune.CheckpointConfig(1, "val_loss")
    sweep = tune.Tuner(
        trial,
        param_space={"x": tune.grid_search([1, 2])},
        tune_config=tune.TuneConfig(metric="val_loss", mode="min"),
        run_config=tune.RunConfig(name="search", storage_path="sweeps", checkpoint_config=saving),
    ).submit()
    sweep.result()
    for given in (sweep.id, "search:best", "sweeps/search"):
        assert contents(train.Checkpoint(start_of(given))) == {"w": "1"}
    second = sweep.trials()[1]
    assert fleet.get_job(second["name"]).id == second["job"]
    assert fleet.get_job(second["job"]).status()["spec"]["params"] == {"x": 2}
    assert fleet.get_job("search").id == sweep.id


def test_a_job_is_found_by_the_name_that_it_is_shown_by_however_old_it_is(cluster):
    unnamed, older, newer = fleet.submit(script("pass", "shown.py")), *(run("pass", name="aged") for _ in range(2))
    assert fleet.get_job("shown.py").id == unnamed.id
    storage, redis = open_storage(cluster.storage), cluster.redis.client
    for job in (unnamed, older, newer):
        job.result()
        redis.pipeline().zrem(keys.JOBS, job.id).delete(keys.record(job.id)).execute()  # As 1,000 newer jobs would.
    assert (fleet.get_job("shown.py").id, fleet.get_job("aged").id) == (unnamed.id, newer.id)
    storage.delete(names.entry(unnamed._record()))  # The first release kept no index.
    assert History(redis, lambda: storage).find("shown.py") == unnamed.id
    with pytest.raises(JobNotFoundError):
        fleet.get_job("shown")


def test_the_spec_that_status_prints_runs_the_same_code_again(cluster):
    first = finished(fleet.submit(script("print('as first sent')"), params={"lr": 1e-3}))
    function = finished(trainer(lambda: print("from the pickle")).submit())
    script("print('edited since')")
    spec = json.loads(cli("status", first.id, "--json").stdout)["spec"]
    again = finished(fleet.submit(script(json.dumps(spec), "spec.json")))
    assert ("as first sent" in log_of(again), again.status()["spec"]) == (True, spec)
    assert "as first sent" in cli("run", "--set", f"code={spec['code']}", "train.py").stdout
    assert "from the pickle" in log_of(finished(fleet.submit(function.status()["spec"])))

    with pytest.raises(SpecError, match="code: the fleet's storage has no"):
        fleet.submit("train.py", code="0" * 64)
    submitter = {"python": "python", "environment_file": "variables.json"}
    with pytest.raises(SpecError, match="unknown key 'submitter'"):
        fleet.submit("train.py", submitter=submitter)
    assert "unknown key 'submitter'" in sent(cluster, command="true", submitter=submitter).status()["reason"]


@pytest.mark.parametrize("score", ["val_loss", "eval/WER", "valLoss", "top1_error", "perplexity", "cross-entropy"])
def test_a_loss_with_no_order_is_refused(score):
    with pytest.raises(SpecError, match="with no order"):
        parse_spec({"command": "a", "checkpoint_score": score})
    assert parse_spec({"command": "a", "checkpoint_score": score, "checkpoint_order": "max"}).checkpoint_order == "max"


@pytest.mark.parametrize("score", ["accuracy", "score", "neg_mean_squared_error", "dice", "lossless_rate"])
def test_any_other_score_is_ranked_highest_first(score):
    assert parse_spec({"command": "a", "checkpoint_score": score}).checkpoint_order == "max"


def test_a_loss_with_no_order_is_refused_by_every_way_in(cluster):
    unordered = train.CheckpointConfig(1, "val_loss")
    for submit in (
        trainer(lambda: None, checkpoint_config=unordered).submit,
        tune.Tuner(lambda config: 1, run_config=tune.RunConfig(checkpoint_config=unordered)).submit,
        lambda: tune.run(lambda config: 1, checkpoint_score_attr="val_loss"),
        lambda: fleet.submit(script("command: 'true'\ncheckpoint_score: val_loss", "job.yaml")),
    ):
        with pytest.raises(SpecError, match="'val_loss' with no order"):
            submit()
    assert "with no order" in sent(cluster, command="true", checkpoint_score="val_loss").status()["reason"]


def test_keeping_the_latest_checkpoint_keeps_the_best_too(cluster):
    job = run(SCORES, **BY_LOSS)
    job.result()
    cli("gc", job.id, "--keep", "latest")
    assert [each["metrics"]["loss"] for each in job.checkpoints()] == [1, 2]
