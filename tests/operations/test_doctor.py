"""`fleet doctor` finds real faults, and `fleet support-bundle` tells of a fleet without its secrets."""

import json
import os
import resource
import signal
import subprocess
import tarfile
from pathlib import Path

import pytest

import fleet
from fleet.admin.doctor import services
from fleet.admin.doctor.runner import CheckRunner
from fleet.admin.doctor.scrubbing import Scrubber
from fleet.client import connection
from fleet.store.objects.listing import PROBE
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from tests.harness import Gate, Redis, attempt, cli, run, script, start, until
from tests.harness.cluster import FLEET
from tests.harness.secured import SecuredRedis
from tests.harness.servers import AWS, PASSWORD


class Report(list):
    def said(self, state):
        return {each["check"]: each["detail"] for each in self if each["state"] == state}


def doctor(*options, code):
    report = Report(json.loads(cli("doctor", "--json", *options, code=code).stdout)["checks"])
    assert all(each["fix"] for each in report if each["state"] == "failed")
    return report


def examine(timeout_s=60, **options):
    return Report(map(vars, CheckRunner(connection.current(), timeout_s, **options).run()))


def about_nodes(state):
    return [each for each in examine(1, read_only=True) if (each["check"], each["state"]) == ("nodes", state)]


def leavings(of):
    redis = of.redis.client
    names = [*open_storage(of.storage).keys(""), *map(str, (*redis.keys(), *redis.zrange(keys.JOBS, 0, -1)))]
    return [name for name in names if "doctor" in name or PROBE.search(name)]


def unpacked(*arguments):
    path = Path(cli("support-bundle", *arguments).stdout.strip())
    assert path.stat().st_mode & 0o777 == 0o600
    with tarfile.open(path) as archive:
        return {each.name.partition("/")[2]: archive.extractfile(each).read().decode() for each in archive}


def test_a_healthy_fleet_passes_a_full_one_is_left_alone_and_nothing_stays_behind(cluster):
    report = doctor("--timeout", 60, code=0)
    assert report.said("ok").keys() >= {"redis persistence", "storage", "leader", "heartbeats", "consumers"}
    assert report.said("ok")["all-reduce in default"].endswith("on a and b")
    assert (list(report.said("not checked")), list(report.said("warning"))) == (["gpus"], ["standbys"])
    assert leavings(cluster) == []
    assert not cluster.redis.client.exists(keys.ACTIVE, keys.PLANS)

    interrupted = subprocess.Popen([*FLEET, "doctor"], stdout=subprocess.DEVNULL)
    until(lambda: cluster.redis.client.exists(keys.ACTIVE) or interrupted.poll() is not None, "its job")
    interrupted.terminate()
    interrupted.wait()
    assert leavings(cluster) == []

    filler = start("wait_for('end')", workers=4, priority=-(10**9))
    attempt(filler)
    assert "no two nodes have room" in examine().said("not checked")["all-reduce in default"]
    Gate.open("end")
    assert (filler.wait(), len(filler.status()["attempts"])) == ("succeeded", 1)


def test_each_setting_of_redis_that_could_lose_jobs_fails(tmp_path):
    server = Redis(tmp_path / "redis", "--appendonly", "no", "--maxmemory-policy", "allkeys-lru").start()

    def failures():
        return {each.check: each.detail for each in services.redis_server(server.client) if each.state == "failed"}

    try:
        assert list(failures()) == ["redis persistence", "redis eviction"]
        server.client.config_set("maxmemory-policy", "noeviction", "appendonly", "yes")
        until(lambda: not server.client.info()["aof_rewrite_in_progress"])
        assert failures() == {}
        server.client.config_set("maxmemory", 1000)
        assert list(failures()) == ["redis memory"]
        server.client.config_set("maxmemory", 0)
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (1, 1))  # It can open no new file to rewrite into.
        with pytest.raises(Exception, match="AOF"):
            server.client.bgrewriteaof()
        assert failures() == {"redis persistence": "the last rewrite of the AOF failed"}
    finally:
        server.kill()


@pytest.mark.parametrize("managed", [False, True])
def test_replicas_must_guard_against_a_second_primary_and_a_managed_redis_needs_no_aof(managed, tmp_path):
    as_providers_do = ["--appendonly", "no", "--rename-command", "CONFIG", ""] * managed
    servers = [primary := Redis(tmp_path / "primary", "--repl-diskless-sync-delay", 0, *as_providers_do).start()]

    def states():
        found = {each.check: each.state for each in services.redis_server(primary.client)}
        return found["redis persistence"], found.get("redis replication")

    def add_replica():
        servers.append(Redis(tmp_path / f"replica{len(servers)}", "--replicaof", "127.0.0.1", primary.port).start())
        until(lambda: primary.client.info()["connected_slaves"] == len(servers) - 1)

    try:
        assert states() == ("warning" if managed else "ok", None)
        add_replica()
        assert states() == ("ok", "warning" if managed else "failed")
        if not managed:
            primary.client.config_set("min-replicas-to-write", 1)
            until(lambda: states() == ("ok", "warning"))
            add_replica()
            until(lambda: states() == ("ok", "ok"))
            for replica in servers[1:]:
                replica.kill()
            until(lambda: states() == ("ok", "failed"))
    finally:
        for server in servers:
            server.kill()


def test_trouble_that_a_coordinator_a_job_or_a_node_has_on_record_is_shown(new_cluster):
    own = new_cluster().start("a")
    client, job = own.redis.client, start("pass", workers=3)
    until(lambda: "no present nodes" in job.status()["reason"])
    assert examine(read_only=True).said("failed") == {}

    entry = {"host": "elsewhere", "pid": 7, "fleet": fleet.__version__, "seen_at": client.time()[0] + 600}
    client.hset(keys.COORDINATORS, "other", json.dumps({**entry, "problem": "its thread intake has ended"}))
    record = {**json.loads(client.get(keys.record(job.id))), "storage_trouble": "s3://own does not answer"}
    client.set(keys.record(job.id), json.dumps(record))
    client.hset(keys.NODES, "a", json.dumps({**own.nodes()["a"], "trouble": "no room for the checkpoint"}))
    report = examine(read_only=True)
    assert report.said("failed") == {
        "coordinators": "elsewhere (pid 7): its thread intake has ended",
        "job storage": f"commits or deletions of job {job.id} are stuck: s3://own does not answer",
    }
    assert report.said("warning")["nodes"].endswith("no room for the checkpoint")


def test_each_fault_of_a_node_or_a_leader_is_named_and_the_rest_is_still_checked(new_cluster, tmp_path):
    own = new_cluster(FLEET_NODE_TIMEOUT_S=600)
    assert {"leader", "nodes"} == examine(1).said("failed").keys()
    leader = own.add_coordinator()
    # It claims other versions, its GPU does not exist, and gloo is told of an interface that does not either.
    script("Name: torch\nVersion: 2.7.0\n", "old/torch-2.7.0.dist-info/METADATA")
    older = "import platform, fleet.model.version as v; v.VERSION, platform.python_version = '0.0.1', lambda: '3.9.0'"
    script(older, "old/sitecustomize.py")
    own.add_worker("a", "--health-check", f"test ! -e {tmp_path}/ill", FLEET_HEALTH_EVERY_S=0.1)
    own.redis.client.execute_command("ACL", "SETUSER", "b", "on", f">{PASSWORD}", "+@all", "~*", "&*")
    bad = own.add_worker(
        "b",
        "--gpus",
        1,
        GLOO_SOCKET_IFNAME="none0",
        PYTHONPATH=Path("old").absolute(),
        CUDA_VISIBLE_DEVICES="99",
        FLEET_REDIS_URL=own.redis.url.replace("//:", "//b:"),
    )
    own.ready()

    found = examine().said("failed")
    assert list(found) == [
        "fleet version",
        "python version",
        "torch version",
        "gpus in default",
        "all-reduce in default",
    ]
    assert "2.7.0 on node b" in found["torch version"]
    assert found["gpus in default"].startswith("b: ")
    assert "CUDA cannot be used" in found["gpus in default"]
    assert "none0" in found["all-reduce in default"]

    own.redis.client.execute_command("ACL", "SETUSER", "b", "-brpop", "resetchannels", "&fleet:*")
    report = examine(4)
    assert report.said("failed")["consumers"].endswith("takes tasks on b")
    assert "could land on b" in report.said("not checked")["all-reduce in default"]

    connection.current().drain("b", "new fans", None)
    bad.freeze()
    report = examine()
    assert report.said("failed")["heartbeats"].endswith("from b")
    assert report.said("warning")["nodes"] == "b is drained: new fans"
    assert "the network is not checked" in report.said("ok")["all-reduce in default"]
    assert leavings(own) == []
    bad.discard()

    (tmp_path / "ill").touch()
    until(lambda: own.nodes()["a"]["info"]["ailment"])
    leader.freeze()
    own.redis.client.set(keys.LEADER, "stuck")  # As when its renewer holds the lease, and its loop does not turn.
    found = examine(1).said("failed")
    assert "has not acted on an event" in found["leader"]
    assert "a is quarantined: its health check exited" in found["nodes"]

    leader.kill()
    own.redis.client.delete(keys.LEADER)
    own.add_coordinator(FLEET_NODE_TIMEOUT_S=1)
    until(lambda: own.nodes()["b"]["state"] == "lost")
    (tmp_path / "ill").unlink()
    until(lambda: own.nodes()["a"]["state"] == "ready" and not own.nodes()["a"]["info"]["ailment"])
    assert "b is drained, and its worker is not running" in str(about_nodes("warning"))
    assert not any(each["detail"].startswith("b ") for each in about_nodes("failed"))
    connection.current().undrain("b")
    (lost,) = (each for each in about_nodes("failed") if each["detail"].startswith("b is lost: no heartbeat"))
    assert "`fleet forget b`" in lost["fix"]


def test_storage_that_alters_or_refuses_what_it_is_given_fails(s3, proxy, monkeypatch):
    monkeypatch.setenv("FLEET_STORAGE", url := s3.prefix())
    proxy.rule = lambda method, path: "mangle" if method == "GET" and ".probe" in path else None
    assert "returned other bytes" in examine().said("failed")["storage"]
    proxy.rule = lambda method, path: 403 if method == "PUT" else None
    assert "access was denied" in examine().said("failed")["storage"]
    assert s3.keys(url) == []


def test_servers_that_never_answer_hang_neither_the_doctor_nor_a_bundle(new_cluster, monkeypatch):
    own = new_cluster("s3://fleet/nowhere")
    os.kill(own.redis.pid, signal.SIGSTOP)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{own.redis.port}")
    report = doctor("--timeout", 1, code=1)
    assert report.said("failed") == {"redis": "no answer in 1 s", "storage": "no answer in 1 s"}
    assert "all-reduce" in report.said("not checked")
    parts = unpacked("--timeout", 1, "--job", "any")
    assert parts.keys() == {"about.json", "versions.json", "settings.json", "doctor.json"}
    assert "jobs/any/status.json" in json.loads(parts["about.json"])["missing"]


def test_an_operator_can_make_every_check_and_a_lesser_user_is_told_which_it_cannot(new_cluster, tmp_path, monkeypatch):
    server = SecuredRedis(tmp_path / "secured").start()
    own = new_cluster(redis=server).start("a")
    monkeypatch.setenv("FLEET_REDIS_URL", server.url_of("operator"))
    assert list(examine().said("not checked")) == ["gpus"]
    assert server.refusals() == []
    for user, barred in (("submitter", {"consumers"}), ("viewer", {"consumers", "leader"})):
        monkeypatch.setenv("FLEET_REDIS_URL", server.url_of(user))
        report = examine()
        assert (report.said("failed"), report.said("not checked").keys()) == (
            {},
            {"gpus", "all-reduce in default", *barred},
        )
    assert [key for key in open_storage(own.storage).keys("") if not key.startswith("owners/")] == []
    monkeypatch.setenv("FLEET_REDIS_URL", server.url_of("submitter"))
    job = run("save({}, {'w': 1})")
    cli("rm", job.id, code=1)
    assert len(job.checkpoints()) == 1


def test_a_stopped_local_fleet_is_looked_at_without_being_started_and_its_jobs_can_be_removed():
    job = run("save({}, {'w': 1})")
    fleet.shutdown()
    local = connection.current().local
    assert not local.running

    assert "`fleet up` starts it" in cli("doctor").stdout
    with (local.folder / "coordinator.log").open("a") as log:
        log.write("old\n" * 10**6 + f"the password {local.info.redis_url.split(':')[2].partition('@')[0]}\n")
    parts = unpacked("--job", job.id)
    assert parts["services/coordinator.log"].endswith("old\nthe password [removed]\n")
    assert len(parts["services/coordinator.log"]) < 2**20
    assert json.loads(parts[f"jobs/{job.id}/status.json"])["state"] == "succeeded"
    assert "removed 1 checkpoint" in cli("gc", job.id).stdout
    assert not local.running
    cli("rm", job.id)
    assert not local.running
    fleet.init()
    with connection.current().history() as history:
        assert history.records(everything=True) == []


def test_a_bundle_tells_of_the_fleet_and_holds_no_canary(cluster, monkeypatch):
    monkeypatch.setenv("FLEET_WEBHOOK_URL", "http://127.0.0.1:9/canary-hook")
    monkeypatch.setenv("WANDB_API_KEY", 'canary "quoted"')
    printed = [
        *("posted to http://127.0.0.1:9/canary-hook", json.dumps('canary "quoted"'), PASSWORD),
        *(AWS["AWS_SECRET_ACCESS_KEY"], "canary%20%22quoted%22", "canary-from-env", "postgres://me:canary@db/x"),
    ]
    source = f"print('loss 0.5'); print(*{printed}, sep='\\n'); raise ValueError(os.environ['PLAIN'])"
    job = run(source, "failed", env={"PLAIN": "canary-from-env", "PIN": "canary"})
    before = open_storage(cluster.storage).keys("blobs")

    parts = unpacked("out.tgz", "--job", job.id)

    for secret in ("canary", PASSWORD, AWS["AWS_SECRET_ACCESS_KEY"]):
        assert [name for name, content in parts.items() if secret in content] == []
    documents = {name: json.loads(content) for name, content in parts.items() if name.endswith(".json")}
    assert documents["about.json"]["missing"] == {}
    assert [node["name"] for node in documents["nodes.json"]] == ["a", "b"]
    assert documents["jobs.json"][0]["id"] == job.id
    assert documents["redis-info.json"]["aof_enabled"] == 1
    assert documents[f"jobs/{job.id}/status.json"]["error"]["type"] == "ValueError"
    assert documents[f"jobs/{job.id}/story.json"]["story"]
    assert "[rank 0] loss 0.5" in parts[f"jobs/{job.id}/log.txt"]
    assert open_storage(cluster.storage).keys("blobs") == before
    assert "File exists" in cli("support-bundle", "out.tgz", code=1).stderr


def test_secrets_that_nobody_named_are_known_by_their_looks_and_ordinary_text_stays():
    for text in (
        "Authorization: Bearer CANARY12345",
        "api_key=CANARY",
        '{"password": "a CANARY b"}',
        "--hf-token CANARY",
        "https://CANARY@host/repo",
        "https://host/o?X-Amz-Signature=CANARY&b=1",
        "hf_" + "CANARY" * 4,
        "AKIA" + "CANARY0123456789",
        "eyJCANARY12345.CANARY12345.x",
        "-----BEGIN RSA PRIVATE " + "KEY-----\nCANARY\n-----END RSA PRIVATE KEY-----",
        "x9CANARYq2" * 4,
        ["train.py", "--api-key", "CANARY"],
        {"params": {"db_password": "CANARY"}},
    ):
        assert "CANARY" not in str(Scrubber().value(text))
    ordinary = ["loss=0.5 tokens=512 max_tokens: 9", f"s3://bucket/blobs/{'0a' * 32}", {"tokenizer": "gpt2"}]
    assert Scrubber().value(ordinary) == ordinary
