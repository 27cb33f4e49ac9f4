"""`fleet check-resume` on real ranks. Its rarer cases are in tests/resilience."""

import functools
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import fleet
from fleet.store.objects.storage import open_storage
from tests.conftest import ROOT
from tests.harness import cli, script, until
from tests.harness.cluster import FLEET
from tests.harness.jobs import PRELUDE
from tests.harness.resume_scripts import PLAIN, RESUMING, check, check_plain, likely


@pytest.fixture
def example():
    return Path(shutil.copy(ROOT / "examples/resume_mistakes.py", ".")).name


def started(done):
    return re.findall(r"run: job (\S+)", done.stderr)


def test_a_correct_script_is_exact_across_nodes_and_leaves_no_job_behind(cluster, example):
    done = cli("check-resume", "--workers", 2, "--placement", "STRICT_SPREAD", example)

    assert done.stdout.startswith("exact: ")
    kills = re.findall(r"killed +after optimizer step (\d+), to resume after step (\d+)", done.stdout)
    assert kills == [("10", "10"), ("25", "20"), ("50", "50")]
    assert len(started(done)) == 2
    for job in started(done):
        assert job not in cli("jobs", "--all").stdout
        assert open_storage(cluster.storage).keys(f"jobs/{job}") == []


def test_a_recoverable_script_that_logs_after_its_saves_is_exact(cluster):
    shutil.copy(ROOT / "examples/live_recovery.py", ".")
    check("--workers", 2, "--kills", 2, "live_recovery.py", "--epochs", 3, expect="exact")


@pytest.mark.parametrize("forgotten", ["checkpoint", "optimizer", "random", "data"])
def test_each_mistake_is_named_with_the_first_step_that_it_changes(cluster, example, forgotten):
    verdict = check("--stop-after", 2, "--kills", 1, example, "--forget", forgotten, expect="differs")

    assert likely(verdict) == [forgotten]
    assert verdict["step"]["number"] == 11
    if forgotten != "checkpoint":
        assert verdict["metric"]["name"] == "loss"
        assert "report 2 (step 20)" in verdict["metric"]["difference"]
        assert verdict["checkpoint"]["name"] == "model.0.weight in *.distcp"
    assert len(verdict["jobs"]) == (2 if forgotten in ("checkpoint", "optimizer") else 3)
    killed, _ = fleet.get_job(verdict["jobs"][1]).status()["attempts"]
    assert (killed["state"], killed["error"]["type"]) == ("failed", "SIGKILL")


def test_an_endless_plain_script_is_checked_up_to_a_checkpoint_and_its_real_run_is_untouched(cluster, tmp_path):
    real = ["--name", "real", "--storage-path", tmp_path / "runs", "--keep-checkpoints", 1]
    cli("run", *real, *RESUMING, script(PLAIN), "--steps", 4)
    script("a save from the real run", "out/rank0.pt")
    job = fleet.get_job("real")

    def files():
        found = (*(tmp_path / "runs").rglob("*"), *Path().rglob("*"))
        return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in found}

    job.result()
    before = files()
    verdict = check(*real, *RESUMING, "--stop-after", 2, "train.py", "--steps", 10**9, expect="exact")

    assert verdict["kills"] == [f"after optimizer step {step}, to resume after step 4" for step in (4, 6)]
    assert verdict["compared"][0].endswith("last step, 8")
    assert files() == before
    assert fleet.get_job("real").id == job.id


def test_a_job_that_is_not_deterministic_is_told_from_one_that_resumes_wrongly(cluster):
    verdict = check_plain("unseeded", expect="not deterministic")
    assert (verdict["step"]["number"], verdict["causes"], len(verdict["jobs"])) == (1, [], 2)


def test_timings_and_nan_among_the_metrics_are_no_difference(cluster):
    verdict = check_plain("report", expect="exact")
    assert "every report of gap, loss, step" in verdict["compared"]
    assert verdict["left_out"]["timings"] == ["steps_per_s", "saved_time in rank0.pt"]


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("train.report({'loss': 1})", "committed no checkpoint"),
        ("train.report({'loss': 1}); save({'loss': 0}, {'w': 1})", "a kill would test nothing"),
        ("raise ValueError('broken')", "did not finish, since rank 0 on . failed with ValueError: broken"),
    ],
)
def test_a_job_that_cannot_be_interrupted_is_never_exact(cluster, source, why):
    verdict = check(script(PRELUDE + source), expect="inconclusive")
    assert re.search(why, verdict["summary"])
    assert len(verdict["jobs"]) == 1


def test_ctrl_c_cancels_the_running_job(cluster):
    command = [*FLEET, "check-resume", script(PRELUDE + "train.report({}); time.sleep(1000)")]
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # Tests in the background ignore it.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as checking:
        job = fleet.get_job(checking.stderr.readline().split()[-1])
        until(job.metrics)
        checking.send_signal(signal.SIGINT)
        assert checking.wait(100) == 130
    assert job.wait(100) == "cancelled"


def test_bad_input_is_refused_before_a_fleet_is_started(tmp_path):
    script("")
    script("command: train.py\nsweep: {space: {lr: {grid: [1, 2]}}}", "sweep.yaml")
    for arguments, problem in [
        (["sweep.yaml"], "this is a sweep"),
        (["--stop-after", 1, "train.py"], "--stop-after"),
        (["--kills", 0, "train.py"], "--kills"),
        (["absent.py"], "there is no script absent.py"),
        (["--checkpoint-dir", "out", "train.py", f"--out={Path.cwd()}/out/"], "could change the real run's files"),
        (["--name", "a", "--storage-path", "s3://b", "--env", "OUT=s3://b/a", "train.py"], "the path s3://b/a"),
    ]:
        assert problem in cli("check-resume", *arguments, code=2).stderr
    assert not (tmp_path / "home").exists()


def test_it_takes_every_option_of_run_and_costs_run_nothing():
    def options(command):
        return set(re.findall(r"^  (?:-\w, )?(--[a-z-]+)", cli(command, "--help").stdout, re.MULTILINE))

    assert options("check-resume") - options("run") == {"--stop-after", "--kills", "--ignore", "--json"}
    assert options("run") <= options("check-resume")
    imports = subprocess.run([sys.executable, "-X", "importtime", *FLEET[1:], "--help"], capture_output=True, text=True)
    assert "fleet.cli.common" in imports.stderr
    assert "resume_check" not in imports.stderr
