"""docker-compose.yml, as far as it can be checked with no container engine."""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

import fleet
from tests.harness import Process, cli, run
from tests.harness.cluster import FLEET
from tests.harness.deployed import LONG_UPLOAD_S, ROOT, accepted
from tests.harness.processes import free_port, program

EXAMPLE = (ROOT / ".env.example").read_text()
SECRETS = {name: f"canary{number}ofsixteenormore" for number, name in enumerate(re.findall(r"(?m)^(\w+)=$", EXAMPLE))}
FLEET_SERVICES = ("coordinator", "worker", "gpu-worker", "server", "ui", "flower")


def config(variables, *options):
    """With the example's settings, never a developer's own .env."""
    command = [program("docker-compose"), "--env-file", ".env.example", *options, "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env={"HOME": os.getcwd(), **variables}, capture_output=True, text=True)


@functools.cache
def services(*options):
    done = config(SECRETS, *options)
    assert (done.returncode, done.stderr) == (0, "")
    found = json.loads(done.stdout)["services"]
    for service in found.values():  # A variable that is passed through, but is not set, is absent from the container.
        service["environment"] = {key: text for key, text in service.get("environment", {}).items() if text is not None}
    return found


def everything():
    return services("--profile", "gpu")


def run_from_image(command, **variables):
    """One of infra/'s scripts, from the checkout instead of where the Dockerfile puts it."""
    python, script, *arguments = command
    assert python == "python"
    assert f"infra/*.py {Path(script).parent}/" in (ROOT / "infra/Dockerfile").read_text()
    command = [sys.executable, ROOT / "infra" / Path(script).name, *arguments]
    return subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True, timeout=100)


def test_the_gpu_worker_starts_only_with_its_profile():
    assert services().keys() == {"redis", "seaweedfs", "bucket", "coordinator", "worker", "server", "ui", "flower"}
    assert everything().keys() - services().keys() == {"gpu-worker"}
    (device,) = everything()["gpu-worker"]["deploy"]["resources"]["reservations"]["devices"]
    assert device["capabilities"] == ["gpu"]


def test_the_gpu_worker_may_lock_memory_and_one_more_file_gives_it_rdma_devices():
    assert everything()["gpu-worker"]["ulimits"]["memlock"] == -1
    files = re.search(r"docker compose (-f .* --profile gpu)", (ROOT / "infra/compose.rdma.yml").read_text())[1]
    worker = dict(services(*files.split())["gpu-worker"])
    (device,) = worker.pop("devices")
    assert device["source"] == device["target"] == "/dev/infiniband"
    assert worker == everything()["gpu-worker"]


def test_the_image_has_what_the_manual_asks_of_a_gpu_node():
    installed = re.search(r"apt-get install (.*)", (ROOT / "infra/Dockerfile").read_text())[1].split()
    section = (ROOT / "docs/deployment.md").read_text().partition("### GPU nodes")[2].partition("###")[0]
    asked = set(" ".join(re.findall(r"(?m)\| `([^`]+)` \|$", section)).split())
    # The base image has Python's headers, and rdma-core sets up the host's devices.
    assert asked - set(installed) == {"python3-dev", "rdma-core"}


@pytest.mark.parametrize("missing", SECRETS)
def test_no_password_has_a_default(missing):
    done = config({name: value for name, value in SECRETS.items() if name != missing})
    assert done.returncode != 0
    assert missing in done.stderr


def test_the_example_lists_every_variable_with_its_default():
    used = re.findall(r"\$\{(\w+):(?:-([^}]*))?", (ROOT / "docker-compose.yml").read_text())
    listed = re.findall(r"^#?(\w+)=(.*)", EXAMPLE, re.MULTILINE)
    assert set(used) == set(listed)


def test_the_examples_command_makes_a_private_file_with_a_new_password_for_each():
    Path(".env.example").write_text(EXAMPLE)
    subprocess.run(re.search(r"\(umask.*", EXAMPLE)[0], shell=True, check=True)
    assert len(set(re.findall(r"(?m)^\w+=(\w{48})$", Path(".env").read_text()))) == len(SECRETS)
    assert Path(".env").stat().st_mode & 0o077 == 0


def test_only_ports_with_a_login_are_published_and_only_on_loopback():
    published = {
        (name, port["host_ip"], port["target"])
        for name, service in everything().items()
        for port in service.get("ports", [])
    }
    wanted = {"redis": 6379, "seaweedfs": 8333, "server": 8270, "ui": 8265, "flower": 5555}
    assert published == {(name, "127.0.0.1", port) for name, port in wanted.items()}
    assert "-ip.bind=127.0.0.1" in services()["seaweedfs"]["command"]
    assert services()["seaweedfs"]["environment"]["AWS_SECRET_ACCESS_KEY"] == SECRETS["S3_SECRET_KEY"]
    assert services()["flower"]["environment"]["FLEET_FLOWER_AUTH"] == f"fleet:{SECRETS['FLOWER_PASSWORD']}"
    assert services()["ui"]["environment"]["FLEET_UI_TOKEN"] == SECRETS["FLEET_UI_TOKEN"]


def test_no_password_is_on_a_command_line():
    for name, service in everything().items():
        assert "canary" not in str([service["command"], service.get("healthcheck")]), name


def test_every_lasting_service_has_an_init_process_and_a_health_check():
    for name, service in everything().items():
        assert service["init"], name
        assert name == "bucket" or service["healthcheck"]["test"], name


@pytest.mark.parametrize("name", ["worker", "gpu-worker"])
def test_workers_can_be_scaled_and_have_room_for_data_loaders(name):
    worker = everything()[name]
    assert not worker.keys() & {"container_name", "hostname", "ports"}
    assert "--name" not in worker["command"]
    assert int(worker["shm_size"]) >= 2**30
    assert int(re.fullmatch(r"(\d+)h0m0s", worker["stop_grace_period"])[1]) * 3600 > LONG_UPLOAD_S
    assert f" {worker['environment']['FLEET_RUN_AS']} " in (ROOT / "infra/Dockerfile").read_text()


def test_workers_stop_before_the_coordinator_and_that_before_redis_and_storage():
    for name in ("worker", "gpu-worker"):
        assert everything()[name]["depends_on"].keys() >= {"coordinator", "redis", "seaweedfs"}
    assert everything()["coordinator"]["depends_on"].keys() >= {"redis", "seaweedfs"}


def test_every_lasting_service_may_open_many_files():
    for name, service in everything().items():
        assert name == "bucket" or service["ulimits"]["nofile"] >= 65536, name


@pytest.mark.parametrize("name", FLEET_SERVICES)
def test_fleet_accepts_the_command_and_the_settings_and_listens_where_it_is_checked(name):
    service = everything()[name]
    port = accepted(service["command"], service["environment"])["port"]
    assert f":{port}/" in service["healthcheck"]["test"][-1]
    assert [each["target"] for each in service.get("ports", [])] in ([], [port])


def test_the_bucket_is_created_and_a_second_start_keeps_its_objects(s3):
    command, bucket = services()["bucket"]["command"], "made-by-compose"
    first = run_from_image(command, FLEET_STORAGE=f"s3://{bucket}")
    assert first.returncode == 0, first.stderr
    s3.client.put_object(Bucket=bucket, Key="kept", Body=b"")
    second = run_from_image(command, FLEET_STORAGE=f"s3://{bucket}")
    assert second.returncode == 0, second.stderr
    s3.client.head_object(Bucket=bucket, Key="kept")


def test_the_services_run_a_job_under_their_own_redis_users_and_pass_their_health_checks(s3, tmp_path, monkeypatch):
    """Each is a process here, with loopback ports in place of the network's names, and with no change of user."""
    monkeypatch.setenv("no_proxy", "*")
    ports = {port: str(free_port()) for port in ("6379", "9400", "9401", "8270", "8265", "5555")}
    storage = {**s3.env_vars, "FLEET_STORAGE": s3.prefix(), "FLEET_RUN_AS": ""}

    def here(text):
        text = text.replace("/etc/fleet/redis", str(ROOT / "infra/redis")).replace("0.0.0.0", "127.0.0.1")
        text = text.replace("@redis:", "@127.0.0.1:").replace("--port 6379", "--bind 127.0.0.1 --port 6379")
        return re.sub(rf"\b({'|'.join(ports)})\b", lambda found: ports[found[0]], text)

    def start(name):
        service = services()[name]
        env = {**os.environ, **{key: here(value) for key, value in service["environment"].items()}, **storage}
        executable, *arguments = map(here, service["command"])
        command = [*(FLEET if executable == "fleet" else [executable]), *arguments]
        kind, *check = map(here, service["healthcheck"]["test"])

        def healthy():
            return subprocess.run(check, shell=kind == "CMD-SHELL", env=env, capture_output=True).returncode == 0

        assert not healthy()
        process = Process(command, tmp_path / f"{name}.log", env, tmp_path).start()
        stack.callback(process.discard)
        return lambda: process.wait_until(healthy, name)

    with contextlib.ExitStack() as stack:
        start("redis")()
        start("coordinator")()
        for wait in [start(name) for name in ("worker", "server", "ui", "flower")]:
            wait()
        url = f"redis://operator:{SECRETS['REDIS_OPERATOR_PASSWORD']}@127.0.0.1:{ports['6379']}/0"
        monkeypatch.setenv("FLEET_REDIS_URL", url)
        job = run("pass", workers=2)
        token = {"Authorization": f"Bearer {SECRETS['FLEET_UI_TOKEN']}"}
        with urllib.request.urlopen(
            urllib.request.Request(here("http://127.0.0.1:8265/api/jobs"), None, token)
        ) as page:
            assert job.id in page.read().decode()
        user = {"FLEET_URL": here("http://127.0.0.1:8270"), "FLEET_TOKEN": cli("users", "add", "ada").stdout}
        assert job.id in cli("jobs", env={**os.environ, **user}).stdout
        fleet.shutdown()
        assert (tmp_path / "appendonlydir").is_dir()
        assert not re.search("canary|does not let the user", "".join(log.read_text() for log in tmp_path.glob("*.log")))
