"""`fleet up --slurm`, in real allocations. The tests themselves are on the login node."""

import contextlib
import json
import os
import re
import signal
import stat
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import redis

import fleet
from fleet.local.local_fleet import LocalFleet
from fleet.system.settings import Settings
from tests.capacity.real import training
from tests.harness import Process, attempt, cli, log_of, script, start, until
from tests.manual.pages import blocks

pytestmark = pytest.mark.timeout(600)

TWO_NODES = ("--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=1")


class Batch:
    def __init__(self, slurm, text, *options):
        self._slurm = slurm
        self.id = slurm.ask("sbatch", "--parsable", "--output=%j.out", *options, script(text, "job.sbatch"))

    def output(self):
        path = Path(f"{self.id}.out")
        return path.read_text() if path.exists() else ""

    def says(self, text):
        def has_said():
            is_over = self.id not in self._slurm.jobs()
            assert text in self.output() or not is_over, self.output()
            return text in self.output()

        until(has_said, text, 240)
        return self

    def ends(self):
        until(lambda: self.id not in self._slurm.jobs(), "the allocation to end", 240)
        return self.output()


@pytest.fixture(autouse=True)
def _logs():
    yield
    for path in sorted(LocalFleet(Settings.load()).folder.glob("slurm/*/*.log")):
        print(f"--- {path}\n{path.read_text()[-2500:]}")


def idle_fleet(slurm, *options):
    return Batch(slurm, "#!/bin/sh\nset -e\nfleet up --slurm\nsleep 500\n", *options).says("is up")


def of_the_manual(slurm, nodes, workers=2):
    """The manual's script, at this cluster's size."""
    text = re.sub(r"#SBATCH --(gpus|cpus|mem).*\n", "", blocks("docs/slurm.md", "bash")[0])
    text = text.replace("--workers 16 --gpus-per-worker 1", f"--workers {workers} --max-failures 1")
    return Batch(slurm, text, *TWO_NODES, f"--nodelist={nodes}").says("is up")


def the_job():
    until(lambda: cli("status", "gpt", code=None).returncode == 0, "the job")
    return fleet.get_job("gpt")


def nodes_of(run):
    return sorted(rank["node"] for rank in run["ranks"])


def own_processes():
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get("FLEET_HOME") == os.environ["FLEET_HOME"]:
                found.append(process)
    return found


def test_training_resumes_through_a_kill_and_a_time_limit_on_other_hosts(slurm, monkeypatch):
    training.write(monkeypatch)
    first, job = of_the_manual(slurm, "n1,n2"), the_job()
    run = training.commits_in(job, 1)
    assert nodes_of(run) == ["n1", "n2"]
    os.kill(run["ranks"][1]["pid"], signal.SIGKILL)
    training.commits_in(job, 2)

    slurm.ask("scontrol", "update", f"JobId={first.id}", "EndTime=now+290")
    assert "about to reach its time limit" in first.ends()
    assert "TIME LIMIT" not in first.output()
    until(lambda: not own_processes(), "its processes to end")
    assert "fleet up --slurm" in cli("run", "train.py", code=1).stderr  # It does not resume on the login node.

    second = of_the_manual(slurm, "n3,n4")
    assert nodes_of(training.commits_in(job, 3)) == ["n3", "n4"]
    assert not [row for row in job.metrics() if row["attempt"] == 2 and row["superseded"]]
    training.Gate.open("end")
    second.ends()
    training.ends_as_if_undisturbed(job)
    assert len(json.loads(cli("jobs", "--json").stdout)) == 1


@pytest.mark.parametrize("ending", ["scancel", "a signal to the tasks alone", "SIGTERM", "SIGKILL"])
def test_a_job_with_no_retries_outlives_the_end_of_its_allocation(slurm, monkeypatch, ending):
    first = idle_fleet(slurm, *TWO_NODES, "--nodelist=n1,n2")
    job = fleet.submit(training.write(monkeypatch), workers=2)
    training.commits_in(job, 1)
    tasks = [
        each for each in own_processes() if "fleet.local.slurm_node" in each.cmdline() and "srun" not in each.name()
    ]
    if ending == "a signal to the tasks alone":  # As Slurm sends it where it tracks processes by cgroup.
        for task in tasks:
            task.terminate()
        until(lambda: not any(task.is_running() for task in tasks), "the fleet to stop")
    elif ending != "scancel":
        for process in [member for task in tasks for member in (task, *task.children(recursive=True))]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(getattr(signal, ending))
        until(lambda: not any(task.is_running() for task in tasks), "the fleet to stop")
    slurm.ask("scancel", first.id)
    first.ends()

    idle_fleet(slurm, *TWO_NODES, "--nodelist=n3,n4")
    assert [node["name"] for node in json.loads(cli("nodes", "--json").stdout)] == ["n3", "n4"]
    assert nodes_of(training.commits_in(job, 2)) == ["n3", "n4"]
    training.ends_as_if_undisturbed(job)
    if ending == "a signal to the tasks alone":
        assert not [row for row in job.metrics() if row["superseded"]]


def test_a_rank_that_slurm_signals_before_its_worker_has_not_failed(slurm):
    first = idle_fleet(slurm, "--nodes=1")
    job = start("print('has begun'); ATTEMPT > 1 or signal.pause()")
    until(lambda: "has begun" in log_of(job), "the rank")
    rank = psutil.Process(attempt(job)["ranks"][0]["pid"])
    rank.terminate()  # Slurm signals a step's processes one after another.
    until(lambda: not rank.is_running(), "the rank to end")
    slurm.ask("scancel", first.id)
    first.ends()
    assert job.status()["state"] == "queued", log_of(job)

    idle_fleet(slurm, "--nodes=1")
    assert job.wait(180) == "succeeded", log_of(job)


def test_the_manuals_script_does_not_spend_an_allocation_on_a_job_that_is_too_large(slurm):
    script("")
    assert "no present nodes can hold" in of_the_manual(slurm, "n1,n2", workers=3).ends()
    assert the_job().status()["state"] == "failed"


def test_the_fleet_is_private_has_only_its_share_and_excludes_a_second_allocation(slurm):
    idle_fleet(slurm, "--nodes=2", "--ntasks=3", "--cpus-per-task=2", "--gpus-per-task=1", "--mem-per-cpu=1G")
    nodes = json.loads(cli("nodes", "--json").stdout)
    assert [node["resources"] for node in nodes] == [{"CPU": 2 * n, "GPU": n, "memory": n << 31} for n in (2, 1)]

    local = LocalFleet(Settings.load())
    address = urlsplit(local.info.redis_url)
    with pytest.raises(redis.AuthenticationError):
        redis.Redis(address.hostname, address.port, protocol=2, retry=None).ping()
    assert not [each for each in own_processes() if address.password in " ".join(each.cmdline())]
    for path in (local.folder, local.info_file, Path(local.storage)):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0

    assert "is running in Slurm job" in Batch(slurm, "#!/bin/sh\nfleet up --slurm\n", *TWO_NODES).ends()
    other = "#!/bin/sh\nexport FLEET_HOME=$PWD/other\nfleet up --slurm && fleet run echo apart && fleet down\n"
    assert re.search("apart.*has stopped", Batch(slurm, other, "--nodes=1").ends(), re.DOTALL)
    assert "on n" in cli("run", "sh", "-c", "echo on $FLEET_NODE").stdout
    assert len(json.loads(cli("jobs", "--json").stdout)) == 1

    assert "has stopped" in cli("down").stdout
    until(lambda: not slurm.ask("squeue", "-h", "-s", "-o", "%j").count("fleet"), "the step to end")
    assert "on local" in cli("run", "sh", "-c", "echo on $FLEET_NODE").stdout  # No job is left for Slurm.


def test_equal_nodes_offer_all_of_the_gpus_that_were_asked_for_by_task(slurm):
    idle_fleet(slurm, "--nodes=2", "--ntasks-per-node=2", "--gpus-per-task=1", "--mem=3G")
    nodes = json.loads(cli("nodes", "--json").stdout)
    assert [node["resources"] for node in nodes] == [{"CPU": 2, "GPU": 2, "memory": 3 << 30}] * 2


def test_an_allocation_does_not_take_the_folder_of_a_running_local_fleet(slurm):
    cli("up")
    assert "a local fleet is running" in Batch(slurm, "#!/bin/sh\nfleet up --slurm\n", "--nodes=1").ends()
    cli("run", "true")


def test_under_salloc_the_fleet_goes_on_without_a_node_that_is_killed(slurm):
    steps = """
        set -e
        fleet up --slurm
        touch up
        while [ ! -e killed ]; do sleep 0.1; done
        fleet run sh -c 'echo on $FLEET_NODE'
        fleet down
    """
    shell = Process(["salloc", "--no-kill", "--nodelist=n1,n2", "sh", script(steps, "steps.sh")], Path("salloc.log"))
    try:
        shell.start().wait_until(Path("up").exists, "the fleet")
        for process in own_processes():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("SLURMD_NODENAME") == "n2":
                    process.kill()
        Path("killed").touch()
        assert shell.popen.wait(200) == 0, shell.output()
        assert re.search("on n1.*has stopped", shell.output(), re.DOTALL)
    finally:
        shell.stop()
