"""Whole programs, each in an interpreter of its own: scripts, a notebook, and one written for Ray."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

from jupyter_client import KernelManager

import fleet
from fleet.system.files import socket_folder
from tests.harness import script

WRITTEN_FOR_RAY = """
import os
import tempfile

import torch
from torch.utils.data import DataLoader, TensorDataset

import ray
import ray.train.torch
from ray.train import Checkpoint, CheckpointConfig, FailureConfig, RunConfig, ScalingConfig


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def forward(self, points):
        return self.layer(points)


def train_func(config):
    ray.train.torch.enable_reproducibility()
    points = torch.randn(256, 2)
    data = DataLoader(TensorDataset(points, (points[:, 0] > points[:, 1]).long()), batch_size=16, shuffle=True)
    data = ray.train.torch.prepare_data_loader(data)
    model = ray.train.torch.prepare_model(Classifier())
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    context = ray.train.get_context()
    assert ray.train.get_checkpoint() is None
    for epoch in range(config["epochs"]):
        if context.get_world_size() > 1:
            data.sampler.set_epoch(epoch)
        for inputs, labels in data:
            loss = torch.nn.functional.cross_entropy(model(inputs.to(ray.train.torch.get_device())), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if context.get_world_rank() == 0:
                torch.save(model.module.state_dict(), os.path.join(folder, "model.pt"))
                checkpoint = Checkpoint.from_directory(folder)
                print("finished epoch", epoch)
            metrics = {"loss": loss.item(), "epoch": epoch}
            ray.train.report(metrics, checkpoint=checkpoint, checkpoint_dir_name=f"epoch={epoch}")


ray.init()
result = ray.train.torch.TorchTrainer(
    train_func,
    train_loop_config={"lr": 1.0, "epochs": 3},
    scaling_config=ScalingConfig(num_workers=2, use_gpu=False, resources_per_worker={"CPU": 1}),
    run_config=RunConfig(
        name="halves",
        storage_path=os.path.abspath("results"),
        checkpoint_config=CheckpointConfig(num_to_keep=1),
        failure_config=FailureConfig(max_failures=1),
    ),
).fit()
model = Classifier()
with result.checkpoint.as_directory() as folder:
    model.load_state_dict(torch.load(os.path.join(folder, "model.pt")))
print("answer", result.metrics["epoch"], model(torch.tensor([[1.0, -1.0], [-1.0, 1.0]])).argmax(1).tolist())
ray.shutdown()
"""


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_a_program_written_for_ray_runs_once_the_name_is_replaced(cluster):
    done = python(script(WRITTEN_FOR_RAY.replace("ray.", "fleet.").replace(" ray", " fleet")))
    assert "finished epoch 2" in done.stdout
    assert "answer 2 [1, 0]" in done.stdout
    assert [path.parent.name for path in Path("results/halves").rglob("model.pt")] == ["epoch=2"]


def test_the_examples_in_the_manual_run(cluster, capsys):
    manual = "".join((Path(__file__).parents[2] / "docs" / page).read_text() for page in ("api.md", "loaders.md"))
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {"__name__": "__main__"})
    assert "worst loss: 1" in capsys.readouterr().out


def test_the_source_beside_a_script_travels_with_its_function(cluster):
    script("def double(number):\n    return 2 * number", "project/sums.py")
    script("OFFSET = 100", "project/workers/late.py")
    main = """
        import sums
        from fleet import train

        def loop():
            from workers.late import OFFSET
            train.report({"n": 4})
            return sums.double(21) + OFFSET, sums.__file__

        class Shown(train.UserCallback):
            def after_report(self, run_context, metrics, checkpoint):
                print("doubled", sums.double(metrics[0]["n"]))

        config = train.RunConfig(callbacks=[Shown()])
        value, origin = train.DataParallelTrainer(loop, run_config=config).fit().return_value
        print("value", value, origin != sums.__file__)
    """
    script("", "project/workers/__init__.py")
    done = python(script(main, "project/main.py"))
    assert "doubled 8" in done.stdout
    assert "value 142 True" in done.stdout


def test_a_submitted_run_outlives_its_submitter_and_another_process_reattaches(cluster):
    submitter = """
        import os, time
        from fleet import train

        def loop(config):
            while not os.path.exists(config["gate"]):
                time.sleep(0.01)
            train.report({"colour": os.environ["COLOUR"]})
            return "done"

        run = train.RunConfig(name="detached", worker_runtime_env={"env_vars": {"COLOUR": "red"}})
        gate = {"gate": os.path.abspath("gate")}
        print(train.DataParallelTrainer(loop, train_loop_config=gate, run_config=run).submit().id)
    """
    job = fleet.get_job(python(script(submitter)).stdout.strip())
    assert job.status()["finished_at"] is None
    assert fleet.get_job("detached").id == job.id
    Path("gate").touch()
    result = job.result(200)
    assert (result.metrics, result.return_value) == ({"colour": "red"}, "done")


def test_a_notebook_fits_what_its_cells_define_and_sees_the_output_and_the_errors(cluster, monkeypatch, tmp_path):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    script("SCALE = 3", "beside.py")
    sockets = socket_folder()
    kernel = KernelManager(transport="ipc", ip=str(sockets / "kernel"))
    kernel.start_kernel()
    client = kernel.client()

    def cell(source):
        shown = []
        reply = client.execute_interactive(
            textwrap.dedent(source), timeout=200, output_hook=lambda out: shown.append(out["content"].get("text", ""))
        )
        return reply["content"], "".join(shown)

    try:
        client.start_channels()
        client.wait_for_ready(200)
        cell("""
            import dataclasses, beside
            from fleet import train

            @dataclasses.dataclass
            class Score:
                value: float

            def loop(config):
                print("hello from rank", train.get_context().get_world_rank())
                return Score(beside.SCALE / config["by"])

            def fit(by):
                two = train.ScalingConfig(2)
                return train.DataParallelTrainer(loop, train_loop_config={"by": by}, scaling_config=two).fit()
        """)
        reply, shown = cell("assert fit(2).return_value == Score(1.5)")
        assert reply["status"] == "ok", reply
        assert "hello from rank 1" in shown
        reply, _ = cell("fit(0)")
        assert reply["ename"] == "WorkerGroupError"
        assert "ZeroDivisionError" in reply["evalue"]
        assert 'return Score(beside.SCALE / config["by"])' in reply["evalue"]
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
        sockets.rmdir()
