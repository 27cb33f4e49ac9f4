"""`reuse_actors`: trials share a process, and nothing else."""

import io
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import fleet
from fleet import tune
from fleet.train import FailureConfig
from fleet.tune.integration.train import TuneReportCallback
from fleet.tune.schedulers import FIFOScheduler
from tests.harness import cli, gone, log_of, run, until
from tests.harness.nvml import Nvml
from tests.tune.helpers import Desk, finished, history, over, save, step_of, steps_to, sweep, trial_job, tuner

pytestmark = pytest.mark.usefixtures("cluster")

REUSE = {"reuse_actors": True}
calls = []


def in_turn(trainable, **more):
    """Only one node has a licence, and it has only one."""
    return tune.with_resources(trainable, {"cpu": 1, "licence": 1, **more})


def processes(results):
    """Each trial's process, numbered from 0 in the order of their first use."""
    pids = [result.metrics["pid"] for result in results]
    return [list(dict.fromkeys(pids)).index(pid) for pid in pids]


class Holding(tune.Callback):
    """Keeps the sweep going, with no trial to run, until the test lets it end."""

    def __init__(self, desk):
        self.desk = desk

    def on_trial_complete(self, **_):
        self.desk.open("idle")
        self.desk.wait_for("go on")


def test_trials_share_a_process_and_its_globals_and_each_is_a_job_with_its_own_log_files_and_checkpoints():
    def trial(config, data):
        x = config["x"]
        calls.append(x)
        data.append(x)
        config["shared"].add(x)
        print(f"out {x}", end="")
        print(f"err {x}", file=sys.stderr)
        assert (os.listdir(), tune.get_checkpoint()) == ([], None)
        assert Path(tune.get_context().get_trial_dir()).samefile(".")
        open(f"{x}.txt", "w").write(f"file {x}")  # noqa: SIM115
        seen = {"calls": calls, "data": data, "shared": sorted(config["shared"])}
        save(x, pid=os.getpid(), job=os.environ["FLEET_JOB_ID"], id=tune.get_context().get_trial_id(), **seen)

    job = tuner(in_turn(tune.with_parameters(trial, data=[])), {**over(1, 2, 3), "shared": set()}, **REUSE).submit()
    results = finished(job)
    assert processes(results) == [0, 0, 0]
    for x, result in enumerate(results, 1):
        own = trial_job(job, x - 1)
        expected = {"calls": [1, 2, 3][:x], "data": [x], "shared": [x], "job": own.id, "id": result.trial_id}
        assert result.metrics.items() >= expected.items()
        assert (history(result), step_of(result.checkpoint)) == ([1], x)
        assert [n for n in (1, 2, 3) if f"out {n}" in log_of(own) or f"err {n}" in log_of(own)] == [x]
        cli("download", own.id, f"got{x}")
        assert [path.read_text() for path in Path(f"got{x}").rglob("*.txt")] == [f"file {x}"]
    until(lambda: gone(results[0].metrics["pid"]), "the process to end with its sweep")


def test_a_process_is_not_reused_after_a_failure_or_with_anything_left_over():
    def trial(config):
        tune.report(pid=os.getpid())
        match config["x"]:
            case "raises":
                raise ValueError("on purpose")
            case "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            case "thread":
                threading.Thread(target=time.sleep, args=[600], name="straggler", daemon=True).start()
            case "child":
                calls.append(subprocess.Popen(["sleep", "600"]))
            case "file":
                calls.append(open("notes.txt", "w"))  # noqa: SIM115

    endings = ("raises", "killed", "thread", "child", "file", "clean", "clean")
    job = tuner(in_turn(trial), over(*endings), **REUSE).submit()
    job.wait(100)
    results = job.result()
    assert processes(results) == [0, 1, 2, 3, 4, 5, 5]
    assert [result.state for result in results] == ["failed"] * 2 + ["succeeded"] * 5
    assert "is not reused, since it left the thread straggler running" in log_of(job)
    assert "it left notes.txt open for writing" in log_of(trial_job(job, 4))


def test_a_trial_that_fails_in_a_kept_process_is_retried_from_its_own_checkpoint_in_a_new_one():
    def trial(config):
        for step in steps_to(2):
            save(step, pid=os.getpid())
            if (config["x"], step) == (2, 1):
                fleet.train.get_all_reported_checkpoints()
                raise ValueError("on purpose")

    first, second = sweep(in_turn(trial), over(1, 2), failure_config=FailureConfig(1), **REUSE)
    assert history(second, "step") == [1, 2]
    assert history(second, "pid")[0] == first.metrics["pid"] != history(second, "pid")[1]


def test_a_cancel_ends_a_kept_process_and_only_the_trial_that_is_in_it():
    desk = Desk()

    def trial(config):
        tune.report(pid=os.getpid())
        if config["x"] == 2:
            signal.signal(signal.SIGTERM, lambda *_: desk.open("told"))
            desk.open("running")
            desk.wait_for("told")

    job = tuner(in_turn(trial), over(1, 2, 3), **REUSE).submit()
    until(lambda: desk.is_open("running"))
    trial_job(job, 1).cancel()
    job.wait(100)
    assert processes(job.result()) == [0, 0, 1]
    assert [trial_job(job, number).status()["state"] for number in range(3)] == ["succeeded", "cancelled", "succeeded"]


def test_trials_with_other_resources_get_another_process():
    def trial(config):
        tune.report(pid=os.getpid())

    sized = tune.with_resources(trial, lambda config: {"cpu": config["x"], "licence": 1})
    assert processes(sweep(sized, over(1, 1, 2, 2), **REUSE)) == [0, 0, 1, 1]


def test_a_class_is_reset_if_it_agrees_also_after_the_sweep_has_stopped_its_trial():
    desk = Desk()

    class Counting(tune.Trainable):
        def setup(self, config):
            desk.note("calls", f"setup {config['x']}")

        def reset_config(self, new_config):
            desk.note("calls", f"reset {new_config['x']}")
            return new_config["x"] != 3

        def step(self):
            return {"pid": os.getpid(), "x": self.config["x"], "before": self.iteration}

        def save_checkpoint(self, checkpoint_dir):
            Path(checkpoint_dir, "step").write_text(str(self.config["x"]))

        def load_checkpoint(self, checkpoint):
            pass

        def cleanup(self):
            desk.note("calls", f"cleanup {self.config['x']}")

    results = sweep(in_turn(Counting), over(1, 2, 3), stop={"training_iteration": 2}, **REUSE)
    assert processes(results) == [0, 0, 0]
    for x, result in enumerate(results, 1):
        assert (history(result, "before"), history(result, "x"), step_of(result.checkpoint)) == ([0, 1], [x, x], x)
    until(lambda: gone(results[0].metrics["pid"]))
    assert desk.notes("calls") == ["setup 1", "reset 2", "reset 3", "cleanup 2", "setup 3", "cleanup 3"]


def test_each_trial_in_a_process_counts_its_own_steps_and_cpu_time():
    def trial(config):
        import torch

        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
        for _ in range(config["x"]):
            optimizer.step()
        before = time.process_time()
        while config["x"] == 5 and time.process_time() < before + 0.3:
            pass
        tune.report(pid=os.getpid(), before=before)

    job = tuner(in_turn(trial), over(5, 3), **REUSE).submit()
    results = finished(job)
    assert processes(results) == [0, 0]
    first, second = (next(r for r in trial_job(job, n)._rows("results") if r["kind"] == "usage") for n in (0, 1))
    assert (first["steps"], second["steps"]) == (5, 3)
    assert second["cpu_s"] < results[1].metrics["before"]


def test_an_idle_process_has_gone_before_another_job_starts_and_one_that_has_died_costs_no_trial():
    desk = Desk()

    def trial(config):
        desk.note("pids", os.getpid())
        tune.report(pid=os.getpid())

    def held():
        for gate in ("idle", "go on"):
            (desk.folder / gate).unlink(missing_ok=True)
        job = tuner(in_turn(trial), over(1, 2), max_concurrent_trials=1, callbacks=[Holding(desk)], **REUSE).submit()
        until(lambda: desk.is_open("idle"))
        return job, desk.notes("pids")[-1]

    job, pid = held()
    assert not gone(pid)
    run(f"import os; assert not os.path.exists('/proc/{pid}')", resources_per_worker={"licence": 1})
    desk.open("go on")
    assert processes(finished(job)) == [0, 1]

    job, pid = held()
    psutil.Process(pid).kill()
    until(lambda: gone(pid))
    desk.open("go on")
    assert processes(finished(job)) == [0, 1]


def test_a_kept_process_is_no_leftover_on_its_gpu_and_the_card_is_checked_once_it_has_ended(new_cluster, tmp_path):
    cards, own, desk = Nvml(tmp_path / "nvml", 1), new_cluster(), Desk()
    own.add_worker("a", **cards.variables)
    own.start()

    def trial(config):
        desk.note("pids", os.getpid())
        desk.wait_for("seen")
        tune.report(pid=os.getpid())

    job = tuner(tune.with_resources(trial, {"gpu": 1}), over(1, 2, 3), **REUSE).submit()
    (pid,) = until(lambda: desk.notes("pids"))
    cards.set(0, processes=[pid])
    desk.open("seen")
    assert processes(finished(job)) == [0, 0, 0]
    # The stand-in goes on listing the process after its end, as NVML would a child that it had left.
    until(lambda: "still in use" in str(own.nodes()["a"]["info"]["withheld_gpus"]))


def test_the_local_fleet_and_fresh_interpreters_reuse_processes_too(monkeypatch, cluster):
    for name in cluster.env:
        if name != "FLEET_HOME":
            monkeypatch.delenv(name)
    monkeypatch.setenv("FLEET_HOME", str(Path.cwd().parent / "home"))
    monkeypatch.setenv("FLEET_FORK", "0")
    results = sweep(lambda _: {"pid": os.getpid()}, over(1, 2), max_concurrent_trials=1, **REUSE)
    assert processes(results) == [0, 0]


def test_a_trial_that_redirects_or_closes_its_output_does_not_take_the_next_ones_log():
    def trial(config):
        print("hello from", config["x"])
        tune.report(pid=os.getpid())
        if config["x"] == "redirects":
            sys.stdout = io.StringIO()
        elif config["x"] == "closes":
            sys.stdout.close()

    endings = ("redirects", "closes", "clean", "clean")
    job = tuner(in_turn(trial), over(*endings), **REUSE).submit()
    assert processes(finished(job)) == [0, 1, 2, 2]
    for number, ending in enumerate(endings):
        assert f"hello from {ending}" in log_of(trial_job(job, number))


def test_a_trial_that_resumes_in_its_own_process_reports_its_trainers_earlier_results_again(tmp_path):
    desk = Desk()

    def loop():
        save(step := step_of(tune.get_checkpoint()) + 1)
        if step == 1:
            desk.wait_for("never")

    def trial(config):
        desk.note("pids", os.getpid())
        running = fleet.train.RunConfig(name="inner", storage_path=str(tmp_path), callbacks=[TuneReportCallback()])
        fleet.train.DataParallelTrainer(loop, run_config=running).fit()

    class PausingOnce(FIFOScheduler):
        has_paused = False

        def on_trial_result(self, tune_controller, trial, result):
            decision, self.has_paused = self.CONTINUE if self.has_paused else self.PAUSE, True
            return decision

    (result,) = sweep(in_turn(trial, cpu=0), scheduler=PausingOnce(), **REUSE)
    assert desk.notes("pids") == desk.notes("pids")[:1] * 2
    assert (result.metrics["step"], result.metrics["training_iteration"]) == (2, 2)
