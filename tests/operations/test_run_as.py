"""`fleet worker --run-as`, on a fleet that reaches Redis through Sentinel with a client key that only root may read.

The worker has a mount namespace of its own, in which there is a user `trainer` who can reach the interpreter.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import fleet
from fleet import data, train, tune
from fleet.model import layout
from fleet.store.objects.storage import open_storage
from fleet.system.processes import INSTALL_ROOT
from tests.harness import Cluster, cli, gone, log_of, pids, reported, run, start, until
from tests.harness.cluster import FLEET
from tests.harness.secured import SecuredRedis, SecuredSentinel
from tests.launch.test_environments import wheel

UID, GID, OTHER_GID = 54321, 54322, 54323
CAPABILITIES = "+chown,+dac_override,+kill,+setgid,+setuid"
"""Those that infra/ leaves a worker."""
ROOT_S_OWN = "for root's eyes only"


def namespace(folder):
    """A command to run another under. Closed folders above the installation are replaced there by open, empty ones."""
    needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, INSTALL_ROOT)}
    closed = {path: [above for above in path.parents if not above.stat().st_mode & 0o001] for path in sorted(needed)}
    aside = {path: folder / f"aside{number}" for number, path in enumerate(closed) if closed[path]}
    steps = [("mount", "--bind", folder / name, f"/etc/{name}") for name in ("passwd", "group")]
    steps += [("mount", "--mkdir", "--bind", path, place) for path, place in aside.items()]
    steps += [("mount", "-t", "tmpfs", "-o", "mode=755", "none", top) for top in {closed[path][-1] for path in aside}]
    steps += [("mount", "--mkdir", "--move", place, path) for path, place in aside.items()]
    lines = [shlex.join(map(str, step)) for step in steps]
    return ["unshare", "--mount", "sh", "-ec", "\n".join([*lines, 'exec "$@"']), "-"]


@pytest.fixture(scope="module")
def _separate(s3_server):
    assert os.geteuid() == 0, "only root can test --run-as"
    folder = Path(tempfile.mkdtemp(prefix="fleet-", dir="/tmp"))
    for name, mode in {".": 0o755, "tmp": 0o1777, "trainer": 0o777, "private": 0o700}.items():
        (folder / name).mkdir(exist_ok=True)
        (folder / name).chmod(mode)
    (folder / "passwd").write_text(f"root:x:0:0::/root:/bin/sh\ntrainer:x:{UID}:{GID}::{folder}/trainer:/bin/sh\n")
    (folder / "group").write_text(f"root:x:0:\ntrainer:x:{GID}:\nvideo:x:{OTHER_GID}:trainer\n")
    (folder / "private/file").write_text(ROOT_S_OWN)
    server = SecuredRedis(folder / "redis")
    sentinel = SecuredSentinel(folder / "sentinel", server)
    try:
        with Cluster(folder, s3_server.prefix(), server.start(), **s3_server.env_vars) as made:
            sentinel.start()
            made.add_coordinator(FLEET_REDIS_URL=sentinel.url_of("coordinator"))
            made.add_worker(
                *("a", "--run-as", "trainer", "--health-check", f"grep -q eyes {folder}/private/file"),
                wrapper=[*namespace(folder), "setpriv", "--no-new-privs", f"--bounding-set=-all,{CAPABILITIES}"],
                FLEET_REDIS_URL=sentinel.url_of("worker", **server.authority.client_options),
                TMPDIR=folder / "tmp",
            )
            made.env["FLEET_REDIS_URL"] = sentinel.url_of("submitter")
            yield made.ready()
            assert server.refusals() == sentinel.refusals() == []
    finally:
        sentinel.kill()
        server.kill()
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def separate(_separate, monkeypatch):
    _separate.export(monkeypatch)
    monkeypatch.setenv("FLEET_HOME", str(Path.cwd().parent / "home"))
    yield _separate
    print(_separate.logs())
    assert '"exception"' not in _separate.workers["a"].output()


def test_a_command_and_a_shell_enter_as_the_user(separate):
    job = start("import time; time.sleep(1000)")
    who = "import os; print(os.getresuid(), os.getresgid(), sorted(os.getgroups()))"
    assert cli("exec", job.id, "--", "python", "-c", who).stdout == f"{(UID,) * 3} {(GID,) * 3} {[GID, OTHER_GID]}\n"
    done = cli("shell", job.id, input=f"echo $USER; env; cat {separate.folder}/private/file", code=1)
    assert done.stdout.startswith("trainer\n")
    assert ("canary" in done.stdout, "Permission denied" in done.stderr) == (False, True)
    job.cancel()
    assert job.wait(100) == "cancelled"


def test_jobs_run_as_the_user_and_lose_nothing_by_it(separate):
    job = run(
        """
        import torch
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            model(torch.ones(2)).backward()
            optimizer.step()
        who = [os.getresuid(), os.getresgid(), sorted(os.getgroups()), os.environ["HOME"], os.environ["USER"]]
        save({"who": who, "from": load("n")}, {"n": ATTEMPT})
        Path(f"output{ATTEMPT}").write_text(str(os.path.exists("output1")))
        sys.exit(ATTEMPT == 1)
        """,
        max_failures=1,
        trace_steps="1:3",
    )
    who = [[UID] * 3, [GID] * 3, [GID, OTHER_GID], f"{separate.folder}/trainer", "trainer"]
    assert reported(job)[-1] == {"who": who, "from": "1"}
    assert "fresh interpreters" not in log_of(job)
    job.download("got")
    assert (Path("got/outputs/output2").read_text(), len(job.traces("traces"))) == ("True", 2)

    source = 'cd "$FLEET_CHECKPOINT_DIR"; cat state; echo kept > state; touch .fleet-ready; '
    source += "while [ -e .fleet-ready ]; do sleep 0.05; done; [ $FLEET_ATTEMPT = 2 ]"
    plain = fleet.submit(["sh", "-c", source], max_failures=1)
    assert (plain.wait(60), "kept" in log_of(plain)) == ("succeeded", True)

    def count():
        train.report({"rows": sum(len(batch["id"]) for batch in train.get_dataset_shard("train").iter_batches())})

    class Hear(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            print("heard", metrics, "as", os.getuid())

    config = train.RunConfig(callbacks=[Hear()])
    job = train.DataParallelTrainer(count, datasets={"train": data.range(10)}, run_config=config).submit()
    assert (job.wait(60), f"heard [{{'rows': 10}}] as {UID}" in log_of(job)) == ("succeeded", True), log_of(job)


def test_a_rank_can_be_sampled_inspected_and_cancelled_across_new_connections(separate):
    separate.redis.client.client_kill_filter(user="worker")
    stuck = "def stuck():\n    time.sleep(600)\nfor _ in range(3):\n    train.report({})\nstuck()"
    job = start(stuck, hang_timeout_s=1)
    assert (job.wait(60), "in stuck" in log_of(job)) == ("failed", True)
    job = start("time.sleep(600)")
    (pid,) = pids(job)
    until(lambda: any(row["memory"] for rank in job.profile()["ranks"] for row in rank["series"]), "a sample")
    job.cancel()
    assert (job.wait(60), gone(pid)) == ("cancelled", True)


def test_drivers_and_pip_run_as_the_user_and_drivers_get_no_login(separate):
    class Tell(tune.Callback):
        def setup(self, **_):
            print("driver:", os.getresuid(), os.environ.get("FLEET_REDIS_URL"))

    results = tune.Tuner(lambda _: {"uid": os.getuid()}, run_config=train.RunConfig(callbacks=[Tell()])).fit()
    assert results[0].metrics["uid"] == UID
    said = cli("logs", json.loads(cli("jobs", "--json").stdout)[-1]["id"]).stdout
    assert f"driver: {(UID,) * 3} None" in said

    options, _, name = wheel("small", "")
    shutil.copytree(Path.cwd().parent / "wheels", separate.folder / "wheels")
    command = ["sh", "-c", "stat -c owner=%u $(python -c 'import small; print(small.__file__)')"]
    job = fleet.submit(command, pip=[options, f"--find-links {separate.folder}/wheels", name])
    assert (job.wait(100), f"owner={UID}" in log_of(job)) == ("succeeded", True), log_of(job)


def test_the_worker_touches_no_file_for_a_job_that_the_user_could_not(separate):
    private, worker = separate.folder / "private", separate.workers["a"]
    prelude = f"""
        from fleet.train import link
        PRIVATE, WORKER = Path({str(private)!r}), {worker.pid}
    """
    key = separate.redis.authority.client_options["ssl_keyfile"]
    source = f"""
        key, environment = Path({str(key)!r}), Path(f"/proc/{{WORKER}}/environ")
        for action in (key.read_text, environment.read_text, lambda: os.kill(WORKER, 0)):
            try:
                action()
            except PermissionError:
                print("denied")
    """
    assert log_of(run(prelude + source)).count("denied") == 3
    jobs = []
    for target in (private / "file", "/proc/self/environ"):
        source = f"(link.connect().folder / link.RETURN_FILE).symlink_to({str(target)!r})"
        jobs.append(run(f"{prelude}    {source}", "failed"))
    source = """
        (link.connect().folder / "stack").unlink()
        (link.connect().folder / "stack").symlink_to(PRIVATE / "file")
        for _ in range(3):
            train.report({})
        time.sleep(600)
    """
    jobs.append(run(prelude + source, "failed", hang_timeout_s=1))
    (private / "checkpoint").mkdir()
    shutil.copy(private / "file", private / "checkpoint")
    jobs.append(run("print(load('file'))", "failed", start_from=str(private / "checkpoint")))
    jobs.append(run("save({}, {'planted': 1})", "failed", storage_path=str(private / "runs")))

    assert (private / "file").read_text() == ROOT_S_OWN
    assert not list(private.rglob("planted"))
    assert all("Permission denied" in job.status()["reason"] for job in jobs[:2])
    storage = open_storage(separate.storage)
    until(lambda: all(storage.exists(layout.job(job.id, "record.json")) for job in jobs), "the records")
    for job in jobs:
        for key in storage.keys(layout.job(job.id)):
            assert not re.search(b"eyes only|canary-", storage.get(layout.job(job.id, key))), key


def test_a_worker_that_cannot_run_jobs_as_the_user_says_why(separate, tmp_path):
    def refusal(user, *wrapper, python=FLEET[0]):
        command = [*namespace(separate.folder), *wrapper, python, *FLEET[1:], "worker", "--run-as", user]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.returncode == 2, done.stderr
        return done.stderr

    assert "there is no user 'absent'" in refusal("absent")
    assert "started as root" in refusal("trainer", "setpriv", f"--reuid={UID}", f"--regid={GID}", "--clear-groups")
    assert "set FLEET_HOME" in refusal("trainer", "env", f"FLEET_HOME={separate.folder}/private")
    (separate.folder / "private/venv").symlink_to(sys.prefix)
    assert "trainer cannot run" in refusal("trainer", python=separate.folder / "private/venv/bin/python")
