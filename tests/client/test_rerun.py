"""A rerun has the first job's code and settings, and none of its checkpoints or outputs."""

import os
import shutil
from pathlib import Path

import pytest

import fleet
from fleet import train, tune
from fleet.local.kept_sources import KeptSources
from fleet.local.local_fleet import LocalFleet
from fleet.model import layout, limits
from fleet.model.errors import SpecError
from fleet.store.objects.storage import open_storage
from fleet.system.settings import Settings
from tests.client.test_provenance import commit
from tests.harness import cli, log_of, run, script, until

SAVING = """
    import helper
    seen = {"args": sys.argv[1:], "params": json.loads(os.environ["FLEET_PARAMS"]), "code": helper.VERSION}
    save({**seen, "resumed": load("w")}, {"w": os.environ["FLEET_JOB_ID"]})
"""


def test_a_rerun_of_a_named_run_has_the_stored_code_and_neither_resumes_nor_overwrites_it(cluster, tmp_path):
    commit({"helper.py": ""})
    script("VERSION = 'first'\n", "helper.py")
    first = run(SAVING, name="kept", storage_path=tmp_path / "runs", params={"lr": 1, "v": "1.10"}, tags={"a": "1"})
    before = first.result().checkpoint.path
    script("VERSION = 'edited'\n", "helper.py")

    done = cli("rerun", "kept", "--set", "params.lr=1e-3", "--set", "tags.b=2.0", "--", "--set", "a b")
    second = fleet.get_job(done.stdout.removesuffix("\n"))
    expected = {"args": ["--set", "a b"], "params": {"lr": 0.001, "v": "1.10"}, "code": "first", "resumed": None}
    assert second.result(100).metrics == expected
    status = second.status()
    assert (status["tags"], status["rerun_of"]) == ({"a": "1", "b": "2.0"}, first.id)
    assert (status["git"], second.diff()) == (first.status()["git"], first.diff())
    assert repr(status["name"]) in done.stderr
    assert (fleet.get_job("kept").id, [each["path"] for each in first.checkpoints()]) == (first.id, [before])
    with pytest.raises(SpecError, match=r"the run at .*kept exists"):
        fleet.rerun(second, name="kept")


def test_the_code_outlasts_the_first_job_and_its_loss_is_named(new_cluster):
    own = new_cluster().start("a")
    first = run("print('from the stored code')")
    second = fleet.rerun(first, workers=64)
    cli("rm", first.id), cli("gc", "--min-age", "0s")
    third = fleet.rerun(second, workers=1)
    assert (third.wait(100), "from the stored code" in log_of(third)) == ("succeeded", True)

    open_storage(own.storage).delete(layout.blob(third.status()["spec"]["code"]))
    assert f"cannot rerun job {third.id}: its code is gone" in cli("rerun", third.id, code=2).stderr


def test_a_function_is_run_again_and_what_cannot_be_repeated_is_refused(cluster):
    def loop():
        train.report({"size": train.get_context().get_world_size()})

    function = train.DataParallelTrainer(loop).submit()
    assert fleet.rerun(function, workers=2).result(100).metrics == {"size": 2}
    shell, sweep = fleet.submit(["sh", "-c", "true"]), tune.Tuner(lambda _: {"x": 1}).submit()
    sweep.wait(100)
    for job, changes, complaint in (
        (function, {"args": "--lr 1"}, "no command to add arguments to"),
        (function, {"params": {"lr": 1}}, "config is pickled"),
        (shell, {"args": ["x"]}, "would not reach the program"),
        (shell, {"resume": True}, "cannot set resume"),
        (shell, {"working_dir": "."}, "cannot set working_dir"),
        (shell, {"worker": 2}, "did you mean 'workers'"),
        (sweep.id, {}, "it is a sweep"),
        (sweep.trials()[0]["job"], {}, "it is a trial"),
    ):
        with pytest.raises(SpecError, match=complaint):
            fleet.rerun(job, **changes)


def test_a_local_job_is_run_again_from_its_kept_source_in_a_folder_of_its_own():
    script("VERSION = 'first'\n", "pkg/helper.py"), script("key: 1", "configs/secrets.yaml")
    script("""
        import os, pkg.helper
        print(pkg.helper.VERSION, sorted(os.listdir()))
        open("out.txt", "w").write(os.environ["FLEET_JOB_ID"])
    """)
    first, local = fleet.submit(Path("train.py").absolute()), LocalFleet(Settings.load())
    first.result(100)
    until(lambda: not os.listdir(local.environments))
    os.remove("train.py"), shutil.rmtree("pkg")

    second = fleet.rerun(first)
    assert (second.wait(100), list(second.logs(0))) == ("succeeded", ["[rank 0] first ['pkg', 'train.py']"])
    assert Path("out.txt").read_text() == first.id
    cli("rm", first.id)
    assert local.source_of(first.id) is None


def test_a_local_rerun_reaches_neither_newer_code_nor_the_first_jobs_files_through_the_folders_path(monkeypatch):
    here = Path.cwd()
    monkeypatch.setenv("PYTHONPATH", str(here / "src")), monkeypatch.setenv("PWD", str(here))
    script("VERSION = 'first'\n", "src/helper.py"), script("rate: 1", "config.yaml")
    script("""
        import os, sys, helper
        print(helper.VERSION, open(sys.argv[1]).read())
        open(os.path.join(os.environ["PWD"], *sys.argv[2:]), "w").write(os.environ["FLEET_JOB_ID"])
    """)
    first = fleet.submit(["train.py", str(here / "config.yaml"), "out.txt"], name="first")
    sent = fleet.submit(["train.py", "config.yaml", "out.txt"], working_dir=".")
    absolute = fleet.submit(["train.py", "config.yaml", str(here / "absolute.txt")])
    function = train.DataParallelTrainer(lambda: (here / "function.txt").touch()).submit()
    for job in (first, sent, absolute, function):
        job.result(100)
    script("VERSION = 'edited'\n", "src/helper.py"), script("rate: 2", "config.yaml")

    for job in (first, sent):
        second = fleet.rerun(job)
        assert (second.wait(100), list(second.logs(0))) == ("succeeded", ["[rank 0] first rate: 1"])
    assert (Path("out.txt").read_text(), fleet.get_job("first").id) == (first.id, first.id)
    with pytest.raises(SpecError, match=r"its command names .*absolute.txt"):
        fleet.rerun(absolute)
    with pytest.raises(SpecError, match="was written while it ran"):
        fleet.rerun(function)


def test_the_local_fleet_keeps_only_the_newest_sources(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "KEPT_SOURCES", 2)
    for number in range(3):
        os.utime(snapshot := script("", "snapshot"), (number, number))
        KeptSources(tmp_path / "kept").keep(f"job{number}", Path(snapshot))
    assert sorted(os.listdir(tmp_path / "kept")) == ["job1", "job2"]
