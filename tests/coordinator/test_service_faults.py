"""Nodes, coordinators and Redis going away."""

import functools
import json
import os
import shutil

import pytest

import fleet
from fleet.store.redis import keys
from tests.harness import Gate, Redis, attempt, cli, gone, log_of, pids, reported, run, start, until
from tests.harness.coordinators import health
from tests.harness.processes import free_port
from tests.harness.servers import Sentinel

STEPPING = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    step, done = int(load("step", 0)), torch.zeros(1)
    while not done:
        step += 1
        print("step", step)
        save({"step": step}, {"step": step}) if step % 10 == 0 else train.report({"step": step})
        with open(f"{os.environ['GATES']}/steps{RANK}", "a") as steps:
            steps.write(".")
        time.sleep(0.02)
        done.fill_(is_open("end"))
        dist.all_reduce(done)
"""


def stepping(**options):
    job = start(STEPPING, **{"workers": 2, "placement": "SPREAD", "keep_checkpoints": 2, **options})
    until(job.checkpoints, "the first checkpoint")
    return job


def steps():
    """How far rank 0 has got, seen without Redis."""
    return (Gate.folder() / "steps0").stat().st_size


def keeps_stepping(count=25):
    target = steps() + count
    until(lambda: steps() >= target, "more steps")


def assert_undisturbed(job):
    """One attempt, with every step's metrics and log line stored once, and the last checkpoint committed."""
    Gate.open("end")
    assert job.wait(100) == "succeeded", log_of(job)
    assert len(job.status()["attempts"]) == 1, log_of(job)
    every = range(1, steps() + 1)
    for rank in (0, 1):
        assert reported(job, rank) == [{"step": step} for step in every]
        assert list(job.logs(rank)) == [f"[rank {rank}] step {step}" for step in every]
    assert job.checkpoints()[-1]["metrics"] == {"step": every[-1] // 10 * 10}


def assert_resumed(job):
    """Lost for free, and what stands in the end is each step once."""
    keeps_stepping()
    Gate.open("end")
    history = [metrics["step"] for metrics in job.result(100).metrics_history]
    assert history == list(range(1, len(history) + 1))
    assert job.status()["failures"] == 0
    assert job.status()["attempts"][-1]["checkpoint_read"]


def test_ranks_outlive_the_coordinator_and_a_standby_adopts_them(new_cluster):
    own = new_cluster(FLEET_NODE_TIMEOUT_S=4).start("a", "b")
    job = stepping()
    before = pids(job)
    own.coordinators[0].kill()
    keeps_stepping(250)  # Longer than the nodes' timeout.
    assert not any(map(gone, before))
    successors = [own.add_coordinator(), own.add_coordinator()]
    leader = until(lambda: next((one for one in successors if '"leading"' in one.output()), None))
    until(lambda: all("standing by" in one.output() for one in successors))
    leader.freeze()
    until(lambda: all('"leading"' in one.output() for one in successors), "the standby to lead")
    leader.thaw()
    until(lambda: "lost the lease" in leader.output())
    assert_undisturbed(job)
    assert pids(job) == before


def test_workers_take_work_after_three_redis_restarts(new_cluster):
    own = new_cluster().start("a", "b")
    job = stepping()
    for _ in range(3):
        own.redis.kill()
        own.redis.start()
        keeps_stepping(10)
    assert_undisturbed(job)
    assert len(run("pass", workers=4).status()["attempts"]) == 1


def test_a_job_that_ends_during_a_long_outage_is_delivered_whole_and_no_node_is_lost(new_cluster):
    own = new_cluster(FLEET_NODE_TIMEOUT_S=4).start("a", "b")
    job = stepping()
    ranks = pids(job)
    own.redis.kill()
    keeps_stepping(300)
    Gate.open("end")
    until(lambda: all(map(gone, ranks)))
    with pytest.raises(TimeoutError):
        job.wait(0.5)
    own.redis.start()
    assert_undisturbed(job)
    assert "node lost" not in own.coordinators[0].output()


def test_the_spool_is_bounded_by_dropping_log_lines_and_never_metrics(new_cluster):
    own = new_cluster(FLEET_SPOOL_MIB=6).start("a")
    job = start("""
        wait_for("flood")
        for _ in range(200):
            print("x" * 50_000)
        Path(os.environ["GATES"], "flooded").touch()
        for step in range(20_000):
            train.report({"step": step})
    """)
    attempt(job)
    own.redis.kill()
    Gate.open("flood")
    until((Gate.folder() / "flooded").exists)
    own.redis.start()
    assert len(job.result(100).metrics_history) == 20_000
    assert "lines were dropped" in log_of(job)
    assert 100 < len(list(job.logs(0))) < 200


def test_a_sentinel_failover_that_loses_writes_loses_no_metric_checkpoint_or_job(new_cluster, tmp_path):
    master = Redis(tmp_path / "master", "--repl-diskless-sync-delay", 0).start()
    replica = Redis(tmp_path / "replica", "--replicaof", "127.0.0.1", master.port).start()
    sentinel = Sentinel(tmp_path / "sentinel", master)
    try:
        until(lambda: replica.client.info("replication")["master_link_status"] == "up")
        sentinel.start()
        own = new_cluster(redis=master, FLEET_REDIS_URL=sentinel.url).start("a", "b")
        job = stepping()
        master.client.wait(1, 0)
        replica.client.config_set("masterauth", "wrong")  # From here on the replica hears nothing.
        master.client.client_kill_filter(_type="replica")
        keeps_stepping(40)
        late = start("pass", workers=4)
        master.kill()
        until(lambda: replica.client.info("replication")["role"] == "master")
        own.redis = replica
        keeps_stepping()
        assert_undisturbed(job)
        assert late.wait(100) == "succeeded"
    finally:
        for server in (sentinel, master, replica):
            server.kill()


def test_a_follower_whose_subscription_keeps_dropping_sees_each_line_once(cluster):
    job = start("wait_for('go'); [(print(n), train.report({'n': n}), time.sleep(0.002)) for n in range(300)]")
    lines = job.logs(follow=True)
    seen = [next(lines)]
    Gate.open("go")
    for line in lines:
        seen.append(line)
        cluster.redis.client.client_kill_filter(_type="pubsub", skipme=True)
    assert [line for line in seen if "rank 0]" in line] == [f"[rank 0] {n}" for n in range(300)]
    assert job.result().metrics_history == [{"n": n} for n in range(300)]


def test_a_killed_node_is_replaced_from_the_checkpoint_for_free(new_cluster, s3):
    own = new_cluster(s3.prefix(), FLEET_NODE_TIMEOUT_S=4).start("a", "b")
    job = stepping()
    own.workers["a"].kill()
    assert attempt(job, 2)["nodes"] == ["b"], log_of(job)
    assert_resumed(job)
    assert job.status()["attempts"][0]["error"]["type"] == "NodeLost"


def test_a_stopped_worker_hands_its_job_back_for_free(new_cluster):
    own = new_cluster().start("a", "b")
    job = stepping()
    own.workers["b"].stop()
    assert own.workers["b"].popen.returncode == 0
    assert attempt(job, 2)["nodes"] == ["a"]
    assert_resumed(job)
    assert list(own.nodes()) == ["a"]


def test_a_node_frozen_past_its_timeout_commits_nothing_more_and_rejoins(new_cluster):
    own = new_cluster(FLEET_NODE_TIMEOUT_S=4).start("a", "b")
    source = """
        save({}, {"by": ATTEMPT})
        while ATTEMPT == 1:
            wait_for("thawed")
            save({"stale": True}, {"by": "stale"})
            print("stale")
        wait_for("end")
    """
    job = start(source)
    until(job.checkpoints)
    old = pids(job)
    own.workers["a"].freeze()
    assert attempt(job, 2)["nodes"] == ["b"]
    assert own.nodes()["a"]["state"] == "lost"
    Gate.open("thawed")
    own.workers["a"].thaw()
    until(lambda: all(map(gone, old)) and own.nodes()["a"]["state"] == "ready")
    Gate.open("end")
    assert job.wait(60) == "succeeded"
    assert [(checkpoint["attempt"], checkpoint["metrics"]) for checkpoint in job.checkpoints()] == [(1, {}), (2, {})]
    assert "stale" not in log_of(job)
    assert reported(job) == [{}, {}]
    run("pass", workers=4)
    until(lambda: len(os.listdir(f"{job.status()['path']}/checkpoints")) == 2, "the stale files to be collected")


def test_a_node_whose_clock_is_a_day_off_is_healthy(new_cluster, tmp_path):
    own = new_cluster(FLEET_NODE_TIMEOUT_S=4)
    for name, skew in (("behind", -86_400), ("ahead", 86_400)):
        (tmp_path / name).mkdir()
        patch = f"import time; real = time.time; time.time = lambda: real() + {skew}"
        (tmp_path / name / "sitecustomize.py").write_text(patch)
    own.add_coordinator(PYTHONPATH=tmp_path / "ahead")
    own.add_worker("a", PYTHONPATH=tmp_path / "behind")
    own.add_worker("b", PYTHONPATH=tmp_path / "ahead")
    own.ready()
    job = stepping()
    keeps_stepping(250)
    assert_undisturbed(job)


def test_a_finished_jobs_history_outlives_every_process_and_redis_keeps_little_of_it(new_cluster, s3):
    first = new_cluster(s3.prefix()).start("a")
    job = run("[print('x' * 1000) for _ in range(30_000)]; save({'loss': 1}, {'f': 1})", name="old")
    job.result()
    client = first.redis.client
    assert 0 < client.ttl(keys.feed("log", job.id)) <= 30
    assert {key for key in client.scan_iter(f"*{job.id}*") if client.ttl(key) < 0} == {keys.record(job.id).encode()}
    before = job.status(), log_of(job), job.metrics(), job.checkpoints()
    first.close()
    new_cluster(first.storage)
    job = fleet.get_job(job.id)
    assert (job.status(), log_of(job), job.metrics(), job.checkpoints()) == before
    assert job.id in cli("jobs", "--all").stdout


def test_recover_rebuilds_history_and_resumes_unfinished_jobs_after_redis_is_lost(new_cluster, s3):
    own = new_cluster(s3.prefix()).start("a", "b")
    finished = run("train.report({'loss': 1})", name="finished")
    finished.result()
    running, queued = stepping(), start("pass", workers=4)
    old = pids(running)
    own.redis.wipe()
    until(lambda: all(map(gone, old)))
    last = running.checkpoints()[-1]
    assert running.id in cli("recover", "--dry-run").stdout
    assert not own.redis.client.exists(keys.record(running.id))

    said = cli("recover").stdout
    assert running.id in said
    assert queued.id in said
    assert running.id not in cli("recover").stdout
    assert fleet.get_job("finished").result().metrics == {"loss": 1}
    assert attempt(running, 2)["checkpoint"] >= last["path"]
    keeps_stepping()
    Gate.open("end")
    assert (running.wait(100), queued.wait(100)) == ("succeeded", "succeeded")
    assert running.status()["failures"] == 0


def test_commits_that_redis_has_forgotten_are_found_in_storage(new_cluster, tmp_path):
    """Redis goes back in time and the node is lost too, so no worker can tell the story again."""
    own = new_cluster().start("a")
    source = """
        train.log({"from": load("n")})
        if ATTEMPT == 1:
            save({}, {"n": 1}), wait_for("go"), save({}, {"n": 2}), save({}, {"n": 3}), signal.pause()
    """
    job = start(source, keep_checkpoints=1)
    until(lambda: own.redis.client.exists(keys.checkpoints(job.id)))
    own.redis.freeze()
    shutil.copytree(own.redis.folder, tmp_path / "earlier")
    own.redis.thaw()
    Gate.open("go")
    until(lambda: [checkpoint["index"] for checkpoint in job.checkpoints()] == [3])
    own.workers["a"].kill()
    own.redis.kill()
    shutil.rmtree(own.redis.folder)
    (tmp_path / "earlier").rename(own.redis.folder)
    own.redis.start()
    own.add_worker("a")
    assert job.wait(100) == "succeeded"
    assert reported(job)[-1] == {"from": "3"}, log_of(job)


def test_a_node_whose_consumer_is_deaf_is_shown_unhealthy_and_its_job_goes_elsewhere(new_cluster):
    own = new_cluster(FLEET_NODE_TIMEOUT_S=4)
    rights = functools.partial(own.redis.client.execute_command, "ACL", "SETUSER", "a")
    rights("on", ">password", "~*", "&*", "+@all")
    port = free_port()
    own.add_worker("a", FLEET_REDIS_URL=f"redis://a:password@127.0.0.1:{own.redis.port}/0", FLEET_HTTP=port)
    own.start("b")
    rights("-brpop")  # Only Celery uses it.
    until(own.redis.client.acl_log, "the consumer's next read")
    job = run("pass")
    assert [attempt["nodes"] for attempt in job.status()["attempts"]] == [["a"], ["b"]]
    assert "unhealthy" in cli("nodes").stdout
    assert health(port) == (503, "its Celery consumer is taking no tasks")
    rights("+brpop")
    run("pass", workers=4)
    assert health(port) == (200, "alive")


def test_a_worker_rejoins_a_redis_that_has_gone_back_to_its_predecessor_and_gives_way_to_a_live_one(new_cluster):
    own = new_cluster().start("a")
    redis, worker = own.redis.client, own.workers["a"]
    until(lambda: "joined" in worker.output())
    ours, record = redis.hget(keys.MEMBERS, "a"), own.nodes()["a"]
    record["info"]["incarnation"] = "earlier"
    pipeline = redis.pipeline().hset(keys.NODES, "a", json.dumps(record)).hset(keys.MEMBERS, "a", "earlier")
    pipeline.hincrby(keys.POSITION, "commits", -1).execute()
    worker.wait_until(lambda: redis.hget(keys.MEMBERS, "a") == ours, "it to join again")
    run("pass")
    redis.hset(keys.MEMBERS, "a", "later")
    until(lambda: redis.hincrby(keys.HEARTBEATS, "later") and not worker.alive, "it to give way")
    assert "another worker has taken this node's name" in worker.output()
