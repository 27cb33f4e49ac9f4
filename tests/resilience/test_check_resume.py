"""The rarer cases of `fleet check-resume`, each with several runs of real ranks."""

import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

import fleet
from tests.conftest import ROOT
from tests.harness import cli, run, script, until
from tests.harness.cluster import FLEET
from tests.harness.jobs import PRELUDE, Gate
from tests.harness.resume_scripts import PLAIN, RESUMING, check, check_plain, likely

SPREAD = ("--workers", 2, "--placement", "STRICT_SPREAD")

# No optimizer and no torch. It reports 12 times, with a checkpoint at every third.
COUNTING = """
total, first = map(int, load("state", "0 0").split())
total *= "forget" not in sys.argv
for step in range(first + 1, 13):
    total += step
    if step % 3:
        train.report({"step": step, "total": total})
    else:
        save({"step": step, "total": total}, {"state": f"{total} {step}"})
"""


@pytest.mark.parametrize(
    ("fault", "cause", "step"),
    [
        ("model", "weights", 5),
        ("optimizer", "optimizer", 5),
        ("schedule", "schedule", 7),
        ("random", "random", 5),
        ("data", "data", 5),
    ],
)
def test_each_mistake_of_a_plain_script_with_no_metrics_is_named(cluster, fault, cause, step):
    verdict = check_plain(fault, expect="differs")
    assert (likely(verdict), verdict["step"]["number"], verdict["metric"]) == ([cause], step, None)
    assert verdict["checkpoint"]["name"] == "model.0.weight in rank0.pt"


def test_a_script_that_starts_again_is_not_exact_although_it_ends_with_the_same_weights(cluster):
    verdict = check("--checkpoint-dir", "out", "--kills", 1, script(PLAIN), expect="differs")
    assert (likely(verdict), verdict["checkpoint"]) == (["checkpoint"], None)


def test_a_script_that_goes_on_reading_its_first_save_is_caught_by_the_second_kill(cluster):
    verdict = check_plain("stale", options=["--kills", 2], expect="differs")
    assert likely(verdict) == ["older save"]


def test_a_lost_total_differs_although_every_step_is_the_same_and_can_be_ignored(cluster):
    verdict = check_plain("total", expect="differs")
    assert (likely(verdict), verdict["step"], verdict["checkpoint"]["name"]) == (["other"], None, "total in rank0.pt")
    verdict = check_plain("total", options=["--ignore", "total", "--ignore", "typo"], expect="exact")
    assert verdict["notes"] == ["--ignore typo matched nothing"]


def test_a_script_that_fails_to_resume_is_not_retried(cluster):
    verdict = check_plain("crash", options=["--max-failures", -1], expect="differs")
    assert "in attempt 2, rank 0 on" in verdict["summary"]
    assert "cannot resume" in verdict["summary"]


def test_chance_that_begins_after_the_kill_is_found_by_a_second_undisturbed_run(cluster):
    verdict = check_plain("unseeded-later", expect="not deterministic")
    assert (verdict["step"]["number"], len(verdict["jobs"])) == (7, 3)


def test_a_lost_optimizer_is_named_even_if_the_job_is_not_deterministic(cluster):
    verdict = check_plain("unseeded", "optimizer", options=[], expect="not deterministic")
    assert likely(verdict) == ["optimizer"]


def test_a_metric_that_varies_by_itself_is_left_out_and_named(cluster):
    verdict = check_plain("report", "jitter", expect="exact")
    assert verdict["left_out"]["they differ between undisturbed runs too"] == ["jitter"]


def test_runs_whose_weights_become_nan_prove_nothing(cluster):
    assert "NaN" in check_plain("nan", "optimizer", expect="inconclusive")["summary"]


def test_a_plain_script_is_checked_on_every_node(cluster):
    assert len(check_plain("report", options=SPREAD, expect="exact")["kills"]) == 3
    verdict = check_plain("shared-streams", options=[*SPREAD, "--kills", 1], expect="differs")
    assert (likely(verdict), verdict["step"]["rank"]) == (["random"], 1)


def test_a_script_behind_a_shell_is_examined_too(cluster):
    command = ["sh", "-c", f'python {script(PLAIN)} optimizer "$@"; true', "sh"]
    assert likely(check(*RESUMING, "--kills", 1, "--", *command, expect="differs")) == ["optimizer"]


def test_a_job_without_an_optimizer_is_paced_by_its_reports(cluster):
    name = script(PRELUDE + COUNTING)
    assert check("--stop-after", 3, *SPREAD, name, expect="exact")["kills"] == ["after save 1", "after save 2"]
    verdict = check(name, "forget", expect="differs")
    assert verdict["metric"] == {"name": "total", "difference": "is 4 instead of 10, in rank 0's report 4 (step 4)"}
    assert (likely(verdict), len(verdict["causes"])) == ([], 3)


def test_a_job_of_which_only_rank_0_reports_is_killed_after_its_slow_commit_which_is_no_hang(cluster):
    source = """
        import torch
        torch.distributed.init_process_group("gloo")
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).requires_grad_(False).parameters(), lr=0)
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.zero_()
        for step in range(int(load("step", 0)) + 1, 13):
            torch.distributed.barrier()
            optimizer.step()
            if RANK == 0 and step % 3 == 0:
                save({"step": step}, {"step": step})
    """
    name = script(PRELUDE + textwrap.dedent(source))
    verdict = check(*SPREAD, "--kills", 1, "--hang-timeout-s", 15, name, expect="exact")
    assert verdict["kills"] == ["after optimizer step 6, to resume after step 6"]


def test_a_recoverable_job_restarts_from_its_checkpoint_and_no_rank_is_replaced(cluster):
    name = script("""
        import torch
        from fleet.train.torch import Recoverable, prepare_model

        torch.distributed.init_process_group("gloo")
        torch.manual_seed(torch.distributed.get_rank())
        model = prepare_model(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1)))
        optimizer = torch.optim.Adam(model.parameters())

        def train_step():
            optimizer.zero_grad()
            (loss := model(torch.randn(8, 4)).pow(2).mean()).backward()
            optimizer.step()
            return loss.item()

        training = Recoverable(model=model, optimizer=optimizer)
        while training.step < 16:
            loss = training.run(train_step)
            if training.step % 4 == 0:
                training.save({"loss": loss})
    """)
    kills = [f"after optimizer step {at}, to resume after step {saved}" for at, saved in ((4, 4), (10, 8), (12, 12))]
    assert check(*SPREAD, name, expect="exact")["kills"] == kills


def test_sharded_weights_are_compared_too(cluster):
    source = (ROOT / "examples/resume_mistakes.py").read_text().replace("= prepare_model(", "= fully_shard(")
    name = script(source.replace("import torch\n", "import torch\nfrom torch.distributed.fsdp import fully_shard\n"))
    check(*SPREAD, "--stop-after", 3, name, expect="exact")
    verdict = check(*SPREAD, "--stop-after", 2, name, "--forget", "optimizer", expect="differs")
    assert (likely(verdict), verdict["checkpoint"]["name"]) == (["optimizer"], "model.0.weight in *.distcp")


def test_a_program_that_cannot_be_held_is_killed_after_a_commit_or_else_is_not_exact(cluster):
    loop = "n=$(cat out/state || echo 0); while [ $n -lt 3 ]; do n=$((n+1)); echo $n > new; mv new out/state; {}; done"
    options = ["--checkpoint-dir", "out", "--", "sh", "-c"]
    # The first attempt of the interrupted run, which alone has a kill coming, never gets past its first save.
    until_killed = "[ $FLEET_ATTEMPT$TORCHELASTIC_MAX_RESTARTS != 11 ] || sleep 1000"
    assert check("--kills", 1, *options, loop.format(until_killed), expect="exact")["kills"] == ["after a commit"]
    assert "before a kill" in check(*options, loop.format("true"), expect="inconclusive")["summary"]
    endless = "while :; do echo $((n=n+1)) > out/state; sleep 1; done"
    assert "leave out --stop-after" in check("--stop-after", 2, *options, endless, expect="inconclusive")["summary"]


def test_a_kill_between_checkpoints_resumes_from_a_snapshot_in_memory(cluster):
    source = (ROOT / "examples/resume_mistakes.py").read_text()
    snapshots = """            else:
                save_state({"step": step}, **state, step=step, checkpoint_upload_mode="MEMORY")
            if step == STEPS:"""
    verdict = check(*SPREAD, script(source.replace("            if step == STEPS:", snapshots)), expect="exact")
    assert not verdict["kills"][1].endswith("resume after step 20")


def test_a_trial_with_a_random_seed_is_exact_and_its_storage_stays_empty(cluster, tmp_path):
    shutil.copytree(ROOT / "examples/classifier", "classifier")
    storage = f"checkpoint_storage={{type: shared_fs, host_path: {tmp_path / 'real'}}}"
    settings = ["--set", storage, "--set", "reproducibility={}", "--set", "min_checkpoint_period={batches: 10}"]
    done = cli("check-resume", "--stop-after", 3, *settings, "classifier/const.yaml")
    assert done.stderr.count("run: job") == 2
    assert not (tmp_path / "real").exists()


def test_a_job_file_starts_from_another_jobs_checkpoint_and_leaves_it_alone(cluster):
    earlier = run("save({}, {'state': '100 3'})")
    before = earlier.checkpoints()
    script(PRELUDE + "assert load('state')\n" + COUNTING)
    script(f"command: train.py\nworkers: [1, 4]\nstart_from: {earlier.id}\nafter: {earlier.id}", "job.yaml")
    assert len(check("job.yaml", expect="exact")["kills"]) == 2
    assert earlier.checkpoints() == before
    assert Path(earlier.checkpoint().to_directory(), "state").read_text() == "100 3"


def test_a_run_that_something_else_disturbs_gives_no_verdict(cluster):
    name = script(PRELUDE + "train.report({}); wait_for('go')\n" + COUNTING)
    command = [*FLEET, "check-resume", "--env", f"GATES={Gate.folder()}", name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as checking:
        job = fleet.get_job(checking.stderr.readline().split()[-1])
        until(job.metrics)
        job.pause()
        shown = checking.communicate(timeout=100)[0]
    assert checking.returncode == 1
    assert shown.startswith("inconclusive: the undisturbed run was paused or preempted")


def test_on_the_local_fleet_the_users_own_folder_is_neither_read_nor_written():
    script("a save from the real run", "out/rank0.pt")
    source = "import os\nassert os.environ['FLEET_ATTEMPT'] != '1' or not os.listdir('out')\n"
    script(source + Path(script(PLAIN)).read_text())
    check(*RESUMING, "--kills", 1, "train.py", expect="exact")
    assert sorted(map(str, Path().rglob("*"))) == ["out", "out/rank0.pt", "train.py"]
    assert Path("out/rank0.pt").read_text() == "a save from the real run"
