"""docker-compose.yml, as far as it can be checked with no container engine."""

import functools
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from fleet.cli import app
from fleet.store.address import Address
from fleet.system import settings
from tests.harness.processes import program

ROOT = Path(__file__).parents[1]
SECRETS = {"REDIS_PASSWORD": "redis1", "S3_SECRET_KEY": "storage1", "FLOWER_PASSWORD": "flower1"}
FLEET_SERVICES = ("coordinator", "worker", "gpu-worker")


def config(variables, *options):
    """With the example's settings, never a developer's own .env."""
    command = [program("docker-compose"), "--env-file", ".env.example", *options, "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env={"HOME": os.getcwd(), **variables}, capture_output=True, text=True)


@functools.cache
def services(*options):
    done = config(SECRETS, *options)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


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
    assert services().keys() == {"redis", "seaweedfs", "bucket", "coordinator", "worker", "flower"}
    assert everything().keys() - services().keys() == {"gpu-worker"}
    (device,) = everything()["gpu-worker"]["deploy"]["resources"]["reservations"]["devices"]
    assert device["capabilities"] == ["gpu"]


@pytest.mark.parametrize("missing", SECRETS)
def test_no_password_has_a_default(missing):
    done = config({name: value for name, value in SECRETS.items() if name != missing})
    assert done.returncode != 0
    assert missing in done.stderr


def test_the_example_lists_every_variable_with_its_default():
    used = re.findall(r"\$\{(\w+):(?:-([^}]*))?", (ROOT / "docker-compose.yml").read_text())
    listed = re.findall(r"^#?(\w+)=(.*)", (ROOT / ".env.example").read_text(), re.MULTILINE)
    assert set(used) == set(listed)


def test_only_ports_with_a_login_are_published_and_only_on_loopback():
    published = {
        (name, port["host_ip"], port["target"])
        for name, service in everything().items()
        for port in service.get("ports", [])
    }
    assert published == {("redis", "127.0.0.1", 6379), ("seaweedfs", "127.0.0.1", 8333), ("flower", "127.0.0.1", 5555)}
    assert "-ip.bind=127.0.0.1" in services()["seaweedfs"]["command"]
    assert services()["seaweedfs"]["environment"]["AWS_SECRET_ACCESS_KEY"] == SECRETS["S3_SECRET_KEY"]
    assert services()["flower"]["environment"]["FLOWER_BASIC_AUTH"] == f"fleet:{SECRETS['FLOWER_PASSWORD']}"


def test_redis_is_durable_and_has_the_password_that_the_others_use():
    _, *words = services()["redis"]["command"]
    options = dict(zip(words[::2], words[1::2], strict=True))
    assert (options["--appendonly"], options["--maxmemory-policy"]) == ("yes", "noeviction")
    url = f"redis://:{options['--requirepass']}@redis:6379/0"
    assert {everything()[name]["environment"]["FLEET_REDIS_URL"] for name in FLEET_SERVICES} == {url}
    assert services()["flower"]["environment"]["CELERY_BROKER_URL"] == url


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


@pytest.mark.parametrize("name", FLEET_SERVICES)
def test_fleet_accepts_the_command_and_the_settings(name, monkeypatch):
    service = everything()[name]
    executable, subcommand, *arguments = service["command"]
    assert executable == "fleet"
    typer.main.get_command(app).commands[subcommand].make_context(subcommand, arguments)

    given = {key: value for key, value in service["environment"].items() if key.startswith("FLEET_")}
    assert given.keys() <= set(re.findall(r'"(FLEET_\w+)"', Path(settings.__file__).read_text()))
    for key, value in given.items():
        monkeypatch.setenv(key, value)
    loaded = settings.Settings.load()
    assert str(Address(loaded.required_redis_url())) == "redis://redis:6379/0"
    assert loaded.storage == services()["bucket"]["environment"]["FLEET_STORAGE"]


def test_the_bucket_is_created_and_a_second_start_keeps_its_objects(s3):
    command, bucket = services()["bucket"]["command"], "made-by-compose"
    first = run_from_image(command, FLEET_STORAGE=f"s3://{bucket}")
    assert first.returncode == 0, first.stderr
    s3.client.put_object(Bucket=bucket, Key="kept", Body=b"")
    second = run_from_image(command, FLEET_STORAGE=f"s3://{bucket}")
    assert second.returncode == 0, second.stderr
    s3.client.head_object(Bucket=bucket, Key="kept")


def test_health_checks_pass_only_once_their_service_is_up(new_cluster):
    def check(name):
        return run_from_image(services()[name]["healthcheck"]["test"][1:])

    cluster = new_cluster()
    assert "no coordinator" in check("coordinator").stderr
    cluster.start()
    assert check("coordinator").returncode == 0
    assert "has not joined" in check("worker").stderr
    cluster.add_worker(socket.gethostname())
    cluster.ready()
    assert check("worker").returncode == 0
