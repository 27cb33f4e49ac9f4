"""The fleet that starts by itself."""

import json
import os
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import redis

import fleet
from tests.harness import Gate, cli, log_of, pids, reported, script, start, until
from tests.harness.cluster import FLEET

ROOT = Path(__file__).parents[2]


def running():
    """Every process that has to do with this test's FLEET_HOME. Redis overwrites its environment, so it is
    known by its folder."""
    home, found = os.environ["FLEET_HOME"], []
    for process in psutil.process_iter(["environ", "cwd", "cmdline"]):
        if (process.info["environ"] or {}).get("FLEET_HOME") == home or (process.info["cwd"] or "").startswith(home):
            found.append(process)
    return found


def test_a_job_runs_in_place_with_more_ranks_than_cpus_and_leaves_only_its_history():
    script("""
        import os
        from fleet import train
        open(f"wrote{os.environ['RANK']}", "w").close()
        print(os.environ["SECRET"][:3], os.environ["SECRET"])
        train.report({"done": True})
    """)
    workers = os.cpu_count() + 1
    home = Path(os.environ["FLEET_HOME"])
    (home / "storage").mkdir(parents=True, mode=0o755)  # As an earlier release left it.
    variables = {**os.environ, "SECRET": "hunter2-and-more"}
    cli("run", "--workers", workers, "--name", "first", "train.py", env=variables, umask=0o022)
    assert len(list(Path().glob("wrote*"))) == workers
    until(lambda: not running(), timeout=2)
    assert [job["state"] for job in json.loads(cli("jobs", "--json").stdout)] == ["succeeded"]
    assert cli("logs", "first", "--rank", 1).stdout == "[rank 1] hun [secret SECRET]\n"
    assert len(json.loads(cli("metrics", "first", "--json").stdout)) == workers
    assert not running()
    stored = [path for path in home.rglob("*") if path.is_file()]
    for path in stored:
        assert any(not above.stat().st_mode & 0o077 for above in path.parents if above.is_relative_to(home)), path
    assert not [path for path in stored if b"hunter2" in path.read_bytes()]


def test_two_clients_that_start_at_once_share_one_fleet_which_ends_with_its_last_job():
    script("""
        import os, time
        open(f"parent-{os.environ['FLEET_JOB_ID']}", "w").write(str(os.getppid()))
        while not os.path.exists("go"):
            time.sleep(0.01)
    """)
    command = [*FLEET, "submit", "--cpus-per-worker=0.5", "train.py"]
    clients = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    ids = [client.communicate()[0].strip() for client in clients]
    until(lambda: all(os.path.exists(f"parent-{job_id}") and os.path.getsize(f"parent-{job_id}") for job_id in ids))
    assert len({Path(f"parent-{job_id}").read_text() for job_id in ids}) == 1
    Path("go").touch()
    until(lambda: not running(), "the fleet to stop")
    assert [fleet.get_job(job_id).status()["state"] for job_id in ids] == ["succeeded"] * 2


def test_up_keeps_a_private_durable_fleet_until_down_and_unfinished_jobs_go_on_later():
    up = json.loads(cli("up", "--nodes", 2, "--cpus", 1, "--json").stdout)
    assert [(node["name"], node["resources"]["CPU"]) for node in up["nodes"]] == [("local-1", 1), ("local-2", 1)]
    settings = redis.Redis.from_url(up["redis_url"], protocol=2).config_get("appendonly", "bind")
    assert settings == {"appendonly": "yes", "bind": "127.0.0.1"}
    with pytest.raises(redis.AuthenticationError):
        redis.Redis.from_url(re.sub(":[^:]*@", "", up["redis_url"]), protocol=2).ping()
    assert stat.S_IMODE(os.stat(Path(os.environ["FLEET_HOME"], "local")).st_mode) == 0o700
    assert not any(up["redis_url"] in " ".join(process.info["cmdline"]) for process in running())

    job = start("save({'from': load('n')}, {'n': ATTEMPT}); wait_for('go')", workers=2)
    until(job.checkpoints)
    assert job.id in cli("down").stdout
    until(lambda: not running(), timeout=2)
    assert job.status()["state"] == "queued"
    Gate.open("go")
    assert job.wait(100) == "succeeded", log_of(job)
    assert reported(job) == [{"from": None}, {"from": "1"}]


def test_a_local_fleet_mends_itself_and_dies_whole_with_its_supervisor():
    def service(word):
        return next(process for process in running() if word in " ".join(process.info["cmdline"][:5]).split("{")[0])

    job = start("wait_for('go')")
    before = pids(job)
    for word in ("redis-server", "fleet coordinator"):
        service(word).kill()
    Gate.open("go")
    assert job.wait(100) == "succeeded"
    assert pids(job) == before
    service("fleet.local.supervisor").kill()
    until(lambda: not running(), "the services to follow their supervisor")


def test_ranks_start_warm_whatever_the_submitter_has_imported():
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("KMP_", "TORCHINDUCTOR_"))}
    script("import sys; print('warm' * ('torch' in sys.modules))")
    source = """
        import os, sklearn, torch._dynamo, fleet
        assert {"KMP_DUPLICATE_LIB_OK", "TORCHINDUCTOR_CACHE_DIR"} <= set(os.environ)
        for number, chosen in enumerate([{}, {"TORCHINDUCTOR_CACHE_DIR": os.getcwd()}]):
            os.environ.update(chosen)
            assert fleet.submit("train.py", name=f"job{number}").wait(100) == "succeeded"
    """
    cli("up", env=plain)
    subprocess.run([sys.executable, script(source, "submit.py")], env=plain, check=True)
    assert "fresh" not in log_of(fleet.get_job("job0"))
    assert "warm" in log_of(fleet.get_job("job0"))
    assert "TORCHINDUCTOR_CACHE_DIR differs" in log_of(fleet.get_job("job1"))


def test_a_service_that_is_slow_to_crash_stops_the_fleet_and_is_named(tmp_path):
    source = """
        import os, sys, time
        if sys.orig_argv[-1] == "coordinator":
            time.sleep(5)
            print("no such module", flush=True)
            os._exit(1)
    """
    script(source, tmp_path / "broken/sitecustomize.py")
    message = cli("run", script("pass"), env={**os.environ, "PYTHONPATH": str(tmp_path / "broken")}, code=1).stderr
    assert "coordinator exited, saying 'no such module'" in message


def test_with_no_server_and_no_conda_the_message_gives_the_commands(tmp_path):
    env = {**os.environ, "PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    message = cli("run", script("pass"), env=env, code=1).stderr
    assert all(command in message for command in ("apt install redis", "brew install redis", "conda install"))


def test_with_no_server_but_a_conda_one_is_installed_into_the_cache_once(tmp_path):
    """The stand-in for conda links the test's own server, since tests reach no network."""
    conda = tmp_path / "bin" / "micromamba"
    script(
        f"""\
        #!{sys.executable}
        import os, sys
        assert "conda-forge" in sys.argv
        folder = sys.argv[sys.argv.index("-p") + 1] + "/bin"
        os.makedirs(folder)
        os.symlink({shutil.which("redis-server")!r}, folder + "/redis-server")
        """,
        conda,
    )
    conda.chmod(0o755)
    env = {**os.environ, "PATH": str(conda.parent), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    said = [cli("run", "--", "/bin/sh", "-c", ":", env=env).stderr.count("installing Redis") for _ in range(2)]
    assert said == [1, 0]


def test_the_demo_reaches_95_percent_on_held_out_digits():
    shown = subprocess.run([sys.executable, ROOT / "examples/digits.py"], capture_output=True, text=True)
    assert shown.returncode == 0, shown.stderr
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", shown.stdout)[1]) >= 95
    until(lambda: not running(), timeout=2)
