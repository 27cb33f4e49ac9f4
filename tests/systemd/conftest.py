"""One guest for all the tests, set up with the commands in the manual."""

import re
import tarfile

import pytest

from tests.systemd import image
from tests.systemd.guest import Guest
from tests.systemd.site import SERVICES, STORAGE, Site

S3 = """
    weed mini -dir=/var/lib/s3 -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -webdav=false -admin.ui=false
    -s3.port.iceberg=0
"""


@pytest.fixture(scope="session")
def _site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guest")
    with tarfile.open(folder / "checkout.tar", "w") as checkout:
        for name in ("fleet", "workers", "infra"):
            checkout.add(image.ROOT / name, name)
    with Guest(folder, folder / "checkout.tar") as guest:
        guest.boot()
        guest.run("""
            mkdir /root/checkout && cd /root/checkout && tar -x --no-same-owner -f /dev/vdb
            packages=$(echo /opt/fleet/lib/*/site-packages)
            rm -r $packages/fleet $packages/workers && cp -a fleet workers $packages
            /opt/fleet/bin/python -m compileall -q $packages/fleet $packages/workers
        """)
        try:
            _start_s3(guest)
            _install(guest)
            site = Site(guest)
            site.sign_in()
        except AssertionError:
            print(guest.output("journalctl -n 150 -u 'fleet-*'"))
            raise
        yield site


@pytest.fixture
def site(_site):
    """The worker is ready when a test begins. The services' journal is shown if the test fails."""
    guest = _site.guest
    guest.run("systemctl start fleet-worker")
    _site.wait_until_ready("worker")
    began = guest.output("date +%s")
    yield _site
    print(guest.output(f"journalctl --since @{began} -n 150 -u 'fleet-*'"))
    _site.cancel_jobs()


def _start_s3(guest):
    variables = " ".join(f"--setenv={name}={value}" for name, value in STORAGE.items())
    guest.run(f"mkdir /var/lib/s3; systemd-run --unit=s3 {variables} {' '.join(S3.split())}")
    login = f"--aws-sigv4 aws:amz:us-east-1:s3 -u {STORAGE['AWS_ACCESS_KEY_ID']}:{STORAGE['AWS_SECRET_ACCESS_KEY']}"
    guest.wait_for(
        f"curl -sf {login} -H x-amz-content-sha256:UNSIGNED-PAYLOAD -X PUT {STORAGE['AWS_ENDPOINT_URL']}/fleet"
    )


def _install(guest):
    def in_checkout(lines):
        guest.run("\n".join(["cd /root/checkout", *lines]).replace("YOUR_CA.crt", "ca.crt"))

    in_checkout(image.documented("security.md", 'new="openssl req'))
    in_checkout(["mkdir -p /etc/fleet/tls", "cp redis.crt redis.key ca.crt /etc/fleet/tls"])
    redis = image.documented("deployment.md", "useradd --system --shell /usr/sbin/nologin fleet-redis")
    in_checkout([line.replace("OPERATOR", "OPERATOR AUTOSCALER") for line in redis])
    in_checkout(image.documented("deployment.md", "python3 -m venv /opt/fleet")[1:])  # The disk has had the first.
    copy, enable, *_ = image.documented("deployment.md", "install -m 600 infra/systemd/fleet.env.example")
    passwords = dict(re.findall(r"REDIS_(\w+)_PASSWORD=(.*)", guest.output("cat /etc/fleet/redis.env")))
    example = (image.ROOT / "infra/systemd/fleet.env.example").read_text()
    parts = dict(part.split("\n", 1) for part in example.split("# --- ")[1:])
    for service in SERVICES:
        text = re.sub(r"(\w+):PASSWORD@", lambda found: f"{found[1]}:{passwords[found[1].upper()]}@", parts[service])
        text = text.replace("_TOKEN=\n", f"_TOKEN={'t' * 48}\n").replace(
            "_AUTH=\n", "_AUTH=operator:flowers-password\n"
        )
        if service != "flower":
            text += "".join(f"{name}={value}\n" for name, value in STORAGE.items())
        text += "FLEET_NODE_TIMEOUT_S=120\nFLEET_DRAIN_S=120\n"  # An emulated processor is slow.
        if service == "worker":
            text += "WORKER_OPTIONS=--cpus 4\n"
        in_checkout([copy.replace("worker", service)])
        guest.write(f"/etc/fleet/{service}.env", text)
        in_checkout([enable.replace("worker", service)])
