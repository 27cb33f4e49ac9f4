"""The fleet in the guest, as its operator and a user who has signed in to its server see it."""

import json
import shlex
import textwrap

from tests.harness.servers import AWS

SERVICES = {
    "coordinator": "http://127.0.0.1:9400/readyz",
    "worker": "http://127.0.0.1:9401/readyz",
    "server": "http://127.0.0.1:8270/healthz",
    "ui": "http://127.0.0.1:8265/healthz",
    "flower": "-u operator:flowers-password http://127.0.0.1:5555/api/workers",
}
STORAGE = {**AWS, "AWS_ENDPOINT_URL": "http://127.0.0.1:8333", "FLEET_STORAGE": "s3://fleet/fleet"}
CGROUP = "/sys/fs/cgroup/system.slice/fleet-worker.service"


class Site:
    def __init__(self, guest):
        self.guest = guest
        self._token, self._jobs = "", []

    def sign_in(self):
        self.wait_until_ready("coordinator", "server")
        add = "set -a; . /etc/fleet/server.env; /opt/fleet/bin/fleet users add operator --role admin"
        self._token = self.guest.output(add)

    def wait_until_ready(self, *services):
        for service in services:
            self.guest.wait_for(f"curl -sf -o /dev/null {SERVICES[service]}")

    def unit(self, service, key):
        return self.guest.output(f"systemctl show --value -p {key} fleet-{service}")

    def fleet(self, *arguments):
        return self.guest.run(f"mkdir -p /root/project; cd /root/project; {self._command(*arguments)}", check=False)

    def _command(self, *arguments):
        login = f"FLEET_URL=http://127.0.0.1:8270 FLEET_TOKEN={self._token} HOME=/root"
        return f"exec env {login} {shlex.join(['/opt/fleet/bin/fleet', *map(str, arguments)])}"

    def submit(self, source, *options, name="train.py"):
        self.guest.write(f"/root/project/{name}", textwrap.dedent(source))
        done = self.fleet("submit", *options, *([name] if name.endswith(".py") else ["--", "sh", "-eux", name]))
        assert done.returncode == 0, done.stderr
        self._jobs.append(done.stdout.strip())
        return self._jobs[-1]

    def status(self, job):
        return json.loads(self.fleet("status", "--json", job).stdout)

    def log(self, job):
        done = self.fleet("logs", job)
        return done.stdout + done.stderr

    def finish(self, job, expect="succeeded"):
        self.fleet("wait", job)
        self._jobs.remove(job)
        status = self.status(job)
        assert status["state"] == expect, self.log(job)
        return status

    def wait_for_line(self, job, text):
        follow = f"{self._command('logs', '--follow', job)} 2>&1"
        found = self.guest.run(f"trap 'kill $! || true' EXIT; grep -qF {shlex.quote(text)} <({follow})", check=False)
        assert found.returncode == 0, self.log(job)

    def pids(self, job):
        return [rank["pid"] for rank in self.status(job)["attempts"][-1]["ranks"]]

    def rank_cgroups(self):
        return self.guest.output(f"find {CGROUP} -type d -name '*.rank*' -printf '%f\\n'").split()

    def cancel_jobs(self):
        while self._jobs:
            self.fleet("cancel", job := self._jobs.pop())
            self.fleet("wait", job)
