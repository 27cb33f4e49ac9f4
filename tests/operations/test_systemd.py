"""infra/systemd, as far as it can be checked without starting a unit. tests/systemd starts them."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import pytest

from fleet.store.redis.address import Address
from tests.harness.deployed import ROOT, USERS, accepted
from tests.harness.deployed import unit_values as values
from tests.harness.processes import Process, free_port, program
from tests.harness.secured import PASSWORDS, SHIPPED, Authority

FOLDER = ROOT / "infra/systemd"


def test_systemd_has_nothing_to_say_of_the_units(tmp_path):
    def complaints(mistake=""):
        for unit in FOLDER.glob("*.service"):
            text = unit.read_text().replace("/opt/fleet/bin", str(Path(sys.executable).parent))
            text = text.replace("/usr/bin/redis-server", program("redis-server"))
            (tmp_path / unit.name).write_text(text.replace("[Install]", f"{mistake}\n[Install]"))
        command = [program("systemd-analyze"), "verify", "--recursive-errors=no", *tmp_path.glob("*.service")]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    assert {unit.stem for unit in FOLDER.glob("*.service")} == {
        f"fleet-{service}" for service in (*USERS, "redis", "autoscale")
    }
    assert complaints() == (0, "")
    assert "KilMode" in complaints("KilMode=mixed")[1]


@pytest.mark.parametrize(
    ("service", "port"), {"coordinator": 9400, "worker": 9401, "server": 8270, "ui": 8265, "flower": 5555}.items()
)
def test_fleet_takes_each_units_command_and_every_variable_in_its_example(service, port):
    parts = dict(part.split("\n", 1) for part in (FOLDER / "fleet.env.example").read_text().split("# --- ")[1:])
    of_unit = dict(line.split("=", 1) for line in values(service, "Environment"))
    for line, host in ((r"^(\w+)=(.*)", "127.0.0.1"), (r"^#?(\w+)=(.*)", None)):
        variables = of_unit | dict(re.findall(line, parts["storage"] + parts[service], re.MULTILINE))
        (command,) = values(service, "ExecStart")
        options = accepted(
            shlex.split(re.sub(r"\$(\w+)", lambda found, given=variables: given.get(found[1], ""), command)), variables
        )
        assert (options["host"], options["port"]) == (host or options["host"], port)
    assert values(service, "EnvironmentFile") == [f"/etc/fleet/{service}.env"]
    assert of_unit["FLEET_HOME"] == f"/var/lib/{values(service, 'StateDirectory')[0]}"


def test_redis_starts_with_its_units_commands_and_the_users_in_its_file(tmp_path):
    authority, port = Authority(tmp_path / "tls"), free_port()
    before, command = (
        values("redis", key)[0].replace("/etc/fleet/redis", str(SHIPPED)).split()
        for key in ("ExecStartPre", "ExecStart")
    )
    variables = {f"REDIS_{user.upper()}_PASSWORD": password for user, password in PASSWORDS.items()}
    subprocess.run(before, env={**os.environ, **variables}, check=True)
    place = " --".join(["", "bind 127.0.0.1", f"tls-port {port}", *authority.server_lines]).split()
    server = Process([program("redis-server"), *command[1:], *place], tmp_path / "redis.log").start()
    try:
        server.wait_until(lambda: "Ready to accept" in server.output(), "Redis")
        login = f"worker:{quote(PASSWORDS['worker'], safe='')}"
        client, _ = Address(f"rediss://{login}@localhost:{port}/0?ssl_ca_certs={authority.ca}").open()
        assert client.info("persistence")["aof_enabled"]
    finally:
        server.kill()


def test_the_workers_unit_allows_a_drain_gpus_and_another_user():
    assert (values("worker", "KillMode"), values("worker", "OOMPolicy")) == (["mixed"], ["continue"])
    assert values("worker", "TimeoutStopSec") == ["infinity"]
    assert values("worker", "LimitMEMLOCK") == ["infinity"]
    for harmful in ("User", "PrivateUsers", "PrivateDevices", "DevicePolicy", "ProtectClock", "MemoryDenyWriteExecute"):
        assert not values("worker", harmful)
    assert {"CAP_CHOWN", "CAP_SETUID", "CAP_SETGID"} <= set(values("worker", "CapabilityBoundingSet")[0].split())


@pytest.mark.parametrize("service", [*USERS, "redis"])
def test_each_unit_may_open_many_files_and_no_restart_of_one_stops_another(service):
    assert int(values(service, "LimitNOFILE")[0]) >= 65536
    assert not any(values(service, key) for key in ("Requires", "BindsTo", "PartOf"))
