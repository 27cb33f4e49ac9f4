"""What `import ray` gives under `python -m fleet.compat`."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.harness import script


def compat(source, *arguments, succeeds=True):
    script(source)
    command = [sys.executable, "-m", "fleet.compat", "train.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done


@pytest.fixture
def installed_ray(tmp_path, monkeypatch):
    """A package named ray, with its metadata, that fails whoever imports it."""
    site = tmp_path / "site"
    for name in ("ray/__init__.py", "ray/serve.py"):
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text("raise SystemExit('the installed Ray was imported')")
    (site / "ray-1.0.dist-info").mkdir()
    (site / "ray-1.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: ray\nVersion: 1.0\n")
    monkeypatch.setenv("PYTHONPATH", str(site))


def test_the_script_runs_as_python_would_run_it():
    source = "import os, sys; print(__name__, sys.argv, sys.path[0] == os.getcwd()); sys.exit(3)"
    done = compat(source, "-m", "a b", succeeds=False)
    assert (done.returncode, done.stdout) == (3, "__main__ ['train.py', '-m', 'a b'] True\n")
    missing = subprocess.run([sys.executable, "-m", "fleet.compat", "no.py"], capture_output=True, text=True)
    assert missing.stderr.startswith("there is no script no.py")


def test_libraries_find_a_ray_with_a_version_and_never_the_installed_one(installed_ray):
    compat("""
        import importlib.metadata, importlib.util, subprocess, sys
        assert importlib.util.find_spec("ray") and "ray" not in sys.modules
        import ray
        assert ray.__version__ == importlib.metadata.version("ray") != "1.0"
        assert "fleet.tune" not in sys.modules and "torch" not in sys.modules
        assert importlib.util.find_spec("ray.tune") and importlib.util.find_spec("ray.serve") is None
        assert not hasattr(ray, "remote") and hasattr(ray, "train")
        subprocess.run([sys.executable, "-c", "import ray.train"], check=True)
    """)


def test_what_is_absent_fails_by_name_with_what_to_use_instead(installed_ray):
    done = compat("""
        import ray
        for line in (
            "ray.remote", "from ray import remote", "import ray.serve", "from ray.train.tensorflow import Trainer",
            "from ray.tune.search.ax import AxSearch", "from ray.tune import checkpoint_dir", "ray.data.read_sql",
            "from ray.tune.examples.mnist_pytorch import ConvNet",
        ):
            try:
                exec(line)
            except (AttributeError, ImportError) as error:
                print(error)
    """)
    expected = [
        ("ray.remote", "no tasks or actors"),
        ("ray.remote", "no tasks or actors"),
        ("ray.serve", "does not serve"),
        ("ray.train.tensorflow", "TensorFlow is not supported"),
        ("ray.tune.search.ax", "Use OptunaSearch"),
        ("ray.tune.checkpoint_dir", "tune.report"),
        ("ray.data.read_sql", "docs/data.md"),
        ("ray.tune.examples", "Copy the file"),
    ]
    for line, (name, advice) in zip(done.stdout.splitlines(), expected, strict=True):
        assert f"has no {name}. " in line
        assert advice in line


def test_every_listed_path_imports_and_nothing_listed_as_absent_is_hidden():
    compat("""
        import importlib, ray
        for name in ray._MODULES:
            if "huggingface." not in name:
                assert importlib.import_module(name) is importlib.import_module(f"fleet.compat.{name}")
        import fleet.train
        assert ray.train.DataConfig is fleet.train.DataConfig
        assert ray.tune.search is importlib.import_module("ray.tune.search")
        assert ray.tune.suggest.hyperopt.HyperOptSearch is ray.tune.search.hyperopt.HyperOptSearch
    """)


def test_ranks_trials_drivers_and_their_children_get_the_face_on_a_fleet_of_other_nodes(cluster):
    done = compat("""
        import subprocess, sys
        import ray
        from ray import tune
        from ray.train import ScalingConfig
        from ray.train.torch import TorchTrainer

        def versions():
            code = "import ray; print(ray.__version__, end='')"
            return {"own": __import__("ray").__version__, "child": subprocess.getoutput(f'python -c "{code}"')}

        class Check(tune.Callback):
            def setup(self, **info):
                assert set(versions().values()) == {ray.__version__}

        ray.init(num_cpus=64, _temp_dir="/nowhere")
        assert ray.cluster_resources()["CPU"] == 4
        trained = TorchTrainer(lambda: ray.train.report(versions()), scaling_config=ScalingConfig(2)).fit()
        (tried,) = tune.Tuner(lambda _: versions(), run_config=tune.RunConfig(callbacks=[Check()])).fit()
        for metrics in (trained.metrics, tried.metrics):
            assert metrics["own"] == metrics["child"] == ray.__version__, metrics
    """)
    assert "this one has its own size" in done.stderr
    assert "fresh interpreters" not in done.stderr


def test_a_local_fleet_that_the_face_started_gives_other_programs_their_own_ray(installed_ray):
    Path("other.py").write_text("import importlib.util; print(importlib.util.find_spec('ray').origin)")
    plain = textwrap.dedent("""
        import fleet
        job = fleet.submit("other.py")
        assert job.wait() == "succeeded"
        print(*job.logs())
    """)
    done = compat(f"""
        import os, subprocess, sys, fleet, ray
        ray.init()
        job = fleet.submit("other.py")
        assert job.wait() == "succeeded"
        print(*job.logs())
        variables = {{**os.environ, "PYTHONPATH": {os.environ["PYTHONPATH"]!r}}}
        del variables["FLEET_COMPAT"]
        print(flush=True)
        subprocess.run([sys.executable, "-c", {plain!r}], env=variables, check=True)
    """)
    with_face, _, without = done.stdout.partition("\n\n")
    assert "fleet.compat.ray" in with_face
    assert "fresh interpreters" not in with_face
    assert "site/ray/__init__.py" in without


def test_a_program_for_an_older_release_resumes_from_dicts_and_gets_its_files(cluster, tmp_path):
    done = compat(f"""
        import json, os, ray
        from ray import air, train, tune
        from ray.air import Checkpoint, session
        from ray.train.torch import TorchTrainer
        from ray.tune.logger import CSVLoggerCallback

        def trial(config):
            begun = session.get_checkpoint().to_dict()["step"] if session.get_checkpoint() else 0
            for step in range(begun + 1, 4):
                saved = Checkpoint.from_dict({{"step": step}})
                metrics = {{"score": step * config["x"], "id": session.get_trial_id(), "begun": begun}}
                train.report(metrics, checkpoint=saved, checkpoint_upload_mode=train.CheckpointUploadMode.SYNC)
                assert begun or step < 2

        tune.register_trainable("named", trial)
        analysis = tune.run(
            "named", config={{"x": tune.grid_search([1, 2])}}, metric="score", mode="max", scheduler="fifo",
            local_dir={str(tmp_path)!r}, name="old", max_failures=1, trial_dirname_creator=str,
            trial_name_creator=lambda trial: trial.trainable_name,
            progress_reporter=tune.CLIReporter(metric_columns=["score"], sort_by_metric=True),
        )
        best = analysis.best_trial
        assert best.logdir.startswith({str(tmp_path)!r}) and best.last_result["id"] == best.trial_id
        assert best.last_result["begun"] == 2 and best.checkpoint.to_air_checkpoint().to_dict() == {{"step": 3}}
        assert json.load(open(os.path.join(best.logdir, "params.json"))) == {{"x": 2}}

        def endless(config):
            while True:
                session.report({{"lr": config["lr"], "ranks": session.get_world_size()}})

        result = TorchTrainer(
            endless, train_loop_config={{"lr": 0.5}}, scaling_config=air.ScalingConfig(num_workers=2),
            run_config=air.RunConfig(
                local_dir={str(tmp_path)!r}, stop={{"training_iteration": 3}}, callbacks=[CSVLoggerCallback()]
            ),
        ).fit()
        assert (result.metrics["lr"], result.metrics["ranks"]) == (0.5, 2)
        assert len(open(os.path.join(result.path, "progress.csv")).readlines()) == 4
    """)
    assert "trial_dirname_creator has no effect" in done.stderr


def test_the_bounds_of_floats_may_come_in_either_order_or_be_equal():
    compat("""
        import pickle
        from ray import tune
        from ray.tune.search import sample
        assert repr(tune.uniform(1e-2, 1e-5)) == "uniform(1e-05, 0.01)"
        assert repr(sample.qloguniform(lower=8, upper=2, q=2)) == "qloguniform(2.0, 8.0, 2.0)"
        assert tune.loguniform(0.1, 0.1).sample() == 0.1
        assert pickle.loads(pickle.dumps(tune.uniform)) is tune.uniform
    """)


def test_the_address_of_a_ray_cluster_is_refused_before_anything_connects():
    done = compat("import ray; ray.init('ray://127.0.0.1:9')", succeeds=False)
    assert "is the address of a Ray cluster" in done.stderr
