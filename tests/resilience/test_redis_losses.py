"""What was acknowledged outlasts Redis, and no job starts on what Redis may have forgotten."""

import itertools
import json
import threading
import time

import fleet
from fleet.model import codec, events, resources
from fleet.model.failures import Failure
from fleet.model.nodes import NodeInfo
from fleet.model.spec import parse_spec
from fleet.model.tasks import Task
from fleet.store.jobs import admission, inbox
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from tests.harness import cli, until
from tests.harness.coordinators import enqueue, reaches, record, taken_in, writes_lost


def join(cluster, *names, cpus=0):
    """Nodes that have no worker. By default they offer nothing, and so need none."""
    for name in names:
        info = NodeInfo(name, f"first-{name}", "127.0.0.1", resources.to_units({"CPU": cpus}))
        inbox.send(cluster.redis.client, events.NodeJoined(info))
    until(lambda: set(names) <= cluster.nodes().keys())


def restart(cluster):
    """Redis, under a new leader."""
    cluster.coordinators[-1].stop()
    cluster.redis.kill()
    cluster.redis.start()
    cluster.add_coordinator()


def closed(cluster):
    return {name: node["closure"]["kind"] for name, node in cluster.nodes().items() if node["closure"]}


def standing(cluster, jobs):
    records = {name: record(cluster, job.id) for name, job in jobs.items()}
    return {name: (each["state"], each["spec"]["priority"]) for name, each in records.items() if each}


def test_requests_and_closed_nodes_outlast_lost_writes_and_then_the_loss_of_redis(new_cluster):
    own = new_cluster(FLEET_NODE_TIMEOUT_S=600).start()
    names = ("cancelled", "paused", "resumed", "raised", "overtaken")
    jobs = {name: fleet.submit("true") for name in names}
    join(own, "drained", "opened", "bad")
    cli("drain", "opened")
    for name in ("resumed", "overtaken"):
        jobs[name].pause()
        reaches(own, jobs[name].id, "paused")
    inbox.send(own.redis.client, events.Requested(jobs["overtaken"].id, "resume"))  # As an older client does.
    reaches(own, jobs["overtaken"].id, "queued")
    with writes_lost(own):
        cli("drain", "drained", "--reason", "new driver")
        cli("undrain", "opened")
        cli("project", "vision", "--weight", 3)
        quarantine = b'1 ClosureFound {"name": "bad", "closure": {"kind": "quarantined", "reason": "it fails jobs"}}'
        own.redis.client.xadd(keys.EVENTS, {"e": quarantine})
        taken_in(own, sent := enqueue(own))
        jobs["queued"] = fleet.get_job(sent)
        own.coordinators[0].stop()
        jobs["late"] = fleet.submit("true")
        jobs["late"].pause()
        jobs["cancelled"].cancel()
        for action in ("pause", "resume", "pause"):
            getattr(jobs["paused"], action)()
        jobs["resumed"].resume()
        for priority in (9, -2, 5):
            jobs["raised"].set_priority(priority)
    own.add_coordinator()
    expected = {
        **dict.fromkeys(("resumed", "overtaken", "queued"), ("queued", 0)),
        "cancelled": ("cancelled", 0),
        "paused": ("paused", 0),
        "late": ("paused", 0),
        "raised": ("queued", 5),
    }
    until(lambda: standing(own, jobs) == expected, "the requests to be acted on", 30)
    until(lambda: not any(record(own, job.id)["unchecked"] for name, job in jobs.items() if name != "cancelled"))
    assert standing(own, jobs) == expected
    assert closed(own) == {"drained": "drained", "bad": "quarantined"}
    assert own.nodes()["drained"]["closure"]["reason"] == "new driver"
    assert json.loads(own.redis.client.hget(keys.PROJECTS, "default/vision"))["weight"] == 3

    own.coordinators[1].freeze()
    jobs["resumed"].cancel()
    jobs["paused"].resume()
    own.redis.wipe()
    own.coordinators[1].thaw()
    cli("recover")
    expected |= {"resumed": ("cancelled", 0), "paused": ("queued", 0)}
    until(lambda: standing(own, jobs) == expected, "the requests to be acted on after recovery", 30)
    join(own, "drained", "opened", "bad")
    assert closed(own) == {"drained": "drained", "bad": "quarantined"}


def fail_on_bad_and_succeed_elsewhere(cluster):
    redis, job = cluster.redis.client, fleet.submit("true", max_failures=1)
    for number, exit_code in ((1, 1), (2, 0)):
        until(lambda number=number: len(record(cluster, job.id).get("attempts", ())) == number)
        token = record(cluster, job.id)["attempts"][-1]["token"]
        if exit_code:
            inbox.send(redis, events.RankFailed(job.id, token, 0, Failure("process", "OSError", "", node="bad")))
        inbox.send(redis, events.RankExited(job.id, token, 0, 0, exit_code))
    reaches(cluster, job.id, "succeeded")


def test_an_automatic_quarantine_outlasts_a_failover_that_comes_before_storage_has_it(new_cluster, proxy, s3_server):
    own = new_cluster(s3_server.prefix(), FLEET_NODE_TIMEOUT_S=600).start()
    redis = own.redis.client
    join(own, "bad", "good", cpus=1)
    for _ in range(2):
        fail_on_bad_and_succeed_elsewhere(own)
    proxy.rule = lambda method, path: 403 if method == "PUT" and "/nodes/" in path else None
    server = until(lambda: redis.hget(keys.POSITION, "server"))
    with writes_lost(own), redis.monitor() as monitor:
        fail_on_bad_and_succeed_elsewhere(own)
        assert closed(own) == {"bad": "quarantined"}
        seen = monitor.listen()
        next(each for each in seen if each["command"].startswith(f"HSET {keys.NODES} bad") and "quaran" in str(each))
        commit = itertools.takewhile(lambda each: each["client_type"] == "lua", seen)
        assert any(each["command"].startswith(f"HSET {keys.CLOSURES} bad") for each in commit)
    until(lambda: own.redis.client.hget(keys.POSITION, "server") != server, "the check against storage", 30)
    proxy.rule = lambda method, path: None
    until(lambda: closed(own) == {"bad": "quarantined"}, "the quarantine to be put back", 30)
    with writes_lost(own):
        cli("undrain", "bad")
    until(lambda: closed(own) == {}, "the release to be put back", 30)


def test_a_request_works_while_storage_is_down_and_is_stored_once_it_is_back(new_cluster, proxy, s3_server):
    own = new_cluster(s3_server.prefix()).start()
    cancelled, paused = fleet.submit("true"), fleet.submit("true")
    taken_in(own, cancelled.id, paused.id)
    with writes_lost(own):
        proxy.rule = lambda method, path: 403
        for action, job in (("cancel", cancelled), ("pause", paused)):
            assert "not yet durable" in cli(action, job.id).stderr
        reaches(own, cancelled.id, "cancelled")
        reaches(own, paused.id, "paused")
        proxy.rule = lambda method, path: None
        until(lambda: not own.redis.client.exists(keys.UNARCHIVED))
    reaches(own, paused.id, "paused")
    reaches(own, cancelled.id, "cancelled")


def test_after_a_restart_a_job_waits_for_its_own_check_and_for_no_other(new_cluster, proxy, s3_server):
    own, answer, asked = new_cluster(s3_server.prefix()).start(), threading.Event(), []
    redis, dead = own.redis.client, s3_server.prefix()
    spec = parse_spec({"command": "true", "gpus_per_worker": 8})
    crowd = [f"crowd-{number}" for number in range(200)]
    admission.submit_all(redis, open_storage(own.storage), dict.fromkeys(crowd, (spec, Task())))
    unreadable, old = fleet.submit("true", storage_path=dead), fleet.submit("true")
    taken_in(own, old.id)
    until(lambda: redis.hexists(keys.POSITION, "server") and not redis.exists(keys.UNARCHIVED))

    def rule(method, path):
        if "crowd-" in path:
            asked.append(path)
            answer.wait(100)
        return 403 if dead.rpartition("/")[2] in path else None

    try:
        proxy.rule = rule
        restart(own)
        until(lambda: asked, "the checks to begin")
        own.add_worker("a")
        for job in (fleet.submit("true"), old):
            reaches(own, job.id, "succeeded")
    finally:
        answer.set()
    until(lambda: not any(record(own, job_id)["unchecked"] for job_id in crowd))
    assert len(asked) < 2 * len(crowd)
    until(lambda: "checked against storage" in str(unreadable.status()["warnings"]))
    assert unreadable.status()["attempts"] == []
    proxy.rule = lambda method, path: None
    reaches(own, unreadable.id, "succeeded")


def test_no_attempt_starts_after_a_check_against_storage_has_failed(new_cluster, proxy, s3_server):
    own, dead = new_cluster().start(), s3_server.prefix()
    job, bystander = fleet.submit("true", storage_path=dead), fleet.submit("true")
    taken_in(own, job.id, bystander.id)
    proxy.rule = lambda method, path: 403
    restart(own)
    own.add_worker("a")
    reaches(own, bystander.id, "succeeded")
    assert record(own, job.id)["attempts"] == []


def test_a_dead_node_is_forgotten_on_request_or_after_a_day_and_a_live_one_is_not(new_cluster):
    own = new_cluster(FLEET_NODE_TIMEOUT_S=600).start()
    redis = own.redis.client
    join(own, "alive", "dead", "long-dead")
    for name in ("dead", "long-dead"):
        cli("drain", name)
        redis.xadd(keys.EVENTS, {"e": codec.encode_event(events.NodeGone(name, f"first-{name}", "lost", "unplugged"))})
    until(lambda: own.nodes()["long-dead"]["state"] == "lost")
    own.coordinators[0].stop()
    redis.hset(keys.NODES, "long-dead", json.dumps({**own.nodes()["long-dead"], "since": time.time() - 2 * 86_400}))
    own.add_coordinator()
    until(lambda: "long-dead" not in own.nodes(), "the node to leave the list", 30)
    assert "is alive" in cli("forget", "alive", code=2).stderr
    assert "there is no node" in cli("forget", "other", code=2).stderr
    cli("forget", "dead")
    assert list(own.nodes()) == ["alive"]
    join(own, "dead", "long-dead")
    assert closed(own) == {"long-dead": "drained"}
