"""Chains and chords finish, each job once, whenever the coordinator dies and whatever Redis loses."""

import ast
import contextlib
import subprocess
import sys
from collections import Counter

import pytest
from celery import chain, group

from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from tests.harness import Gate, cli, until
from tests.harness.application import EXAMPLE, WITHOUT_FLEET, Application, bare_env
from tests.harness.coordinators import reaches, record, writes_lost
from tests.harness.processes import Process
from tests.harness.secured import SecuredRedis, SecuredSentinel

LONG = 120

# Runs a coordinator that is killed once at each of these steps for each task, the first time that it gets there.
DYING = """
import hashlib, os, pkgutil, runpy, signal, sys

folder = sys.argv[1]

def dies_once(step, name):
    try:
        open(os.path.join(folder, hashlib.sha256(name.encode()).hexdigest()[:8] + "." + step), "x").close()
    except FileExistsError:
        return
    os.kill(os.getpid(), signal.SIGKILL)

def around(path, task_of, before=False):
    home, _, name = path.rpartition(".")
    home = pkgutil.resolve_name(home)
    real = getattr(home, name)
    def wrapped(*arguments, **options):
        if before and (task := task_of(*arguments)):
            dies_once(f"before-{name}", task)
        result = real(*arguments, **options)
        if task := task_of(*arguments):
            dies_once(f"after-{name}", task)
        return result
    setattr(home, name, wrapped)

import fleet.store.redis.leader_state as leader_state
leader_state.LEASE_S = 1.0
around("fleet.store.jobs.admission._store", lambda storage, fleet, jobs, others: jobs[0].id)
around("fleet.store.tasks.results.of", lambda redis, storage, record: record["id"], before=True)
around("fleet.coordinator.results.delivery.Delivery.store", lambda self: self._request.id)
around("fleet.coordinator.results.application.Application._put", lambda app, to, *_: app._held is None and to, True)
around("fleet.store.tasks.outbox.settle", lambda redis, table, name, sendings: name)
sys.argv = ["fleet", "coordinator"]
runpy.run_module("fleet", run_name="__main__")
"""


def counted(shop, name, source="", **spec):
    """A job that records each of its runs."""
    return shop.job(f"open(Path(os.environ['GATES'], 'runs'), 'a').write('{name} ')\n{source}", **spec)


def runs():
    return Counter((Gate.folder() / "runs").read_text().split())


@contextlib.contextmanager
def secured_with_sentinel(folder):
    with contextlib.ExitStack() as stack:

        def started(server):
            stack.callback(server.kill)
            return server.start()

        primary = started(SecuredRedis(folder / "primary"))
        started(SecuredRedis(folder / "replica", f"replicaof localhost {primary.port}", authority=primary.authority))
        sentinel = started(SecuredSentinel(folder / "sentinel", primary))
        until(sentinel.knows_a_replica)
        yield primary, sentinel


@pytest.mark.timeout(600)
@pytest.mark.parametrize("backend", [None, "db+sqlite:///{}/results.db"])
def test_a_chain_and_a_chord_finish_under_tls_through_a_kill_at_every_step_and_a_failover(
    backend, new_cluster, tmp_path
):
    settings = {"result_backend": backend.format(tmp_path)} if backend else {}
    with secured_with_sentinel(tmp_path / "servers") as (primary, sentinel):
        own = new_cluster(redis=primary, FLEET_REDIS_URL=sentinel.url_of("submitter"))
        (deaths := tmp_path / "deaths").mkdir()
        variables = {
            "FLEET_REDIS_URL": sentinel.url_of("coordinator"),
            "FLEET_RESULT_BACKEND": settings.get("result_backend", ""),
        }
        coordinator = own.add_coordinator([sys.executable, "-c", DYING, deaths], **variables)
        own.add_worker("a", FLEET_REDIS_URL=sentinel.url_of("worker"))
        own.ready()

        def revived_until(condition):
            until(lambda: (coordinator.alive or coordinator.start()) and condition(), timeout=LONG)

        with Application(tmp_path / "shop", sentinel.url_of("app"), **settings) as shop:
            shop.start()
            first = counted(shop, "first", "save({}, {'w': 1})")
            members = group(counted(shop, f"member{n}", "wait_for('go')", start_from="previous") for n in range(2))
            result = chain(first, shop.note("between"), members, counted(shop, "body"), shop.note("last")).delay()
            revived_until(lambda: (Gate.folder() / "runs").exists() and len(runs()) == 3)
            assert primary.refusals() == []
            Gate.open("go")
            primary.client.execute_command("WAIT", 1, 10_000)
            primary.kill()
            revived_until(lambda: shop.notes("last"))
            assert until(lambda: ready(result)).get(LONG)["state"] == "succeeded"
            assert runs() == dict.fromkeys(("first", "member0", "member1", "body"), 1)
            assert (len(shop.notes("between")), len(shop.notes("last"))) == (1, 1)
            steps = Counter(path.suffix for path in deaths.iterdir())
            assert [steps[step] >= 3 for step in (".after-_store", ".before-of", ".after-of", ".after-store")] == [
                True
            ] * 4
            assert (steps[".before-_put"], steps[".after-_put"]) == ((0, 0) if backend else (1, 1))


def ready(result):
    with contextlib.suppress(Exception):  # The client's connection may still lead to the dead primary.
        return result.ready() and result
    return None


def test_a_job_whose_end_redis_has_lost_does_not_run_again_and_its_chain_goes_on(new_cluster, tmp_path):
    own = new_cluster().start("a")
    with Application(tmp_path / "shop", own.redis.url) as shop:
        result = (counted(shop, "first", "wait_for('go'); train.report({'n': 1})") | counted(shop, "second")).delay()
        until(lambda: result.parent.state == "STARTED" and (Gate.folder() / "runs").exists())
        with writes_lost(own):
            Gate.open("go")
            value = result.get(LONG)
            until(lambda: not open_storage(own.storage).keys("unfinished"))
        for task_id in (result.parent.id, result.id):
            until(lambda task_id=task_id: ready(shop.app.AsyncResult(task_id)))
        assert shop.app.AsyncResult(result.parent.id).get()["metrics"] == {"n": 1}
        assert shop.app.AsyncResult(result.id).get() == value
        assert runs() == {"first": 1, "second": 1}


def test_a_result_that_was_owed_when_redis_was_emptied_is_delivered_after_recovery(new_cluster, tmp_path):
    backend = f"db+sqlite:///{tmp_path}/absent/results.db"
    own = new_cluster(FLEET_RESULT_BACKEND=backend).start("a")
    with Application(tmp_path / "shop", own.redis.url, result_backend=backend) as shop:
        result = (counted(shop, "first") | counted(shop, "second")).delay()
        until(lambda: own.redis.client.hget(keys.OUTBOX, result.parent.id) == b"archived")
        own.redis.wipe()
        until(lambda: own.redis.client.exists(keys.CONFIG))
        cli("recover")
        (tmp_path / "absent").mkdir()
        reaches(own, result.id, "succeeded")
        until(lambda: not open_storage(own.storage).keys("unfinished"))
        assert (record(own, result.parent.id)["state"], runs()) == ("succeeded", {"first": 1, "second": 1})


def test_the_example_application_runs_without_fleet_under_tls_and_the_shipped_users(new_cluster, tmp_path, s3):
    server = SecuredRedis(tmp_path / "redis").start()
    own = new_cluster(s3.prefix(), redis=server, FLEET_REDIS_URL=server.url_of("submitter"), **s3.env_vars)
    own.add_coordinator(FLEET_REDIS_URL=server.url_of("coordinator"))
    own.add_worker("a", FLEET_REDIS_URL=server.url_of("worker"))
    own.ready()
    env = bare_env(FLEET_REDIS_URL=server.url_of("app"), PYTHONDONTWRITEBYTECODE="1")
    worker = Process([*WITHOUT_FLEET, "-m", "celery", "-A", "tasks", "worker", "-c", 1], tmp_path / "log", env, EXAMPLE)
    try:
        worker.start()
        command = [*WITHOUT_FLEET, "pipeline.py", cli("pack", EXAMPLE / "training").stdout.strip()]
        env["FLEET_REDIS_URL"] = server.url_of("submitter")
        done = subprocess.run(command, env=env, cwd=EXAMPLE, capture_output=True, text=True, timeout=LONG, check=False)
        assert done.returncode == 0, done.stderr + worker.output()
        published = ast.literal_eval(done.stdout)
        assert (published["error"] < 0.01, published["model"].endswith("/model.json")) == (True, True)

        with Application(tmp_path / "shop", server.url_of("app")) as shop:
            waiting = shop.job(gpus_per_worker=64).delay()
            waiting.revoke()
            until(lambda: waiting.state == "REVOKED")
        assert server.refusals() == []
        for key in ("fleet.node.a", "fleet:intake", "fleet:events"):
            with pytest.raises(Exception, match=r"[Nn]o permissions"):
                server.client_of("app").lpush(key, "x")
    finally:
        worker.stop()


def test_an_acknowledged_cancellation_of_a_step_not_yet_sent_outlasts_lost_writes(new_cluster, tmp_path):
    own = new_cluster().start("a")
    with Application(tmp_path / "shop", own.redis.url) as shop:
        result = (counted(shop, "first", "wait_for('go')") | counted(shop, "second")).delay()
        until(lambda: result.parent.state == "STARTED")
        with writes_lost(own):
            shop.app.send_task("fleet.cancel", [result.id], queue="fleet").get(LONG)
            own.coordinators[0].kill()
        own.add_coordinator()
        Gate.open("go")
        assert reaches(own, result.id, "cancelled")["attempts"] == []
        until(lambda: not open_storage(own.storage).keys("revoked"))
