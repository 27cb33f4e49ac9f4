"""The `fleet` command against a running fleet."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import fleet
from tests.harness import Gate, attempt, cli, gone, pids, run, script, start, until
from tests.harness.cluster import FLEET
from tests.harness.servers import PASSWORD

FIT = """
    import signal
    from fleet.train import DataParallelTrainer, RunConfig
    DataParallelTrainer(lambda: (print("training"), signal.pause()), run_config=RunConfig(name="NAME")).fit()
"""


def shown(*arguments):
    return json.loads(cli(*arguments, "--json").stdout)


def follower(kind, name):
    """A client that is following a job which never ends, once it has shown the job's first line."""
    if kind == "fit":
        command = [sys.executable, script(FIT.replace("NAME", name))]
    else:
        command = [*FLEET, "run", "--name", name, script("import signal; print('training'); signal.pause()")]
    client = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: [signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGHUP)],
    )
    assert client.stdout.readline() == "[rank 0] training\n"
    return client


def test_a_submitted_job_can_be_waited_for_inspected_and_downloaded(cluster):
    script("""
        import os, pathlib, tempfile
        from fleet import train
        rank = os.environ["RANK"]
        print("hello from", rank)
        pathlib.Path(f"out{rank}.txt").write_text(rank)
        folder = pathlib.Path(tempfile.mkdtemp(dir=os.environ["FLEET_CHECKPOINT_DIR"] + "/.."))
        (folder / f"shard{rank}").write_text(rank)
        train.report({"loss": 0.5, "odd": float("nan")}, train.Checkpoint(folder))
    """)
    job_id = cli("submit", "-n", 2, "--placement", "spread", "--name", "tour", "train.py").stdout.removesuffix("\n")
    assert cli("wait", job_id).stdout == ""
    status = shown("status", job_id)
    assert (status["id"], status["name"], status["state"], status["error"]) == (job_id, "tour", "succeeded", None)
    assert [attempt["nodes"] for attempt in status["attempts"]] == [["a", "b"]]
    assert shown("jobs")[-1]["id"] == job_id
    assert [(node["name"], node["state"]) for node in shown("nodes")] == [("a", "ready"), ("b", "ready")]
    rows = sorted((row["attempt"], row["rank"], row["metrics"]) for row in shown("metrics", job_id))
    assert rows == [(1, rank, {"loss": 0.5, "odd": "NaN"}) for rank in (0, 1)]
    assert [checkpoint["files"] for checkpoint in shown("checkpoints", job_id)] == [["shard0", "shard1"]]
    assert cli("logs", job_id, "--rank", 1).stdout == "[rank 1] hello from 1\n"
    for command, expected in (("status", "succeeded"), ("metrics", "0.5"), ("checkpoints", "loss=0.5")):
        table = cli(command, "tour").stdout
        assert expected in table
        assert "\x1b" not in table
    cli("download", job_id)
    got = {str(path.relative_to(job_id)): path.read_text() for path in Path(job_id).rglob("*") if path.is_file()}
    assert got == {"checkpoint/shard0": "0", "checkpoint/shard1": "1", "outputs/out0.txt": "0", "outputs/out1.txt": "1"}


def test_wait_succeeds_only_if_the_job_did(cluster):
    job = start("wait_for('go'); sys.exit(3)")
    assert "running" in cli("wait", attempt(job) and job.id, "--timeout", 0.1, code=124).stderr
    Gate.open("go")
    assert "exited with code 3" in cli("wait", job.id, code=1).stderr


def test_logs_can_be_followed_to_the_end(cluster):
    job = start("print('first'); wait_for('go'); print('last')")
    with subprocess.Popen([*FLEET, "logs", job.id, "-f", "--rank=0"], stdout=subprocess.PIPE, text=True) as client:
        assert client.stdout.readline() == "[rank 0] first\n"
        Gate.open("go")
        assert client.stdout.read() == "[rank 0] last\n"
    assert client.returncode == 0


def test_a_helper_counts_as_a_rank_whose_log_can_be_asked_for(cluster):
    job = start("", workers=64, helpers=[{"CPU": 1}])
    cli("logs", job.id, "--rank", 64)
    assert "its ranks are 0 to 64" in cli("logs", job.id, "--rank", 65, code=2).stderr
    job.cancel()


def test_a_job_file_runs_from_its_own_folder_and_options_win(cluster):
    script("import os, sys; print(os.environ['WORLD_SIZE'], os.environ['V'], sys.argv[1])", "project/train.py")
    script("command: python train.py 1.10\nworkers: 3\nenv: {V: no}", "project/job.yaml")
    assert json.loads(cli("validate", "project/job.yaml").stdout)["workers"] == 3
    assert cli("run", "--workers", 1, "project/job.yaml").stdout == "[rank 0] 1 no 1.10\n"


@pytest.mark.parametrize("kind", ["run", "fit"])
def test_ctrl_c_cancels_the_job_and_says_so(cluster, kind):
    client = follower(kind, f"interrupted-{kind}")
    job = fleet.get_job(f"interrupted-{kind}")
    client.send_signal(signal.SIGINT)
    assert f"job {job.id} cancelled" in client.communicate()[1]
    assert client.returncode in (130, -signal.SIGINT)
    assert job.status()["state"] == "cancelled"
    assert all(map(gone, pids(job)))


@pytest.mark.parametrize(("kind", "how"), [("run", signal.SIGHUP), ("fit", signal.SIGKILL)])
def test_a_client_that_disappears_leaves_its_job_running(cluster, kind, how):
    client = follower(kind, f"orphan-{kind}")
    client.send_signal(how)
    client.communicate()
    run("pass")
    job = fleet.get_job(f"orphan-{kind}")
    assert job.status()["state"] == "running"
    assert not any(map(gone, pids(job)))


def test_a_terminal_shows_a_live_bar_and_users_text_cannot_drive_it(cluster):
    script(rf"""
        import os, sys, time
        from fleet import train
        print("[bold]markup[/bold] \x1b]0;title\x07")
        train.report({{"epoch": 2, "epochs": 4}})
        sys.stderr.write("\rown bar")
        while not os.path.exists("{Gate.folder()}/go"):
            time.sleep(0.01)
    """)
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    client = subprocess.Popen([*FLEET, "run", "train.py"], stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)
    screen = b""
    while b"50%" not in screen or b"own bar" not in screen:
        screen += os.read(ours, 1 << 16)
    Gate.open("go")
    while b"succeeded" not in screen:
        screen += os.read(ours, 1 << 16)
    assert client.wait() == 0
    os.close(ours)
    assert b"[bold]markup[/bold]" in screen
    assert b"title" not in screen


def test_services_log_json_with_the_job_bound_and_no_password(cluster):
    job = run("pass", label_selector={"zone": "east"})

    def about_job(service):
        assert PASSWORD not in service.output()
        return [event for event in map(json.loads, service.output().splitlines()) if event.get("job") == job.id]

    started = about_job(cluster.workers["a"])[0]
    assert started.items() >= {"event": "rank started", "attempt": 1, "rank": 0, "node": "a", "level": "info"}.items()
    until(lambda: "job succeeded" in [event["event"] for event in about_job(cluster.coordinators[0])])
