"""Each runbook's fault is caused, and then its own commands are run. No shell block may be left out."""

import contextlib
import http.client
import os
import re
import shutil
import site as python_site
import subprocess
import sys
from urllib.parse import quote

import pytest
import redis

import fleet
from fleet.model.version import VERSION
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys, presence
from tests.conftest import ROOT
from tests.harness import Gate, Process, attempt, cli, log_of, pids, reported, run, start, until
from tests.harness.secured import PASSWORDS
from tests.harness.site import RUNBOOKS, Site, blocks, small_disk

TRAIN = """
step = int(load("step", 0))
while not is_open("end"):
    step += 1
    save({"step": step}, {"step": step})
    if train.should_checkpoint_and_stop():
        break
    time.sleep(0.25)
"""


@pytest.fixture
def follow(tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        made = []

        def make(runbook, storage=None, **variables):
            made.append(stack.enter_context(Site(tmp_path / "site", runbook, storage, **variables)))
            made[0].export(monkeypatch)
            return made[0]

        yield make
        print(made[0].logs())
        assert not made[0].unrun
        assert [each for each in made[0].redis.refusals() if each[1] != "auth"] == []


def training(**options):
    job = start(TRAIN, keep_checkpoints=3, **options)
    advances(job)
    return job


def advances(job):
    """It commits a later step than any so far."""

    def latest():
        return max((each["metrics"]["step"] for each in job.checkpoints()), default=0)

    before = latest()
    until(lambda: latest() > before, f"a checkpoint after step {before}")


def finishes(job, *, attempts=None):
    """With no step lost or repeated, and no failure spent."""
    advances(job)
    Gate.open("end")
    assert job.wait(90) == "succeeded", log_of(job)
    steps, status = [row["step"] for row in reported(job)], job.status()
    assert (steps, status["failures"]) == (list(range(1, len(steps) + 1)), 0)
    assert attempts in (None, len(status["attempts"]))


def served(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", f"/{path}")
        return connection.getresponse().read().decode()


def state_of(name):
    return re.search(rf"^{name} +(\w+)", cli("nodes").stdout, re.MULTILINE)[1]


def test_every_runbook_is_listed_has_its_parts_and_is_followed_here():
    names = {path.stem for path in RUNBOOKS.glob("*.md")} - {"README"}
    assert names == set(re.findall(r'follow\("([\w-]+)"', (ROOT / "tests/operations/test_runbooks.py").read_text()))
    assert names == set(re.findall(r"\(([\w-]+)\.md\)", (RUNBOOKS / "README.md").read_text()))
    alerts = (ROOT / "infra/prometheus/alerts.yml").read_text()
    named = set()
    for name in names:
        text = (RUNBOOKS / f"{name}.md").read_text()
        assert re.findall(r"^## (.*)", text, re.MULTILINE) == ["Symptom", "Check", "Fix"]
        assert "Check" in blocks(name)
        named |= {(alert, name) for alert in re.findall(r"`(Fleet[A-Z]\w+)`", text)}
    assert named == set(re.findall(r"alert: (\w+).*?runbook_url: docs/runbooks/([\w-]+)\.md", alerts, re.DOTALL))


def test_a_job_stuck_in_the_queue(follow):
    site = follow("stuck-job").start("a")
    cli("drain", "a")
    cli("project", "vision", "--limit", "CPU=1")
    job = start("pass", workers=2, project="vision")
    busy = start(TRAIN, workers=2)
    until(lambda: "no present nodes" in busy.status()["reason"])
    assert "a closed" in site.run("Check", JOB=busy.id)
    site.run("No present nodes can hold it")
    advances(busy)
    assert "project vision's limit" in site.run("Check", JOB=job.id)
    site.run("It is over its project's limit", PROJECT="vision", RESOURCE="CPU", AMOUNT=2)
    until(lambda: "waiting for 2 x" in job.status()["reason"])
    site.run("It is waiting for resources, or behind another job", JOB=job.id)
    assert job.wait(60) == "succeeded"
    finishes(busy, attempts=2)


def test_a_hung_job(follow):
    site = follow("hung-job", FLEET_STALL_S=1, FLEET_STOP_GRACE_S=2).start("a")
    job = start(
        """
        def read_from_a_dead_mount():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(600)

        for step in range(int(load("step", 0)) + 1, 11):
            save({"step": step}, {"step": step})
            if (step, ATTEMPT) == (5, 1):
                read_from_a_dead_mount()
        """
    )
    until(lambda: attempt(job)["stall"] and job.checkpoints())
    assert "in read_from_a_dead_mount" in site.run("Check", JOB=job.id)
    site.run("Fix", JOB=job.id)
    assert job.wait(60) == "succeeded"
    assert ([row["step"] for row in reported(job)], job.status()["failures"]) == (list(range(1, 11)), 0)
    assert "it has ended (failed)" in site.run("Fix", failing=True, JOB=run("sys.exit(3)", "failed").id)


def test_a_bad_node_and_a_lost_one(follow, tmp_path):
    fault = tmp_path / "fault"
    check = f'test ! -e {fault}/"$FLEET_HOME" || {{ echo fan has stopped; false; }}'
    site = follow("bad-node", FLEET_HEALTH_CHECK=check, FLEET_HEALTH_EVERY_S=0.5, FLEET_NODE_TIMEOUT_S=4).start(
        "a", "b"
    )
    job = training()
    (bad,) = attempt(job)["nodes"]
    (fault / str(site.hosts[bad].state).lstrip("/")).mkdir(parents=True)
    until(lambda: state_of(bad) == "quarantined")
    assert "fan has stopped" in site.run("Check")
    assert "fan has stopped" in site.run("On the node", bad)
    site.run("Take it out", bad)
    assert attempt(job, 2)["nodes"] != [bad]
    site.workers[bad].kill()
    until(lambda: state_of(bad) == "lost")
    assert site.run("On the node", bad, failing=True).startswith("failed")
    shutil.rmtree(fault)
    assert re.search(r"ok +all-reduce in default: .*a and b", site.run("Put it back", bad))
    finishes(job, attempts=2)


def test_coordinator_failover(follow):
    site = follow("coordinator-failover").start("a")
    first, second = site.hosts["a"].services["coordinator"], site.hosts["b"].start("coordinator")
    job = training()
    until(lambda: len(presence.coordinators(site.redis.client)) == 2)
    first.freeze()
    until(lambda: "leading" in served(site.hosts["b"].ports["coordinator"], "readyz"))
    assert site.run("On each coordinator's host", "b").endswith("leading\n")
    second.kill()
    until(lambda: not site.redis.client.exists(keys.LEADER))
    waiting = start("pass")
    assert re.search(r"FAILED +leader.*\n.*fix: .*\n.*coordinator-failover.md", site.run("Check", failing=True))
    assert "timed out" in site.run("On each coordinator's host", "a", failing=True)
    site.run("Fix", "a")
    assert waiting.wait(60) == "succeeded"
    finishes(job, attempts=1)


def test_the_server_is_down_and_its_users_are_gone(follow, tmp_path):
    site = follow("server-down").start()
    server, url = site.hosts["a"].start("server"), f"http://127.0.0.1:{site.hosts['a'].ports['server']}"
    ada = {**os.environ, "FLEET_URL": url, "FLEET_TOKEN": cli("users", "add", "ada").stdout}
    (tmp_path / "users.json").write_text(cli("users", "export").stdout)
    server.kill()
    assert "cannot reach the server" in cli("jobs", env=ada, code=1).stderr
    assert "ada" in site.run("Check")
    site.redis.client.delete(keys.USERS)
    site.run("Restart it")
    until(lambda: "has no users" in cli("jobs", env=ada, code=1).stderr)
    site.run("The users are gone", USERS=tmp_path / "users.json")
    cli("jobs", env=ada)


def test_redis_down_full_and_lost(follow):
    site = follow("redis-down", FLEET_HEALTH_EVERY_S=1).start("a")
    job = training()
    ranks = pids(job)
    site.redis.kill()
    assert re.search(r"FAILED +redis.*\n.*fix: .*\n.*redis-down.md", site.run("Check", failing=True))
    site.run("It is down")
    advances(job)

    site.redis.client.config_set("maxmemory", "1")
    assert "is at its maxmemory" in cli("submit", "--", "true", code=1).stderr
    assert re.search(
        r"(?s)FAILED +redis memory.*leave the services running.*maxmemory_human:1B", site.run("Check", failing=True)
    )
    site.run("It is full", MORE="1gb")
    advances(job)
    assert (pids(job), len(job.status()["attempts"])) == (ranks, 1)

    old = run("pass")
    old.result()
    site.redis.kill()
    with max((site.redis.folder / "appendonlydir").glob("*.aof")).open("r+b") as file:
        file.write(bytes(100))
    Process.start(site.redis).popen.wait()
    assert "Bad file format" in site.run("Check", failing=True)
    site.run("Its file is damaged")
    assert re.search(rf"FAILED +jobs: .*{job.id}\n.*fleet recover", site.run("Check", failing=True))
    assert "run `fleet recover` first" in cli("cancel", job.id, code=1).stderr
    until(lambda: "fleet_needs_recovery 1" in served(site.hosts["a"].ports["coordinator"], "metrics"))
    reached = max(each["metrics"]["step"] for each in job.checkpoints())
    listed = site.run("Its data is lost")
    assert f"took up {job.id}" in listed
    assert old.id in listed
    attempt(job, 2)
    advances(job)
    Gate.open("end")
    assert (job.wait(60), job.status()["failures"]) == ("succeeded", 0)
    assert min(row["metrics"]["step"] for row in job.metrics() if row["attempt"] == 2) > reached


def test_storage_down_and_full(follow, proxy, s3_server):
    site = follow("storage-down", s3_server.prefix(), **proxy.env_vars).start("a")
    old = run("[save({'step': step}, {'weights': bytes(1_000_000)}) for step in range(4)]")
    old.result()
    job = training()
    proxy.rule = lambda method, path: 503
    until(lambda: job.status()["warnings"])
    shown = site.run("Check", failing=True, JOB=job.id)
    assert re.search(r"FAILED +storage.*503.*\n.*fix: .*\n.*storage-down.md", shown)
    assert re.search(r"^warning .*503", shown, re.MULTILINE)
    proxy.rule = lambda method, path: None
    site.run("It is down", JOB=job.id)
    advances(job)

    hoard = f"{old.status()['path']}/checkpoints"
    proxy.rule = lambda method, path: 507 if method == "PUT" and len(s3_server.keys(hoard)) > 2 else None
    assert re.search(r"FAILED +storage.*507", site.run("Check", failing=True, JOB=job.id))
    site.run("It is full", AGE="1s")
    assert ([each["metrics"] for each in old.checkpoints()], len(old.metrics())) == ([{"step": 3}], 4)
    finishes(job, attempts=1)


def test_a_full_disk(follow):
    site = follow("full-disk", FLEET_HEALTH_EVERY_S=0.5, FLEET_MIN_FREE_DISK_MIB=8)
    with small_disk(site.hosts["a"], 32) as state:
        site.start("a")
        job = training()
        (state / "data-cache").mkdir(exist_ok=True)
        (state / "data-cache/copy").write_bytes(bytes(28 * 2**20))
        until(lambda: state_of("a") == "quarantined")
        shown = site.run("Check")
        assert "its disk has less than 8 MiB free" in shown
        assert re.search(r"^28M\s.*/data-cache$", shown, re.MULTILINE)
        site.run("Fix")
        assert state_of("a") == "ready"
        finishes(job, attempts=2)


def wheel_of(version, folder):
    for package in ("fleet", "workers"):
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("README.md", "pyproject.toml", "fleet/model/version.py"):
        (folder / name).write_text((ROOT / name).read_text().replace(f'"{VERSION}"', f'"{version}"'))
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=folder, check=True)
    return next((folder / "dist").iterdir())


def test_a_rolling_upgrade(follow, tmp_path):
    """The earlier release is this one under a lower number."""
    site = follow("rolling-upgrade")
    earlier, later = wheel_of("0.0.1", tmp_path / "earlier"), wheel_of(VERSION, tmp_path / "later")
    for host in site.hosts.values():
        prefix = host.folder / "prefix"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
        (packages,) = prefix.glob("lib/*/site-packages")
        (packages / "dependencies.pth").write_text(python_site.getsitepackages()[0])
        shutil.unpack_archive(earlier, packages, "zip")
        host.command = [prefix / "bin/python", "-P", "-m", "fleet"]
    site.start("b")
    job = training()
    assert re.search(r"FAILED +fleet version: .*0\.0\.1", site.run("Check", failing=True))
    offline = {"WHEEL": later, "PIP_NO_INDEX": 1, "PIP_DISABLE_PIP_VERSION_CHECK": 1, "PIP_COMPILE": 0}
    site.run("Each coordinator", "a", **offline)
    advances(job)
    site.run("Each node", "b", **offline)
    assert re.search(r"ok +fleet version", site.run("Check"))
    finishes(job, attempts=2)


def test_backup_and_restore(follow, s3, tmp_path):
    site = follow("backup-restore", s3.prefix(), **s3.env_vars).start("a")
    remote = {"TYPE": "s3", "PROVIDER": "SeaweedFS", "ENDPOINT": s3.env_vars["AWS_ENDPOINT_URL"]}
    remote |= {name: s3.env_vars[f"AWS_{name}"] for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY")}
    places = {f"RCLONE_CONFIG_S3_{name}": value for name, value in remote.items()}
    places |= {"LIVE": site.storage.replace("://", ":"), "BACKUP": tmp_path / "backup", "RCLONE_CONFIG": "/dev/null"}
    old = run("print('kept'); save({'loss': 1}, {'weights': 7})")
    old.result()
    job = start("save({}, {'step': 3}) if ATTEMPT == 1 else print('resumed', load('step')); wait_for('end')")
    until(job.checkpoints)
    site.run("Back up", **places)
    run("pass", name="later").result()
    assert "record.json" in site.run("Check", failing=True, **places)
    site.run("Stop everything")
    open_storage(site.storage).delete_folder("")
    assert re.search(r"FAILED +jobs: storage has lost", cli("doctor", "--timeout", 2, code=1).stdout)
    site.run("Restore", **places)
    site.run("Start everything")
    until(lambda: "resumed 3" in log_of(job))
    Gate.open("end")
    assert job.wait(60) == "succeeded"
    assert (list(old.logs(0)), old.result().metrics) == (["[rank 0] kept"], {"loss": 1})
    assert (tmp_path / old.download(tmp_path)[0] / "weights").read_text() == "7"
    with pytest.raises(fleet.FleetError, match="no job"):
        fleet.get_job("later")


def test_rotating_credentials(follow):
    site = follow("rotating-credentials").start("a")
    job, new = training(), "0123456789abcdef" * 3
    (thief := site.redis.client_of("worker")).ping()
    held = thief.connection_pool.get_connection()
    assert "user=worker" in site.run("Check")
    site.redis.client.execute_command("ACL", "SETUSER", "worker", "resetpass", ">mistaken")
    site.redis.client.client_kill_filter(user="worker")
    until(lambda: "refused the password" in served(site.hosts["a"].ports["worker"], "readyz"))
    assert "NEW" in site.run("Add the new password", failing=True)
    said = site.run("Add the new password", NEW=new) + site.run("Add the new password", NEW=new)
    held.disconnect()
    held.connect()
    advances(job)
    still = f"(pid {site.workers['a'].pid})"
    assert still in site.run("See who still has the old one")
    assert still in site.run("Withdraw the old one", failing=True)
    assert site.redis.client_of("worker").ping()
    said += site.run("Move each service to it", NEW=new)
    assert site.redis.client_of("worker").ping()
    assert site.run("See who still has the old one") == ""
    said += site.run("Withdraw the old one")
    finishes(job, attempts=2)
    for use in (site.redis.client_of("worker").ping, lambda: (held.send_command("PING"), held.read_response())):
        with pytest.raises((redis.AuthenticationError, redis.ConnectionError)):
            use()
    assert "reason\nauth" in site.run("Check")
    assert not any(secret in said + site.logs() for secret in (new, quote(PASSWORDS["worker"], safe="")))
