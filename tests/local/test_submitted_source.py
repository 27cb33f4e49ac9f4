"""A job on the local fleet runs in its submitter's folder, and yet runs the code that was submitted."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from celery import Celery

import fleet
from fleet.client import connection
from fleet.local.local_fleet import LocalFleet
from fleet.store.redis import keys
from fleet.system.settings import Settings
from tests.harness import cli, log_of, script, until


@pytest.fixture(scope="module")
def _home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    variables = {**os.environ, "FLEET_HOME": str(home)}
    cli("up", "--cpus", 4, env=variables)
    yield home
    cli("down", env=variables)


@pytest.fixture(autouse=True)
def _local_fleet(_isolated, _home, monkeypatch):
    monkeypatch.setenv("FLEET_HOME", str(_home))


TRAIN = """
    import inspect, multiprocessing, os, sys, time
    from pathlib import Path

    def in_child():
        import model
        print("child", "submitted", model.VALUE, flush=True)

    if __name__ == "__main__":
        if os.environ["FLEET_ATTEMPT"] == "1":
            Path("started-" + os.environ["FLEET_JOB_ID"]).touch()
            while not Path("edited").exists():
                time.sleep(0.01)
            sys.exit(1)
        import model, moved.layers, loose.deep.part
        print("main", "submitted", model.VALUE, moved.layers.VALUE, loose.deep.part.VALUE, flush=True)
        print("source", inspect.getsource(model).strip(), flush=True)
        print("config", Path(sys.argv[1]).read_text(), open("conf/optimizer/adam.yaml").read(), flush=True)
        print("data", (Path(__file__).parent / "data.txt").read_text(), flush=True)
        child = multiprocessing.get_context("spawn").Process(target=in_child)
        child.start()
        child.join()
"""


def test_a_retry_runs_the_submitted_script_modules_and_config_on_the_folders_present_data():
    script(TRAIN)
    script("#!/bin/sh\necho shell submitted $0\npython train.py $1\n", "run.sh")
    Path("run.sh").chmod(0o755)
    for name in ("model.py", "moved/__init__.py", "moved/layers.py", "loose/deep/part.py"):
        script("VALUE = 1\n", name)
    for name in ("lr.yaml", "conf/optimizer/adam.yaml", "data.txt"):
        script("1", name)
    jobs = [fleet.submit(command, max_failures=1) for command in ("train.py lr.yaml", "./run.sh lr.yaml")]
    until(lambda: all(Path(f"started-{job.id}").exists() for job in jobs), "the first attempts")
    for name in ("train.py", "run.sh"):
        script(Path(name).read_text().replace("submitted", "edited"), "new")
        shutil.copymode(name, "new")
        Path("new").replace(name)
    script("VALUE = 2\n", "model.py")
    Path("moved").rename("elsewhere")
    shutil.rmtree("loose")
    for name in ("lr.yaml", "conf/optimizer/adam.yaml", "data.txt", "edited"):
        script("2", name)
    for job in jobs:
        assert job.wait(200) == "succeeded", log_of(job)
        for line in ("main submitted 1 1 1", "child submitted 1", "source VALUE = 1", "config 1 1", "data 2"):
            assert line in log_of(job)
        assert "uses these files as they were submitted" in log_of(job)
    assert log_of(jobs[1]).count("shell submitted ./run.sh") == 2
    assert subprocess.check_output([sys.executable, "-c", "import model; print(model.VALUE)"]) == b"2\n"
    until(lambda: not os.listdir(LocalFleet(Settings.load()).environments), "the snapshots to be deleted")


def test_a_late_read_gets_the_submitted_file_unless_the_job_itself_has_written_it():
    writers = {
        "itself": "Path('itself.py').write_text(NEW)",
        "renamed": "Path('draft').write_text(NEW); os.replace('draft', 'renamed.py')",
        "by_python": "subprocess.run([sys.executable, 'generate.py', 'by_' + 'python.py', NEW])",
        "by_program": "subprocess.check_output(['cp', 'itself.py', 'by_program.py'])",
        "by_shell": "os.system('cp itself.py by_shell.py')",
    }
    for name in ("late", "removed", *writers):
        script("VALUE = 'submitted'", f"{name}.py")
    script("import sys; open(sys.argv[1], 'w').write(sys.argv[2])", "generate.py")
    script("submitted", "lr.yaml")
    source = f"""
        import importlib.util, os, subprocess, sys, time
        from pathlib import Path
        NEW = "VALUE = 'fresh'"
        {"; ".join(writers.values())}
        os.remove("removed.py")
        service = subprocess.Popen(["sleep", "1000"])
        Path("started").touch()
        while not Path("edited").exists():
            time.sleep(0.01)
        print("own", *(__import__(name).VALUE for name in {list(writers)}), importlib.util.find_spec("removed"))
        import late
        print("others", late.VALUE, open(sys.argv[1]).read(), "late.py")
        service.kill()
    """
    job = fleet.submit([script(source), "lr.yaml"])
    until(Path("started").exists, "the job")
    script("VALUE = 'edited'", "late.py"), script("edited", "lr.yaml")
    Path("edited").touch()
    assert job.wait(200) == "succeeded", log_of(job)
    assert "own fresh fresh fresh fresh fresh None" in log_of(job)
    assert "others submitted submitted" in log_of(job)


def test_a_job_reads_what_its_shell_its_earlier_attempts_and_the_jobs_before_it_wrote_but_no_edit():
    names = ("first.yaml", "second.py", "before.yaml", "between.yaml", "configs/attempt.yaml", "edited.yaml")
    for name in names:
        script("stale", name)
    source = """
        import os, sys
        if os.environ["FLEET_ATTEMPT"] == "1":
            open("configs/attempt.yaml", "w").write("fresh")
            sys.exit(1)
        import second
        print("read", second.VALUE, *(open(name).read().strip() for name in sys.argv[1:]))
    """
    script(source), script("open('second.py', 'w').write('VALUE = 2')", "generate.py")
    shell = f"""
        [ $FLEET_ATTEMPT = 1 ] && echo fresh > before.yaml && python -c pass && echo fresh > between.yaml
        python train.py {" ".join(name for name in names if name != "second.py")}
    """
    gate = fleet.submit([script("import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)", "gate.py")])
    first = fleet.submit(["sh", "-c", "echo fresh > first.ya$0", "ml"], after=gate.id)
    fleet.submit("generate.py", after=first.id, name="generator")
    job = fleet.submit(["sh", script(shell, "run.sh")], after="generator", max_failures=1)
    until(lambda: gate.status()["state"] == "running", "the first job")
    script("edited", "edited.yaml")
    until(lambda: time.time() > Path("edited.yaml").stat().st_ctime + 0.1, "the file's clock to move on")
    Path("go").touch()
    assert job.wait(200) == "succeeded", log_of(job)
    assert "read 2 fresh fresh fresh fresh stale" in log_of(job)


def test_a_job_reads_what_a_job_from_the_queue_wrote_before_it():
    script("stale", "lr.yaml")
    command = ["sh", "-c", f"cd {os.getcwd()}; until [ -e go ]; do sleep 0.01; done; echo fresh > lr.yaml"]
    with (
        connection.current().using() as redis,
        Celery(broker=LocalFleet(Settings.load()).info.redis_url, set_as_current=False) as app,
    ):
        first = app.send_task("fleet.submit", [{"command": command}], queue="fleet").id
        until(lambda: redis.exists(keys.record(first)), "the first job")
    job = fleet.submit([script("print('read', open('lr.yaml').read())"), "lr.yaml"], after=first)
    Path("go").touch()
    assert job.wait(200) == "succeeded", log_of(job)
    assert "read fresh" in log_of(job)


def test_every_trial_of_a_sweep_scores_with_the_submitted_module():
    script("def loss(x): return x", "scoring.py")
    source = """
        import os, time
        import scoring
        from fleet import tune

        HERE = os.getcwd()

        def objective(config):
            open(f"{HERE}/started", "w").close()
            while not os.path.exists(f"{HERE}/edited"):
                time.sleep(0.01)
            return {"loss": scoring.loss(config["x"])}

        one_by_one = tune.TuneConfig(max_concurrent_trials=1)
        print(tune.Tuner(objective, param_space={"x": tune.grid_search([1, 2])}, tune_config=one_by_one).submit().id)
    """
    sweep = fleet.get_job(subprocess.check_output([sys.executable, script(source, "search.py")], text=True).strip())
    until(Path("started").exists, "the first trial")
    script("def loss(x): return 0", "scoring.py")
    Path("edited").touch()
    assert sweep.wait(200) == "succeeded", log_of(sweep)
    assert [trial["metrics"]["loss"] for trial in sweep.trials()] == [1, 2]
