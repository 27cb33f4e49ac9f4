"""A node's own trouble moves its jobs, spends none of their retries, and harms nothing in storage."""

import contextlib
import json
import os
import shutil
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest

import fleet
from fleet.client import connection
from fleet.store.redis import keys
from fleet.train import Checkpoint
from tests.harness import Cluster, Gate, attempt, gone, log_of, pids, reported, run, script, start, until
from tests.harness.processes import free_port
from tests.harness.proxy import Proxy

MIB = 1 << 20
ON_SMALL, ON_SOUND = {"label_selector": {"kind": "small"}}, {"label_selector": {"kind": "sound"}}

# Node `a` has a disk of 24 MiB, an empty mount point where others see the shared folder, and a low limit on open files.
HANDICAP = 'mount -t tmpfs -o size=24m none "$FLEET_HOME" && mount -t tmpfs none "$0" && ulimit -Sn 256 && exec "$@"'


@pytest.fixture(scope="module")
def _two_nodes(tmp_path_factory, s3_server):
    folder = tmp_path_factory.mktemp("nodes")
    for name in ("shared", "small"):
        (folder / name).mkdir()
    settings = {"FLEET_STOP_GRACE_S": 2, "FLEET_MIN_FREE_DISK_MIB": 4, "FLEET_STORAGE_TIMEOUT_S": 20}
    with (
        contextlib.closing(Proxy(s3_server)) as proxy_of_a,
        contextlib.closing(Proxy(s3_server)) as proxy_of_b,
        Cluster(folder, s3_server.prefix(), **s3_server.env_vars, **settings) as own,
    ):
        own.proxy, own.proxy_of_b, own.shared = proxy_of_a, proxy_of_b, folder / "shared"
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        wrapper = ["unshare", *user, "--mount", "sh", "-c", HANDICAP, own.shared]
        small = {"FLEET_HOME": folder / "small", "FLEET_STORAGE_TIMEOUT_S": 3, **proxy_of_a.env_vars}
        own.add_worker("a", "--label", "kind=small", wrapper=wrapper, **small)
        own.add_worker("b", "--label", "kind=sound", FLEET_SECRET_TOKEN="only on b", **proxy_of_b.env_vars)
        yield own.start()


@pytest.fixture
def own(_two_nodes, monkeypatch):
    own = _two_nodes
    own.export(monkeypatch)
    yield own
    own.proxy.rule = own.proxy_of_b.rule = lambda *_: None
    print(own.logs())
    for job_id in own.redis.client.sunion(keys.LIVE, keys.ACTIVE):
        fleet.get_job(job_id.decode()).cancel()
    assert all(worker.alive for worker in own.workers.values())
    until(lambda: not own.redis.client.exists(keys.PLANS) and not own.nodes()["a"]["info"]["ailment"])
    for name in own.workers:
        connection.current().undrain(name)


def seen_by_a(own, path):
    return Path(f"/proc/{own.workers['a'].pid}/root{path}")


@contextlib.contextmanager
def only_a(own):
    connection.current().drain("b", "", None)
    yield
    connection.current().undrain("b")


def start_on_a(own, source, **options):
    """The job is placed on `a`, and `b` is open by the time that `a` hears of it."""
    own.workers["a"].freeze()
    try:
        with only_a(own):
            job = start(source, **options)
            until(lambda: job.status()["attempts"])
    finally:
        own.workers["a"].thaw()
    return job


def moved_for_free(job):
    assert job.wait(60) == "succeeded", log_of(job)
    status = job.status()
    assert ([each["nodes"] for each in status["attempts"]], status["failures"]) == ([["a"], ["b"]], 0)
    return status["attempts"][0]["error"]["message"]


def test_a_scripts_last_save_is_kept_although_the_disk_has_no_room_for_a_copy(own):
    job = run("Path(os.environ['FLEET_CHECKPOINT_DIR'], 'model.pt').write_bytes(os.urandom(14 << 20))", **ON_SMALL)
    assert len(job.status()["attempts"]) == 1
    assert "model.pt" in job.checkpoints()[-1]["files"]


def test_a_script_whose_own_write_finds_the_nodes_disk_full_moves_for_free(own):
    moved_for_free(start_on_a(own, "Path('scratch.bin').write_bytes(bytes(30 << 20)); os.remove('scratch.bin')"))


def test_a_job_does_not_start_from_an_empty_mount_point(own):
    (own.shared / "weights").write_text("pretrained")
    job = start_on_a(own, "train.log({'from': load('weights')})", start_from=own.shared)
    moved_for_free(job)
    assert reported(job) == [{"from": "pretrained"}]


def test_one_garbled_download_does_not_make_a_checkpoint_damaged(own):
    maker = run("save({}, {'step': 123})")
    verdicts = ["mangle"]
    own.proxy.rule = lambda method, path: verdicts.pop() if verdicts and path.endswith("/step") else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", own.proxy.env_vars["AWS_ENDPOINT_URL"])
        folder = Checkpoint(maker.checkpoints()[0]["path"]).to_directory()
    assert (Path(folder, "step").read_text(), verdicts) == ("123", [])


def test_a_job_leaves_a_node_that_is_cut_off_from_storage(own):
    own.proxy.rule = lambda *_: 503
    moved_for_free(start_on_a(own, "save({}, {'w': 1})"))


def test_a_job_leaves_a_node_whose_access_to_storage_lapses(own):
    job = start_on_a(own, "train.log({'up': 1}); wait_for('go'); save({}, {'w': 1}); ATTEMPT > 1 or signal.pause()")
    until(lambda: reported(job))
    own.proxy.rule = lambda *_: 403
    Gate.open("go")
    moved_for_free(job)
    assert len(job.checkpoints()) == 1


def test_a_node_with_an_empty_mount_point_writes_nothing_there_and_calls_no_checkpoint_damaged(own):
    source = "train.log({'from': load('step')}); save({}, {'step': int(load('step', 0)) + 1})"
    options = {"storage_path": str(own.shared), "name": "run", "keep_checkpoints": 2}
    run(source, **options, **ON_SOUND)
    job = start_on_a(own, source, **options)
    assert f"node a cannot see the job's storage at {own.shared}/run" in moved_for_free(job)
    assert reported(job)[0] == {"from": "1"}
    assert [Path(each["path"], "step").read_text() for each in job.checkpoints()] == ["1", "2"]
    assert os.listdir(seen_by_a(own, own.shared)) == []


def test_storage_that_is_unmounted_during_training_gets_no_upload_and_the_job_resumes_when_it_is_back(own, tmp_path):
    source = """
        train.log({"from": load("step")})
        if ATTEMPT == 1:
            save({}, {"step": 1}), wait_for("unmounted"), save({}, {"step": 2}), signal.pause()
    """
    job = start(source, storage_path=str(tmp_path / "mount"), name="run", **ON_SOUND)
    until(job.checkpoints)
    (tmp_path / "mount").rename(tmp_path / "away")
    Gate.open("unmounted")
    until(lambda: job.status()["attempts"][0]["error"], timeout=20)
    assert not list(tmp_path.glob("mount/run/checkpoints/*"))
    shutil.rmtree(tmp_path / "mount", ignore_errors=True)
    (tmp_path / "away").rename(tmp_path / "mount")
    assert (job.wait(60), job.status()["failures"], reported(job)[-1]) == ("succeeded", 0, {"from": "1"})


def test_a_job_moves_from_a_node_that_lacks_its_secret_or_its_starting_checkpoint(own):
    assert "the secret TOKEN is not set on a" in moved_for_free(start_on_a(own, "pass", secrets=["TOKEN"]))
    script("", own.shared / "start/weights")
    assert "no checkpoint at" in moved_for_free(start_on_a(own, "pass", start_from=str(own.shared / "start")))


def test_a_job_moves_from_a_node_with_no_room_to_restore_or_to_stage_a_checkpoint(own):
    source = f"""
        from fleet.train import session, staging
        draft = staging.Draft(30 << 20, lambda folder: (folder / "weights").write_bytes(bytes({30 * MIB})))
        session.current().emit({{}}, draft, report=True)
    """
    saver = start_on_a(own, source)
    assert "no room for a checkpoint" in moved_for_free(saver)
    until(lambda: not own.nodes()["a"]["info"]["ailment"])
    assert "no room for 30 MiB" in moved_for_free(start_on_a(own, "pass", start_from=saver.checkpoints()[0]["path"]))


def test_a_worker_whose_temporary_folder_is_cleaned_away_serves_running_and_new_jobs(own):
    source = """
        import threading
        from fleet.train import link
        train.log({}), print("has begun"), wait_for("cleaned")
        while not os.path.exists(os.environ[link.SOCKET_VARIABLE]):
            time.sleep(0.01)
        thread = threading.Thread(target=train.log, args=[{"from": "thread"}])
        thread.start(), thread.join()
    """
    running = start(source, **ON_SOUND)
    until(lambda: "has begun" in log_of(running))
    shutil.rmtree(own.workers["b"].env["TMPDIR"])
    Gate.open("cleaned")
    assert len(run("pass", **ON_SOUND).status()["attempts"]) == 1
    assert (running.wait(30), reported(running)[-1]) == ("succeeded", {"from": "thread"})


def test_the_cache_gives_way_before_the_disk_is_full(own):
    for _ in range(6):
        run(f"save({{}}, {{'weights': os.urandom({3 * MIB})}})", **ON_SMALL)
    until(lambda: not os.listdir(seen_by_a(own, own.folder / "small/nodes/a/attempts")))
    assert shutil.disk_usage(seen_by_a(own, own.folder / "small")).free >= 8 * MIB


def test_a_resume_outlasts_storage_that_is_silent_for_longer_than_its_timeout(own):
    first = run("save({}, {'weights': 'saved'})", **ON_SOUND).checkpoints()[0]["path"]
    own.proxy.rule = lambda method, path: 503 if path.endswith("/weights") else None
    job = start("train.log({'from': load('weights')})", start_from=first, **ON_SMALL)
    until(lambda: any(each["error"] for each in job.status()["attempts"]))
    own.proxy.rule = lambda *_: None
    assert (job.wait(60), job.status()["failures"], reported(job)) == ("succeeded", 0, [{"from": "saved"}])


def test_a_cancel_during_a_download_leaves_no_folder_behind(own):
    first = run("save({}, {f'part{n}': os.urandom(8) for n in range(40)})", **ON_SOUND).checkpoints()[0]["path"]
    asked, cancelled = [], threading.Event()

    def rule(method, path):
        if "/part" in path:
            asked.append(path)
            cancelled.wait()

    own.proxy.rule = rule
    job = start("pass", start_from=first, **ON_SMALL)
    until(lambda: asked)
    job.cancel()
    assert job.wait(60) == "cancelled"
    cancelled.set()
    run("pass", **ON_SMALL)
    until(lambda: not os.listdir(seen_by_a(own, own.folder / "small/nodes/a/attempts")), timeout=20)
    assert len(set(asked)) < 40


def test_a_worker_raises_its_limit_on_open_files(own):
    soft, hard = psutil.Process(own.workers["a"].pid).rlimit(psutil.RLIMIT_NOFILE)
    assert soft == min(hard, 1 << 20)


def test_a_daemon_does_not_outlive_a_killed_fork_server_and_the_server_is_started_again(own):
    source = """
        if ATTEMPT == 1 and os.fork() == 0:
            os.setsid()
            os.fork() and os._exit(0)
            train.log({"daemon": os.getpid()})
            time.sleep(60), os._exit(0)
        ATTEMPT > 1 or signal.pause()
    """
    job = start(source, **ON_SOUND)
    daemon = until(lambda: reported(job))[0]["daemon"]
    psutil.Process(pids(job)[0]).parent().kill()
    assert job.wait(90) == "succeeded"
    assert gone(daemon)

    def plain_servers():
        with contextlib.suppress(psutil.Error, IndexError):
            return [
                child for child in psutil.Process(own.workers["b"].pid).children() if child.cmdline()[-1] == "plain"
            ]

    (idle,) = until(plain_servers)
    idle.kill()
    until(lambda: plain_servers() and idle not in plain_servers())


@pytest.mark.parametrize("part", ["plan", "order"])
def test_what_a_worker_cannot_decode_fails_one_attempt_and_asks_for_an_upgrade(own, part):
    bystander = start("wait_for('end')", **ON_SMALL)
    attempt(bystander)
    client, orders = own.redis.client, keys.orders(own.nodes()["a"]["info"]["incarnation"])
    before = set(client.hkeys(orders))
    own.workers["a"].freeze()
    try:
        job = start("pass", **ON_SMALL)
        (token,) = until(lambda: set(client.hkeys(orders)) - before)
        if part == "plan":
            plan = json.loads(client.hget(keys.PLANS, token))
            client.hset(keys.PLANS, token, json.dumps({**plan, "spec": {**plan["spec"], "from_the_future": 1}}))
        else:
            client.hset(orders, token, json.dumps({"stop": "hibernate"}))
    finally:
        own.workers["a"].thaw()
    own.workers["a"].wait_until(lambda: job.status()["state"] == "succeeded", "the job")
    assert "needs an upgrade" in job.status()["attempts"][0]["error"]["message"]
    Gate.open("end")
    assert (bystander.wait(60), len(bystander.status()["attempts"])) == ("succeeded", 1)


def pause_when_begun(job):
    until(lambda: "has begun" in log_of(job))
    job.pause()
    until(lambda: job.status()["state"] == "paused")


def test_a_slow_save_at_a_pause_is_not_cut_off_while_a_rank_on_another_node_waits_for_it(own):
    source = """
        from fleet.train.collective import barrier
        barrier(), train.should_checkpoint_and_stop(), barrier(), print("has begun")
        while not train.should_checkpoint_and_stop():
            barrier()
        with tempfile.TemporaryDirectory() as folder:
            with open(f"{folder}/weights", "wb", buffering=0) as file:
                for _ in range(0 if RANK else 60):
                    file.write(bytes(64 << 10)), time.sleep(0.1)
            barrier()
            train.report({}, None if RANK else train.Checkpoint.from_directory(folder))
    """
    job = start(source, workers=2, placement="SPREAD")
    pause_when_begun(job)
    assert (len(job.checkpoints()), job.status()["warnings"]) == (1, [])


def test_time_in_which_a_rank_waits_for_its_upload_is_not_taken_from_its_grace(own):
    own.proxy_of_b.rule = lambda method, path: time.sleep(5) if method == "PUT" and path.endswith("/slow") else None
    source = """
        def on_term(*_):
            save({}, {"slow": 1}, checkpoint_upload_mode=train.CheckpointUploadMode.SYNC)
            save({}, {"last": 2}), sys.exit(0)
        signal.signal(signal.SIGTERM, on_term), print("has begun"), signal.pause()
    """
    job = start(source, **ON_SOUND)
    pause_when_begun(job)
    assert (len(job.checkpoints()), job.status()["warnings"]) == (2, [])


def test_a_rank_that_ignores_a_pause_and_keeps_saving_is_still_killed(own):
    source = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN), print("has begun")
        while True:
            save({}, {"weights": bytes(1 << 20)}, checkpoint_upload_mode=train.CheckpointUploadMode.SYNC)
    """
    job = start(source, keep_checkpoints=1, **ON_SOUND)
    pause_when_begun(job)
    assert "did not stop within 2 s" in str(job.status()["warnings"])


def test_a_node_stores_no_outputs_for_an_attempt_that_ended_while_it_was_cut_off(new_cluster):
    own = new_cluster().start("a")
    job = start("wait_for('go'); Path('stale').touch()")
    (pid,) = pids(job)
    own.coordinators[0].freeze()
    # The node cannot read its orders, while Redis comes to hold none for it.
    own.redis.client.execute_command("ACL", "SETUSER", "default", "-evalsha")
    own.redis.client.delete(keys.orders(own.nodes()["a"]["info"]["incarnation"]))
    Gate.open("go")
    until(lambda: gone(pid))
    refused = lambda: sum(entry["count"] for entry in own.redis.client.acl_log())  # noqa: E731
    since = refused()
    until(lambda: refused() > since + 10)
    own.redis.client.execute_command("ACL", "SETUSER", "default", "+evalsha")
    until(lambda: not list(own.folder.glob("home/nodes/a/attempts/*")))
    assert not list(Path(own.storage).glob("jobs/*/outputs/*/stale"))


def test_a_stopping_worker_stays_for_as_long_as_its_upload_moves(new_cluster, s3, proxy, tmp_path):
    """Its patience with silence is cut to 3 s, and the upload takes several times that."""
    own, turn = new_cluster(s3.prefix(), FLEET_DRAIN_S=2), threading.Lock()
    worker = own.add_worker("a", wrapper=patched(tmp_path, "agent._SHUTDOWN_S = 3"))
    own.start()

    def rule(method, path):
        if method == "PUT" and "/part" in path:
            with turn:
                time.sleep(0.3)

    proxy.rule = rule
    source = """
        signal.signal(signal.SIGTERM, lambda *_: (save({}, {f"part{n}": n for n in range(40)}), sys.exit(0)))
        print("has begun"), signal.pause()
    """
    job = start(source)
    until(lambda: "has begun" in log_of(job))
    worker.popen.terminate()
    assert worker.popen.wait(90) == 0
    until(lambda: job.status()["state"] == "queued")
    assert [len(each["files"]) for each in job.checkpoints()] == [40]


def patched(folder, code):
    """A wrapper that runs `code` in a worker, and then its command."""
    source = "import os, runpy, sys\nfrom workers.node import agent, redis_writer\n"
    source += f"from workers.telemetry import profile\n{code}\n"
    source += "del sys.argv[:4]\nrunpy.run_module('fleet', run_name='__main__')\n"
    return ["python", script(source, folder / "patched.py")]


def test_a_failed_task_ends_its_attempt_and_a_failed_redis_writer_ends_the_worker(tmp_path, monkeypatch):
    faults = f"""
def failing(function, flag):
    def fail_once(*args):
        if os.path.exists(flag):
            os.remove(flag)
            raise ZeroDivisionError("injected")
        return function(*args)
    return fail_once
profile.Profile.tick = failing(profile.Profile.tick, "{tmp_path}/watcher")
redis_writer.RedisWriter._number_next = failing(redis_writer.RedisWriter._number_next, "{tmp_path}/writer")
"""
    with Cluster(tmp_path / "fleet") as own:
        own.export(monkeypatch)
        port = free_port()
        worker = own.add_worker("a", "--http", port, wrapper=patched(tmp_path, faults))
        own.start()
        job = start("signal.signal(signal.SIGTERM, signal.SIG_IGN); print('has begun'); signal.pause()", max_failures=1)
        until(lambda: "has begun" in log_of(job))
        (tmp_path / "watcher").touch()
        assert until(lambda: job.status()["attempts"][0]["error"], timeout=20)["message"] == "injected"
        until(lambda: log_of(job).count("has begun") == 2)

        def health():
            try:
                return urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz").read()
            except urllib.error.HTTPError as error:
                return error.code, error.read()

        assert health() == b"alive\n"
        (tmp_path / "writer").touch()
        start("pass")
        until(lambda: health() == (503, b"the Redis writer has stopped\n"), timeout=20)
        assert worker.popen.wait(60) == 1


def test_a_worker_outlives_a_job_that_fills_its_disk(own):
    job = fleet.submit(["sh", "-c", "cat /dev/zero > filler; sleep 2; rm filler"], **ON_SMALL)
    own.workers["a"].wait_until(lambda: job.status()["state"] == "succeeded", "the job")


def test_a_worker_outlives_a_rank_that_truncates_the_file_that_they_share(own):
    source = """
        from fleet.train import link
        os.truncate(link.connect().folder / "pulse", 0)
        os._exit(0)
    """
    job = start(source, **ON_SOUND)
    own.workers["b"].wait_until(lambda: job.status()["state"] == "succeeded", "the job")
