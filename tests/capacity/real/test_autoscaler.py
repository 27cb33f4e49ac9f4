"""`fleet autoscale`, with each provider, a real fleet and real ranks."""

import base64
import contextlib
import functools
import http.server
import json
import os
import signal
import sys
import threading
from pathlib import Path

import boto3
import psutil
import pytest

import fleet
from fleet.capacity.config import Ec2Config
from fleet.capacity.providers.base import RefusedError
from fleet.capacity.providers.ec2 import Ec2
from fleet.store.redis import autoscaling, keys
from fleet.system.settings import Settings
from tests.capacity.real import training
from tests.harness import Gate, Process, attempt, cli, log_of, script, start, until
from tests.harness.cluster import FLEET
from tests.harness.processes import free_port
from tests.harness.secured import SecuredRedis, write_acl
from tests.harness.team import Server, add_users

pytestmark = pytest.mark.timeout(600)

# A machine is a worker in the background, and a file with its pid. `started` has a line for each request.
COMMANDS = {
    "start": """
        echo "$NODE" >> started
        [ ! -e none-left ] || { echo "out of stock" >&2; exit 1; }
        if [ -e duds ]; then set -- sleep 500; else set -- fleet worker "$@"; fi
        FLEET_REDIS_URL=${WORKER_URL:-$FLEET_REDIS_URL} "$@" >> "$NODE.log" 2>&1 &
        echo $! > "machines/$NODE"
        while [ -e slow ]; do sleep 0.1; done
    """,
    "list": "ls machines",
    "stop": 'kill "$(cat "machines/$NODE")"; rm "machines/$NODE"',
}
ALL_REDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
print("sum", total.item())
"""


class Site:
    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.autoscalers = cluster, folder, []
        (folder / "machines").mkdir(parents=True)

    def configure(self, name="default", **pool):
        pool = {"max_nodes": 2, "node": {"cpus": 1}, "idle_timeout": 2, **pool}
        (self.folder / "pools.yaml").write_text(json.dumps({"interval": 0.3, "pools": {name: pool}}))

    def autoscale(self, **variables):
        log = self.folder / f"autoscaler{len(self.autoscalers)}.log"
        made = Process([*FLEET, "autoscale", "pools.yaml"], log, {**os.environ, **variables}, self.folder).start()
        self.autoscalers.append(made)
        made.wait_until(lambda: "leading" in made.output() or "standing by" in made.output(), "the autoscaler")
        return made

    @property
    def machines(self):
        return os.listdir(self.folder / "machines")

    @property
    def requests(self):
        path = self.folder / "started"
        return path.read_text().split() if path.exists() else []

    def becomes_empty(self, machines=None):
        records = Path(self.cluster.storage).glob
        until(lambda: not (machines() if machines else self.machines), "the machines to be stopped", 150)
        until(lambda: not (self.cluster.nodes() or list(records("capacity/*/machines/*"))), "their records to go")

    def close(self):
        for process in self.autoscalers:
            process.kill()
            print(process.output()[-5000:])
        for name in self.machines:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int((self.folder / "machines" / name).read_text()), signal.SIGKILL)
        for process in self.autoscalers:
            assert "Traceback" not in process.output()


@pytest.fixture
def new_site(new_cluster, tmp_path):
    with contextlib.ExitStack() as stack:

        def make(**options):
            cluster = new_cluster(**options)
            cluster.add_coordinator()
            return stack.enter_context(contextlib.closing(Site(cluster.ready(), tmp_path / "site")))

        yield make


def says(job, text):
    until(lambda: text in (job.why()["autoscaler"] or ""), text)


def test_commands_take_a_pool_from_no_nodes_to_a_finished_gang_and_back(new_site, tmp_path, monkeypatch):
    secured = SecuredRedis(tmp_path / "redis")
    write_acl(secured.folder / "users.acl", REDIS_AUTOSCALER_PASSWORD="its-own-password").check_returncode()
    site = new_site(redis=secured.start())
    node = {"cpus": 1, "labels": {"note": "a b; $(touch oops)"}}
    site.configure("small", commands=COMMANDS, node=node, appear_timeout=1)
    (site.folder / "none-left").touch()
    url = f"rediss://autoscaler:its-own-password@{secured.url.partition('@')[2]}"
    site.autoscale(FLEET_REDIS_URL=url, WORKER_URL=secured.url_of("worker"))
    job = start(
        ALL_REDUCE, workers=2, pool="small", if_unplaceable="fail", label_selector={"note": "a b; $(touch oops)"}
    )
    too_large = start("", workers=3, pool="small")
    says(job, "nodes are delayed: the provider has not started every node: the start command exited with 1: out of")
    says(too_large, "no nodes are coming: the autoscaler may start up to 2")

    requests = len(site.requests)
    dry_run = functools.partial(cli, "autoscale", "--dry-run", "pools.yaml", cwd=site.folder)
    until(lambda: f"would start 2, for {job.id}" in dry_run().stdout, "the failed requests to be given up")
    (site.folder / "duds").touch(), (site.folder / "none-left").unlink()
    says(job, "nodes are coming: the autoscaler is starting 2")
    with Server(site.cluster) as server, monkeypatch.context() as patch:
        server.sign_in(patch, add_users(site.cluster)["vera"])
        assert "nodes are coming" in cli("why", job.id).stdout
    (site.folder / "duds").unlink()
    for name in site.machines:  # They vanish before they have joined.
        os.kill(int((site.folder / "machines" / name).read_text()), signal.SIGKILL)
        (site.folder / "machines" / name).unlink()

    assert job.wait(200) == "succeeded", log_of(job)
    assert "sum 2.0" in log_of(job)
    site.becomes_empty()
    assert len(site.requests) >= requests + 4
    assert not (site.folder / "oops").exists()
    assert [each for each in secured.refusals() if each[1] != "auth"] == []


def test_a_crash_a_second_autoscaler_and_the_loss_of_redis_neither_double_nor_leak_a_node(new_site):
    site = new_site()
    site.configure(commands={**COMMANDS, "list": "[ -e slow ] || ls machines"}, max_nodes=4, idle_timeout=30)
    (site.folder / "slow").touch(), (site.folder / "duds").touch()
    first, second, third = site.autoscale(), site.autoscale(), site.autoscale()
    job = start("wait_for('end')", workers=2)
    until(lambda: len(site.machines) == 2, "the requests")
    first.kill()  # The provider has neither answered nor listed them.
    until(lambda: "leading" in second.output() + third.output(), "a takeover")
    says(job, "the autoscaler is starting 2")

    site.cluster.redis.wipe()
    until(lambda: site.cluster.redis.client.exists(keys.CONFIG), "the coordinator")
    cli("recover")
    says(job, "the autoscaler is starting 2")
    assert len(site.requests) == 2

    (site.folder / "slow").unlink()
    job.cancel()
    site.becomes_empty()
    assert len(site.requests) == 2


def test_a_node_that_never_joins_is_stopped_and_another_fleets_machine_is_not(new_site):
    site = new_site()
    site.configure(commands={**COMMANDS, "list": "ls machines; echo default-abcdef-01234567"}, join_timeout=1)
    (site.folder / "duds").touch()
    autoscaler = site.autoscale()
    job = start("")
    says(job, "has not joined within 1 s")
    job.cancel()
    site.becomes_empty()
    assert "abcdef" not in autoscaler.output()


@pytest.mark.parametrize("listing", ["ls machines", "[ ! -e listed ] || ls machines"], ids=["at once", "late"])
def test_a_start_that_fails_half_way_is_not_repeated_while_its_machine_may_exist(new_site, listing):
    site = new_site()
    site.configure(commands={**COMMANDS, "start": COMMANDS["start"] + "exit 1", "list": listing}, max_nodes=1)
    (site.folder / "duds").touch()
    site.autoscale()
    job = start("")
    says(job, "the start command exited with 1")
    until(lambda: "tries again" not in job.why()["autoscaler"] or len(site.requests) > 1, "the delay to pass")
    assert (autoscaling.capacity(site.cluster.redis.client, "default")["nodes"], len(site.requests)) == (1, 1)
    (site.folder / "listed").touch()
    job.cancel()
    site.becomes_empty()


def test_a_start_that_hangs_holds_up_no_other_start_or_stop(new_site):
    site = new_site()
    hangs_once = "if mkdir hung; then while [ -d hung ]; do sleep 0.1; done; fi"
    site.configure(commands={**COMMANDS, "start": COMMANDS["start"] + hangs_once})
    site.autoscale()
    try:
        attempt(first := start("wait_for('end')"))
        second = start("")
        assert second.wait(200) == "succeeded", log_of(second)
        until(lambda: site.machines == site.requests[:1], "the second machine to be stopped")
        Gate.open("end")
        assert first.wait(200) == "succeeded", log_of(first)
    finally:
        (site.folder / "hung").rmdir()
    site.becomes_empty()


def test_a_machine_that_joins_under_another_name_is_not_stopped_while_it_works(new_site):
    site = new_site()
    command = 'fleet worker "$@" --name=host > log 2>&1 & echo $! > "machines/$NODE"'
    site.configure(commands={**COMMANDS, "start": command}, max_nodes=1, idle_timeout=10)
    autoscaler = site.autoscale()
    attempt(job := start("wait_for('end')"))
    until(lambda: "is not stopped while the node host has work" in autoscaler.output(), "the autoscaler to hold back")
    Gate.open("end")
    assert (job.wait(200), len(job.status()["attempts"])) == ("succeeded", 1)
    until(lambda: not site.machines, "the machine to be stopped")


def test_consolidation_moves_a_job_at_a_checkpoint_and_stops_its_node(new_site, monkeypatch):
    site = new_site()
    site.configure(commands=COMMANDS, node={"cpus": 3}, consolidate=True)
    site.autoscale()
    staying, leaving = start("wait_for('last')"), start("wait_for('leave')", workers=2)
    attempt(staying), attempt(leaving)
    job = fleet.submit(training.write(monkeypatch), workers=2, env={"GATES": os.environ["GATES"]})
    assert training.commits_in(job, 1)["ranks"][0]["node"] == site.requests[1]
    Gate.open("leave")
    assert {rank["node"] for rank in training.commits_in(job, 2)["ranks"]} == {site.requests[0]}
    until(lambda: site.machines == site.requests[:1], "the emptied machine to be stopped")
    training.ends_as_if_undisturbed(job)
    assert (job.status()["failures"], len(staying.status()["attempts"])) == (0, 1)
    Gate.open("last")
    site.becomes_empty()


def test_a_node_that_has_no_record_and_is_not_listed_is_stopped_once_it_is_idle(new_site):
    site = new_site()
    site.configure(commands={**COMMANDS, "start": COMMANDS["start"] + "exit 1", "list": "true"})
    site.autoscale()
    job = start("")
    assert job.wait(200) == "succeeded", log_of(job)
    site.becomes_empty()


def test_a_sweep_waits_for_a_pool_that_has_no_nodes(new_site):
    site = new_site()
    site.configure(commands=COMMANDS, idle_timeout=10)
    site.autoscale()
    script("from fleet import train\ntrain.report({'loss': 1})\n")
    spec = "command: python train.py\nworkers: 2\nsweep: {metric: loss, mode: min, space: {x: {grid_search: [1, 2]}}}"
    cli("run", script(spec, "sweep.yaml"))
    site.becomes_empty()
    assert len(site.requests) == 2


def test_nodes_that_have_joined_are_neither_doubled_nor_stopped_when_redis_is_lost(new_site):
    site = new_site()
    site.configure(commands=COMMANDS, idle_timeout=30)
    site.autoscale()
    attempt(job := start("wait_for('end')"))
    site.cluster.redis.wipe()
    until(lambda: site.cluster.redis.client.exists(keys.CONFIG), "the coordinator")
    cli("recover")
    Gate.open("end")
    assert job.wait(200) == "succeeded", log_of(job)
    assert site.requests == site.machines == [job.status()["attempts"][-1]["ranks"][0]["node"]]


@pytest.mark.parametrize("mode", ["ASYNC", "MEMORY"])
def test_an_unfinished_upload_or_a_snapshot_keeps_a_node_whose_ranks_have_exited(new_site, proxy, s3_server, mode):
    site, storage_is_back = new_site(), threading.Event()
    site.configure(commands=COMMANDS, idle_timeout=0.1)
    site.autoscale()
    proxy.rule = lambda method, path: ("/checkpoints/" in path and storage_is_back.wait(200) and None) or None
    source = f"""
    if ATTEMPT == 1:
        save({{}}, {{"step": 7}}, checkpoint_upload_mode=train.CheckpointUploadMode.{mode})
        print("saved")
        while not train.should_checkpoint_and_stop():
            time.sleep(0.05)
    else:
        print("resumed at", load("step"))
    """
    try:
        job, other = start(source, name="run", storage_path=s3_server.prefix()), start("wait_for('end')")
        node = attempt(job)["ranks"][0]["node"]
        attempt(other), until(lambda: "saved" in log_of(job))
        job.pause()
        until(lambda: not site.cluster.nodes()[node]["tasks"], "its rank to exit")
        Gate.open("end")
        until(lambda: len(site.cluster.nodes()) < 2, "the node that became idle later to go")
        assert (site.machines, site.cluster.nodes()[node]["closure"]) == ([node], None)
    finally:
        storage_is_back.set()
    site.becomes_empty()
    job.resume()
    assert job.wait(200) == "succeeded", log_of(job)
    assert "resumed at 7" in log_of(job)


def test_forget_removes_a_node_that_is_gone_and_no_other(new_cluster):
    cluster = new_cluster(FLEET_NODE_TIMEOUT_S=5).start("a")
    assert "is alive" in cli("forget", "a", code=2).stderr
    cluster.workers["a"].kill()
    until(lambda: cluster.nodes()["a"]["state"] == "lost", "the node to be lost")
    cli("forget", "a")
    assert cluster.nodes() == {}


class Notices(http.server.ThreadingHTTPServer):
    """A stand-in for one instance's metadata, which insists on a token."""

    is_given = False

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            self._answer(200 if self.path == "/latest/api/token" else 404, b"token")

        def do_GET(self):
            is_there = self.server.is_given and self.path == "/latest/meta-data/spot/instance-action"
            status = 401 if self.headers["X-aws-ec2-metadata-token"] != "token" else 200 if is_there else 404
            self._answer(status, b'{"action": "terminate"}')

        def _answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Cloud(contextlib.ExitStack):
    """moto's EC2, whose instances are their user data, run on this machine."""

    def __init__(self, folder):
        super().__init__()
        self._folder, port, self.booted = folder, free_port(), {}
        self.url = f"http://127.0.0.1:{port}"
        server = Process([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], folder / "moto.log")
        self.callback(server.start().kill)
        server.wait_until(lambda: "Running on" in server.output(), "moto")
        self.client = boto3.client("ec2", endpoint_url=self.url)
        image = self.client.describe_images(Owners=["amazon"])["Images"][0]["ImageId"]
        self.client.create_launch_template(LaunchTemplateName="worker", LaunchTemplateData={"ImageId": image})
        self.config = {"region": "us-east-1", "launch_template": "worker", "endpoint_url": self.url, "spot": True}
        self.config["instance_types"] = ["p4d.24xlarge"]

    def instances(self):
        """Boot the new instances, switch off those that have ended, and return the running ones by name."""
        found = (each for group in self.client.describe_instances()["Reservations"] for each in group["Instances"])
        running = {
            next(tag["Value"] for tag in each["Tags"] if tag["Key"] == "Name"): each
            for each in found
            if each["State"]["Name"] == "running"
        }
        for name in running.keys() - self.booted.keys():
            data = self.client.describe_instance_attribute(InstanceId=running[name]["InstanceId"], Attribute="userData")
            notices = self.enter_context(Notices())
            self.callback(notices.shutdown)
            env = {**os.environ, "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://127.0.0.1:{notices.server_port}"}
            command = ["bash", "-c", base64.b64decode(data["UserData"]["Value"]).decode()]
            self.booted[name] = Process(command, self._folder / f"{name}.log", env).start(), notices
            self.callback(self._switch_off, name)
        for name in self.booted.keys() - running.keys():
            self._switch_off(name)
        return running

    def _switch_off(self, name):
        process = self.booted[name][0]
        for member in process.family() if process.alive else ():
            with contextlib.suppress(psutil.Error):
                member.kill()
        process.kill()


def test_ec2_replaces_a_spot_instance_whose_notice_has_drained_it_and_ends_with_none(new_site, tmp_path, monkeypatch):
    site = new_site()
    with Cloud(tmp_path) as cloud:
        site.configure(ec2=cloud.config, max_nodes=3, idle_timeout=20, lost_timeout=5)
        site.autoscale()
        job = fleet.submit(training.write(monkeypatch), workers=2, env={"GATES": os.environ["GATES"]})
        until(lambda: len(cloud.instances()) == 2, "two instances")
        assert {each["InstanceLifecycle"] for each in cloud.instances().values()} == {"spot"}
        taken = training.commits_in(job, 1)["ranks"][0]["node"]
        cloud.booted[taken][1].is_given = True
        until(lambda: cloud.instances() and len(cloud.booted) == 3, "a replacement")
        assert taken not in [rank["node"] for rank in training.commits_in(job, 2)["ranks"]]
        training.ends_as_if_undisturbed(job)
        assert not [row for row in job.metrics() if row["superseded"]]
        site.becomes_empty(cloud.instances)
        assert len(cloud.booted) == 3

        with pytest.raises(RefusedError, match="EC2 says InvalidLaunchTemplateName"):
            Ec2("default", Ec2Config(**{**cloud.config, "launch_template": "missing"})).start("a", [])


def test_slurm_takes_a_pool_from_no_nodes_to_a_finished_gang_and_back(slurm, new_site, monkeypatch):
    site = new_site()
    site.configure(slurm={"options": ["--time=30"]}, node={"cpus": 1, "gpus": 1, "memory": "2GiB"}, idle_timeout=10)
    site.autoscale()
    job = fleet.submit(training.write(monkeypatch), workers=2, max_failures=1, env={"GATES": os.environ["GATES"]})
    os.kill(training.commits_in(job, 1)["ranks"][1]["pid"], signal.SIGKILL)
    training.commits_in(job, 2)
    first, _ = slurm.jobs()
    slurm.ask("scancel", "--batch", "--signal=TERM", first)  # What Slurm sends before the time limit.
    training.commits_in(job, 3)
    training.ends_as_if_undisturbed(job)
    site.becomes_empty(slurm.jobs)
    until(lambda: not os.listdir(Settings.load().home / "nodes"), "the workers' folders to go")


def test_a_job_that_slurm_would_never_start_is_cancelled_and_explained(slurm, new_site):
    slurm.ask("scontrol", "create", "PartitionName=short", "Nodes=ALL", "MaxTime=10")
    site = new_site()
    site.configure(slurm={"options": ["--partition=short", "--time=30"]}, join_timeout=5)
    site.autoscale()
    says(job := start(""), "cannot start: Slurm holds its job for the reason PartitionTimeLimit")
    job.cancel()
    site.becomes_empty(slurm.jobs)
