"""Launch layers, as far as they need neither DeepSpeed nor Horovod."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fleet
from fleet.model import layers
from fleet.model.errors import SpecError
from tests.harness import log_of, pids, reported, script

SHOW = "import json, os, sys; print(json.dumps({**os.environ, 'argv': sys.argv}))"


def under(layer, *words, expect="succeeded", **options):
    job = fleet.submit(["python3", "-m", layer if "_layer" in layer else f"fleet.launch.{layer}", *words], **options)
    assert job.wait(100) == expect, log_of(job)
    return job


def shown(job, rank=0):
    (line,) = [line for line in job.logs(rank) if '"argv"' in line]
    return json.loads(line.partition("] ")[2])


def outside(layer, *words, **variables):
    command = [sys.executable, "-m", f"fleet.launch.{layer}", *words]
    env = {**os.environ, **variables}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=100, check=False)


@pytest.mark.parametrize(
    ("words", "options", "trial", "command"),
    [
        ("t.py --trial x -- y", [], None, "python t.py --trial x -- y"),
        ("--autohorovod t.py -- y", [("autohorovod", None)], None, "python t.py -- y"),
        ("--max_restarts -1 --a=b -- python3 t.py", [("max-restarts", "-1"), ("a", "b")], None, "python3 t.py"),
        ("--module -- pkg.train x", [], None, "python -m pkg.train x"),
        ("--no_python -- ./t.py", [], None, "./t.py"),
        ("--mpi -- --autohorovod --trial=a.b:C", [("mpi", None), ("autohorovod", None)], "a.b:C", ""),
    ],
)
def test_command_line_is_read(words, options, trial, command):
    line = layers.parse(words.split())
    assert [(option.name, option.value) for option in line.options] == options
    assert (line.trial, line.command) == (trial, command.split())


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("python3 absent.py", "there is no script absent.py"),
        ("--role x -- absent.py", "there is no script absent.py"),
        ("", "nothing to run"),
        ("--nnodes 2 train.py", "--nnodes must be followed by --"),
        ("--trial a:B train.py", "train.py cannot follow it"),
        ("--trial model_def", "takes module:Class"),
    ],
)
def test_bad_command_line_is_refused_at_submission(cluster, words, complaint):
    with pytest.raises(SpecError, match=complaint):
        fleet.submit(f"python3 -m fleet.launch.torch_distributed {words}")


def test_each_of_eight_ranks_has_its_own_tagged_output(cluster):
    source = """
        import sys, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor(dist.get_rank()))
        print(f"out {dist.get_rank()} of {total}")
        print(f"err {dist.get_rank()}", file=sys.stderr)
        dist.barrier()
    """
    job = under("torch_distributed", "--nproc_per_node=3", "--", script(source), workers=8, cpus_per_worker=0.5)
    for rank in range(8):
        assert {f"[rank {rank}] out {rank} of 28", f"[rank {rank}] err {rank}"} <= set(job.logs(rank))
    (warning,) = [line for line in job.logs() if "--nproc_per_node has no effect" in line]
    assert warning.startswith("[rank 0] fleet: warning:")


def test_script_runs_in_the_warm_rank_as_it_would_without_a_layer(cluster):
    Path(".fleetignore").write_text("src/train.py\n")
    script("ANSWER = 42", "src/beside.py")
    source = """
        import multiprocessing, os, sys, beside

        def answer():
            return beside.ANSWER

        if __name__ == "__main__":
            from fleet import train
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                facts = {"answer": pool.apply(answer), "argv": sys.argv, "here": os.getcwd() in sys.path}
            train.report({**facts, "pid": os.getpid(), "warm": "torch" in sys.modules})
            raise KeyError("lost")
    """
    job = under("torch_distributed", "python3", script(source, "src/train.py"), "--", "x", expect="failed")
    assert reported(job) == [
        {"answer": 42, "argv": ["src/train.py", "--", "x"], "here": False, "pid": pids(job)[0], "warm": True}
    ]
    error = job.status()["error"]
    assert (error["type"], error["traceback"].count('File "')) == ("KeyError", 1)
    assert "src/train.py" in error["traceback"]


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("import os, sys; os.environ['MKL_NUM_THREADS'] = '1'; assert 'torch' not in sys.modules", "MKL_NUM_THREADS"),
        ("import cloudpickle; cloudpickle.OWN", "cloudpickle.py has the name of a module"),
    ],
    ids=["early variable", "shadowed module"],
)
def test_script_that_a_fork_would_change_starts_afresh(cluster, source, why):
    script("OWN = True", "shadow/cloudpickle.py")
    job = under("torch_distributed", script(source, "shadow/train.py" if "OWN" in source else "train.py"))
    assert why in log_of(job)


def test_any_executable_takes_the_ranks_place_and_can_report(cluster):
    name = script("from fleet import train; train.report({'rank': train.get_context().get_world_rank()})")
    job = under("torch_distributed", "sh", "-c", f"{sys.executable} {name}; echo pid $$; exit 7", expect="failed")
    assert f"[rank 0] pid {pids(job)[0]}" in job.logs()
    assert (reported(job), job.status()["error"]["exit_code"]) == ([{"rank": 0}], 7)


@pytest.mark.parametrize("layer", ["absent", "absent_layer"])
def test_missing_layer_fails_with_pythons_message(cluster, layer):
    job = under(layer, script("pass"), expect="failed")
    assert job.status()["error"]["exit_code"] == 1
    assert "No module named" in log_of(job)
    assert "exited with code 1" in log_of(job)


def test_deepspeed_layer_gives_its_launchers_variables(cluster):
    Path(".deepspeed_env").write_text("# Ours.\nPLAIN=a=b\nQUOTED='c d'\nPYTHONHASHSEED=5\nRANK=9\n")
    script(SHOW + "; assert 'torch' not in sys.modules", "pkg/train.py")
    words = ["--module", "--no_local_rank", "--launcher", "pdsh", "--", "pkg.train", "x"]
    job = under("deepspeed", *words, workers=2, placement="STRICT_SPREAD")
    names = ["RANK", "CROSS_RANK", "CROSS_SIZE", "LOCAL_SIZE", "DS_ACCELERATOR", "PLAIN", "QUOTED"]
    assert [shown(job, 1)[name] for name in names] == ["1", "1", "2", "1", "cpu", "a=b", "c d"]
    assert shown(job, 1)["argv"][1:] == ["x"]
    warnings = [line for line in job.logs() if "fleet: warning" in line]
    assert len(warnings) == 2
    assert "--launcher has" in warnings[0]
    assert "RANK in .deepspeed_env" in warnings[1]


def test_autohorovod_runs_one_rank_directly_with_its_tuning(cluster):
    options = ["--fusion-threshold-mb", "1", "--no-stall-check", "--autotune", "--gloo"]
    job = under("horovod", *options, "--", "--autohorovod", script(SHOW))
    given = {name: value for name, value in shown(job).items() if name.startswith(("HOROVOD_", "PMI_"))}
    assert given == {"HOROVOD_FUSION_THRESHOLD": "1048576", "HOROVOD_STALL_CHECK_DISABLE": "1", "HOROVOD_AUTOTUNE": "1"}
    assert "runs directly, with no MPI" in log_of(job)
    assert "--gloo has no effect" in log_of(job)


@pytest.mark.parametrize(("mpiexec", "complaint"), [("", "there is no mpiexec"), ("echo Open MPI", "another MPI's")])
def test_horovod_layer_says_that_it_needs_mpich(mpiexec, complaint):
    if mpiexec:
        Path(script(f"#!/bin/sh\n{mpiexec}", "mpiexec")).chmod(0o755)
    ended = outside("horovod", script("pass"), PATH=os.getcwd())
    assert ended.returncode == 1
    assert complaint in ended.stderr


def test_layer_starts_a_job_interpreter_that_lacks_fleet(cluster, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    name = script("import sys; print(sys.prefix)")
    job = under("deepspeed", name, python=str(tmp_path / "bare/bin/python"))
    assert f"[rank 0] {tmp_path / 'bare'}" in job.logs()
    job = under("deepspeed", "--trial", "a:B", python=str(tmp_path / "bare/bin/python"), expect="failed")
    assert "a Trial needs this version of fleet-train" in job.status()["error"]["message"]


def test_own_module_can_be_a_layer(cluster):
    source = """
        import os
        from fleet.launch import layer

        os.environ["SHARD"] = f"part-{os.environ['RANK']}"
        layer.run()
        print("after", os.environ["RANK"])
    """
    script(source, "my_layer.py")
    job = under("my_layer", script(SHOW), "--lr", "1", workers=2)
    for rank in (0, 1):
        assert (shown(job, rank)["SHARD"], shown(job, rank)["argv"]) == (f"part-{rank}", ["train.py", "--lr", "1"])
        assert f"[rank {rank}] after {rank}" in job.logs()


@pytest.mark.parametrize("layer", ["torch_distributed", "deepspeed"])
def test_layer_outside_fleet_is_a_single_rank(layer):
    given = json.loads(outside(layer, script(SHOW)).stdout)
    assert [given[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")] == ["0", "0", "1", "127.0.0.1"]
    assert int(given["MASTER_PORT"]) > 0


TRIAL = """
import torch
from fleet.launch.pytorch import DataLoader, PyTorchTrial

class Line(PyTorchTrial):
    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(torch.nn.Linear(1, 1))
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), lr=0.1))

    def build_training_data_loader(self):
        return DataLoader(torch.linspace(0, 1, 32)[:, None], batch_size=self.context.get_per_slot_batch_size())

    build_validation_data_loader = build_training_data_loader

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.context.backward(loss := self.evaluate_batch(batch)["loss"])
        self.context.step_optimizer(self.optimizer)
        print("batch", batch_idx, "of", len(batch), "weight", next(self.model.parameters()).item())
        return {"loss": loss}

    def evaluate_batch(self, batch):
        return {"loss": (self.model(batch) - 2 * batch).square().mean()}
"""


@pytest.mark.parametrize(
    ("layer", "slots", "said"),
    [
        ("torch_distributed", 2, "DDP"),
        ("deepspeed", 2, "the Trial runs on DDP rather than DeepSpeed"),
        ("horovod --autohorovod", 2, "the Trial runs on DDP rather than Horovod"),
        ("horovod --autohorovod", 1, "the Trial runs directly, with no MPI"),
    ],
)
def test_trial_trains_under_any_layer_and_the_log_says_how(cluster, layer, slots, said):
    script(TRIAL, "model_def.py")
    experiment = f"""
        entrypoint: python3 -m determined.launch.{layer} --trial model_def:Line
        hyperparameters: {{global_batch_size: 8}}
        searcher: {{name: single, metric: loss, max_length: {{batches: 4}}}}
        resources: {{slots_per_trial: {slots}}}
    """
    job = fleet.submit(script(experiment, "experiment.yaml"))
    assert job.wait(100) == "succeeded", log_of(job)
    assert [line[:8] for line in job.logs() if said in line] == ["[rank 0]"]
    steps = [[line.partition("] ")[2] for line in job.logs(rank) if " weight " in line] for rank in range(slots)]
    assert [step.partition(" weight")[0] for step in steps[0]] == [f"batch {n} of {8 // slots}" for n in range(4)]
    assert steps[-1] == steps[0]
