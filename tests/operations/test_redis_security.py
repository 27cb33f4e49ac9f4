"""A fleet on the Redis that infra/redis ships: TLS only, each part under its own user, and no credential astray."""

import asyncio
import json
import os
import pickle
import re
import subprocess
import sys

import psutil
import pytest
import redis
from celery import Celery
from kombu.exceptions import OperationalError

import fleet
from fleet import train, tune
from fleet.local.local_fleet import LocalFleet
from fleet.model import layout
from fleet.model.errors import SpecError, UnavailableError
from fleet.store.objects.storage import open_storage
from fleet.store.redis import broker, keys
from fleet.store.redis.address import Address
from fleet.system.settings import Settings
from tests.harness import Cluster, Gate, Redis, attempt, cli, log_of, reported, run, start, until
from tests.harness.secured import PASSWORDS, Authority, SecuredRedis, write_acl
from tests.harness.servers import AWS

CANARIES = {
    "FLEET_WEBHOOK_URL": "http://127.0.0.1:9/hooks/canary-hook",
    "FLEET_WEBHOOK_SECRET": "canary-signing",
    "FLEET_UI_TOKEN": "canary-dashboard",
    "FLEET_FLOWER_AUTH": "someone:canary-flower",
    "REDIS_ADMIN_PASSWORD": PASSWORDS["admin"],
    "SOME_PASSWORD": PASSWORDS["worker"],
}
LEAK = re.compile(f"canary-|{AWS['AWS_SECRET_ACCESS_KEY']}")


@pytest.fixture(scope="module")
def _secured(tmp_path_factory, s3_server):
    folder = tmp_path_factory.mktemp("secured")
    server = SecuredRedis(folder / "redis").start()
    # Without these capabilities, root's processes are as closed to each other as any other user's.
    wrapper = ["setpriv", "--bounding-set=-sys_ptrace,-sys_admin,-perfmon"] * (os.geteuid() == 0)
    with Cluster(folder, s3_server.prefix(), server, **s3_server.env_vars) as made:
        made.add_coordinator(FLEET_REDIS_URL=server.url_of("coordinator"), **CANARIES)
        made.add_worker("a", wrapper=wrapper, FLEET_REDIS_URL=server.url_of("worker"), **CANARIES)
        made.env["FLEET_REDIS_URL"] = server.url_of("submitter")
        yield made.ready()


@pytest.fixture
def secured(_secured, monkeypatch):
    _secured.export(monkeypatch)
    yield _secured
    print(_secured.logs())
    refused = _secured.redis.refusals()
    _secured.redis.client.acl_log_reset()
    assert refused == []
    for service in (*_secured.coordinators, *_secured.workers.values()):
        assert not LEAK.search(service.output())


def cli_as(server, user, *arguments, code=0):
    done = cli(*arguments, code=code, env={**os.environ, "FLEET_REDIS_URL": server.url_of(user)})
    assert not LEAK.search(done.stdout + done.stderr)
    return done


def ping_as(server, user, timeout):
    app = broker.celery_app(Address(server.url_of(user)))
    app.control.mailbox.producer_pool = None  # Its connections are shared by all apps, and some tests cut them.
    with app.connection_for_write() as connection:
        return app.control.ping(limit=1, timeout=timeout, connection=connection)


def test_each_part_does_all_of_its_work_under_its_own_user(secured):
    server = secured.redis
    source = "save({'from': load('n')}, {'n': ATTEMPT}); train.collective.barrier(); sys.exit(ATTEMPT == 1)"
    job = run(source, workers=2, max_failures=1, name="named", storage_path=f"{secured.storage}-own")
    assert (reported(job)[-1], len(job.checkpoints())) == ({"from": "1"}, 2)

    with Celery(set_as_current=False) as app:
        app.conf.update(Address(server.url_of("submitter")).celery_options())
        sent = [app.send_task("fleet.submit", [{"command": ["true"]}], queue="fleet", priority=p).id for p in (0, 5)]
    until(lambda: server.client.exists(*map(keys.record, sent)) == 2, "the queue's jobs")
    assert [fleet.get_job(job_id).wait(60) for job_id in sent] == ["succeeded"] * 2

    def trial(config):
        for _ in range(2):
            tune.report({"score": config["x"]})

    tuning = tune.TuneConfig(metric="score", mode="max", scheduler=tune.schedulers.ASHAScheduler(max_t=2))
    results = tune.Tuner(trial, param_space={"x": tune.grid_search([1, 2])}, tune_config=tuning).fit()
    assert results.get_best_result().config == {"x": 2}

    class Steering(train.WorkerGroupCallback):
        def after_worker_group_start(self, worker_group):
            other = fleet.submit("true", cpus_per_worker=64)
            other.cancel()
            assert (worker_group.execute(int), other.wait(60)) == ([0], "cancelled")

    train.DataParallelTrainer(lambda: None, run_config=train.RunConfig(callbacks=[Steering()])).fit()

    waiting = fleet.submit("true", cpus_per_worker=64)
    waiting.set_priority(1)
    assert waiting.id in cli_as(server, "viewer", "queue").stdout
    cli_as(server, "submitter", "cancel", waiting.id)
    for user in ("flower", "operator"):
        assert ping_as(server, user, 30) == [{"fleet@a": {"ok": "pong"}}]
    assert "'submitter' remove jobs" in cli_as(server, "submitter", "rm", job.id, code=1).stderr
    assert len(job.checkpoints()) == 2
    for command in (["pools", "--add", "spare"], ["gc", job.id], ["rm", job.id], ["recover"], ["doctor"]):
        cli_as(server, "operator", *command)
    assert not server.client.exists(keys.record(job.id))


FORBIDDEN = {
    "the lease": ("SET", keys.LEADER, "mine"),
    "the lease, from a script": ("EVAL", "redis.call('SET', KEYS[1], 'mine')", 1, keys.LEADER),
    "plans": ("HSET", keys.PLANS, "token", "{}"),
    "orders": ("HSET", keys.orders("node"), "token", "{}"),
    "the fleet's storage": ("HSET", keys.CONFIG, "storage", "/elsewhere"),
    "the inbox's removal": ("DEL", keys.EVENTS),
    "control": ("PUBLISH", "/0.celery.pidbox", "{}"),
    "heartbeats": ("HINCRBY", keys.HEARTBEATS, "node", 1),
    "a node's queue": ("LPUSH", layout.node_queue("other"), "{}"),
    "a record's removal": ("DEL", keys.record("job")),
    "a request": ("XADD", keys.EVENTS, "*", "e", "{}"),
    "another program's key": ("GET", "theirs"),
    "flush": ("FLUSHALL",),
    "config": ("CONFIG", "GET", "masterauth"),
    "acl": ("ACL", "SETUSER", "viewer", "+@all"),
    "monitor": ("MONITOR",),
    "replication": ("SYNC",),
    "disconnecting": ("CLIENT", "KILL", "USER", "worker"),
}
GRANTED = {
    "viewer": set(),
    "flower": {"control"},
    "submitter": {"a request"},
    "driver": {"a request"},
    "operator": {"a request", "control", "a record's removal"},
    "worker": {"a request", "heartbeats", "a node's queue"},
    "coordinator": set(list(FORBIDDEN)[:11]) - {"control"},
}


@pytest.fixture
def server(tmp_path):
    made = SecuredRedis(tmp_path / "redis").start()
    yield made
    made.kill()


def test_each_user_is_refused_all_but_its_own_work_and_is_told_so_by_name(server):
    for user, granted in GRANTED.items():
        address, allowed = Address(server.url_of(user)), set()
        with address.connect() as client:
            for what, command in FORBIDDEN.items():
                try:
                    client.execute_command(*command)
                    allowed.add(what)
                except redis.ResponseError as error:
                    said = str(address.unavailable(error))
                    assert f"does not let the user {user!r}" in said
        assert allowed == granted, user
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("localhost", server.port, ssl=True, ssl_ca_certs=str(server.authority.ca), retry=None).ping()
    assert "does not let the user 'submitter' run a worker" in cli_as(server, "submitter", "worker", code=1).stderr


def test_the_shipped_server_keeps_its_data_and_takes_two_passwords_during_a_rotation(server):
    def login(password):
        return Address(re.sub(r"worker:[^@]*", f"worker:{password}", server.url_of("worker"))).open()

    settings = server.client.config_get("port", "appendonly", "maxmemory-policy")
    assert settings == {"port": "0", "appendonly": "yes", "maxmemory-policy": "noeviction"}
    server.client_of("coordinator").pipeline().set("fleet:a", 1).set("fleet:b", 2).execute()
    server.kill()
    assert server.start().client.mget("fleet:a", "fleet:b") == [b"1", b"2"]

    acl = server.folder / "users.acl"
    write_acl(acl, REDIS_WORKER_PASSWORD="new", REDIS_WORKER_PASSWORD_OLD="old", REDIS_VIEWER_PASSWORD=None)
    assert not re.search("canary|viewer", acl.read_text())
    assert acl.stat().st_mode & 0o077 == 0
    server.client.acl_load()
    assert login("old")[0].ping() and login("new")[0].ping()  # noqa: PT018
    with pytest.raises(UnavailableError, match="refused the password of the user 'worker'"):
        login("other")

    before = acl.read_text()
    for name, value in (("REDIS_WORKER_PASSWORD", ""), ("REDIS_WORKER_PASSWORD", None), ("REDIS_ADMIN_PASSWORD", "")):
        done = write_acl(acl, **{name: value})
        assert (done.returncode, f"{name} is empty" in done.stderr, acl.read_text()) == (2, True, before)


def test_certificates_are_verified_by_every_client_and_each_mistake_is_named(server, tmp_path):
    def by_celery(address):
        with broker.celery_app(address).connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)

    async def ping(address):
        async with address.connect_async() as client:
            await client.ping()

    def check(url, complaint=None):
        address = Address(url)
        if complaint is None:
            return address.open(), asyncio.run(ping(address)), by_celery(address)
        with pytest.raises(UnavailableError, match=complaint) as caught:
            address.open()
        assert not LEAK.search(str(caught.value))
        with pytest.raises(redis.ConnectionError):
            asyncio.run(ping(address))
        with pytest.raises(OperationalError):
            by_celery(address)
        return None

    url, stranger = server.url_of("worker"), Authority(tmp_path / "stranger")
    bare, by_number = url.partition("?")[0], url.replace("localhost", "127.0.0.1")
    check(url)
    check(bare, "certificate of Redis at .* is not trusted.*ssl_ca_certs")
    check(server.url_of("worker", ssl_ca_certs=stranger.ca), "is not trusted")
    check(by_number, "is not trusted: IP address mismatch")
    check(f"{by_number}&ssl_check_hostname=false")
    check(f"{bare}?ssl_cert_reqs=none")
    check(bare.replace("rediss", "redis"), "needs TLS, use rediss://")
    server.client.config_set("tls-auth-clients", "yes")
    check(url, "needs a client certificate")
    check(server.url_of("worker", **stranger.client_options), "needs a client certificate")
    check(server.url_of("worker", **server.authority.client_options))

    plain = Redis(tmp_path / "plain").start()
    try:
        with pytest.raises(UnavailableError, match="does not answer in TLS"):
            Address(plain.url.replace("redis", "rediss")).open()
    finally:
        plain.kill()
    for wrong, complaint in {
        f"{bare}?ssl_ca_certs=/no/such/file": "absolute path of a readable file",
        f"{bare}?ssl_ca_certs={__file__}": "cannot load ssl_ca_certs",
        f"{url}&ssl_certfile={stranger.ca}": "cannot load ssl_certfile and ssl_keyfile",
        f"{bare}?ssl_ca_cert={stranger.ca}": "only ssl_ca_certs",
        url.replace("rediss", "redis"): "only a rediss:// address takes options",
        "redis://worker:123/canary-x@localhost/0": "percent-encoded",
        "redis://worker:123?canary-x@localhost/0": "takes options",
    }.items():
        with pytest.raises(SpecError, match=complaint) as caught:
            Address(wrong)
        assert not LEAK.search(str(caught.value))


def test_a_worker_on_a_verified_connection_does_not_call_it_insecure_when_asked_for_its_settings(secured):
    app = broker.celery_app(Address(secured.redis.url_of("flower")))
    app.control.mailbox.producer_pool = None
    with app.connection_for_write() as connection:
        assert app.control.inspect(limit=1, timeout=30, connection=connection).conf()
    assert "insecure" not in secured.workers["a"].output()


def test_services_say_when_redis_refuses_them_and_go_on_once_it_does_not(secured):
    server, worker, (coordinator,) = secured.redis, secured.workers["a"], secured.coordinators
    server.client.execute_command("ACL", "SETUSER", "worker", "clearselectors")
    server.client.execute_command("ACL", "SETUSER", "coordinator", "resetpass", ">another")
    server.client.client_kill_filter(user="coordinator")
    worker.wait_until(lambda: "does not let the user 'worker'" in worker.output(), "the worker's complaint")
    coordinator.wait_until(lambda: "password of the user 'coordinator'" in coordinator.output(), "a complaint")
    server.client.acl_load()
    run("pass")
    server.client.acl_log_reset()


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_is_never_loaded_and_does_the_worker_no_harm(secured, tmp_path):
    server, worker, trap = secured.redis, secured.workers["a"], Trap(tmp_path / "sprung")
    job = start("wait_for('go')")
    attempt(job)
    with Celery(set_as_current=False) as app:
        app.conf.update(Address(server.url).celery_options())
        app.send_task(broker.RANK_TASK, [trap], queue=layout.node_queue("a"), serializer="pickle")
        submitted = app.send_task(keys.SUBMIT_TASK, [trap], queue=keys.SUBMIT_QUEUE, serializer="pickle").id
        with app.producer_or_acquire() as producer:
            command = {"method": "ping", "arguments": {"trap": trap}}
            producer.publish(command, exchange=app.control.mailbox.exchange, serializer="pickle")
    until(lambda: worker.output().count("Refusing to deserialize") >= 2, "both messages to be refused")
    # Without even Celery's envelope.
    for message in (pickle.dumps(trap), "{}", "[1]"):
        server.client.lpush(layout.node_queue("a"), message)
        server.client.publish("/0.celery.pidbox", message)
    run("pass")
    until(lambda: ping_as(server, "flower", 2), "the control channel")
    Gate.open("go")
    assert (job.wait(60), len(job.status()["attempts"]), worker.alive) == ("succeeded", 1, True)
    assert "serializer='json'" in fleet.get_job(submitted).status()["reason"]
    assert not os.path.exists(trap.path)


LOOK_AROUND = """
import contextlib, psutil
seen = {"own": "canary-" in str(os.environ)}
for process in (psutil.Process(), *psutil.Process().parents()[:2]):
    try:
        seen[process.pid] = "canary-" in Path(f"/proc/{process.pid}/environ").read_text()
    except PermissionError:
        seen[process.pid] = "closed"
targets = []
for name in os.listdir("/proc/self/fd"):
    with contextlib.suppress(OSError):
        targets.append(os.readlink(f"/proc/self/fd/{name}"))
Path(os.environ["GATES"], "seen").write_text(json.dumps([seen, targets, psutil.Process().net_connections("inet")]))
print(os.environ["AWS_SECRET_ACCESS_KEY"])
train.report({"key": os.environ["AWS_SECRET_ACCESS_KEY"]})
raise ValueError(os.environ["AWS_SECRET_ACCESS_KEY"])
"""


def test_no_credential_reaches_a_rank_a_command_line_redis_or_storage(secured):
    worker = secured.workers["a"]
    job = run(LOOK_AROUND, "failed")
    seen, targets, connections = json.loads((Gate.folder() / "seen").read_text())
    assert (seen.pop(str(worker.pid)), list(seen.values()), connections) == ("closed", [False] * 3, [])
    assert not [target for target in targets if re.search(r"/lock$|\(deleted\)|eventpoll", target)]
    assert "ValueError: [secret AWS_SECRET_ACCESS_KEY]" in log_of(job)
    for name in ("FLEET_REDIS_URL", "SOME_PASSWORD"):
        assert f"the secret {name} is not set" in run("pass", "failed", secrets=[name]).status()["reason"]

    for options in (
        {"env": {"AWS_SECRET_ACCESS_KEY": "canary-key"}},
        {"env": {"FLEET_REDIS_URL": secured.redis.url}},
        {"storage_path": "s3://id:canary-k/ey@bucket/runs"},
    ):
        with pytest.raises(SpecError, match=r"in secrets|cannot hold a login") as caught:
            fleet.submit("true", **options)
        assert not LEAK.search(str(caught.value))
    with Celery(set_as_current=False) as app:
        app.conf.update(Address(secured.redis.url_of("submitter")).celery_options())
        spec = {"command": ["true"], "start_from": "s3://id:canary-key@bucket/checkpoint"}
        rejected = app.send_task(keys.SUBMIT_TASK, [spec], queue=keys.SUBMIT_QUEUE).id

    client, storage = secured.redis.client, open_storage(secured.storage)
    until(lambda: all(storage.exists(layout.job(each, "record.json")) for each in (job.id, rejected)), "the records")
    client.config_set("rdbcompression", "no")
    stored = [storage.get(f"jobs/{key}") for key in storage.keys("jobs") if key.startswith((job.id, rejected))]
    for place in (stored, [client.dump(key) for key in client.scan_iter()]):
        assert "[secret AWS_SECRET_ACCESS_KEY]" in str(place)
        assert not LEAK.search(str(place))
    assert not LEAK.search(str([member.cmdline() for member in (*worker.family(), *secured.coordinators[0].family())]))


def test_the_local_fleet_s_password_is_in_no_command_line_log_or_job(monkeypatch):
    monkeypatch.setenv("FLEET_UI_TOKEN", CANARIES["FLEET_UI_TOKEN"])
    job = fleet.submit(["sh", "-c", "env; exec sleep 600"])
    until(lambda: "FLEET_JOB_ID" in log_of(job), "the job's variables")
    local = LocalFleet(Settings.load())
    password, supervisor = re.search(r":(\w+)@", local.info.redis_url)[1], psutil.Process(local.info.pid)
    commands = [member.cmdline() for member in (supervisor, *supervisor.children(recursive=True))]
    shown = [commands, [path.read_text() for path in local.folder.glob("*.log")], log_of(job), job.status()]
    job.cancel()
    assert not re.search(f"{password}|{LEAK.pattern}", str(shown))


def test_a_service_s_log_hides_credentials_whoever_quotes_them():
    program = """if True:
        import logging, os, structlog
        from fleet.system import logs
        logs.configure(service="test")
        structlog.get_logger().warning("ours", variables=dict(os.environ))
        try:
            raise OSError("/hooks/canary-hook", "canary-flower", 'canary-"quoted"', "amqp://you:canary-any@host/")
        except OSError:
            logging.getLogger("celery").exception("theirs: %s", "canary-p@ss")
    """
    own = {"FLEET_REDIS_URL": "rediss://worker:canary-p%40ss@host/0?ssl_password=canary-key", **AWS}
    own |= {**CANARIES, "AWS_SESSION_TOKEN": 'canary-"quoted"', "SOME_PASSWORD": "canary-p@ss"}
    said = subprocess.run([sys.executable, "-c", program], env=own, capture_output=True, text=True, check=True).stderr
    assert [json.loads(line)["event"] for line in said.splitlines()] == ["ours", "theirs: [SOME_PASSWORD]"]
    assert not LEAK.search(said)
