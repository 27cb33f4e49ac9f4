"""The libraries that other tests reach only through a browser, Prometheus or a long example."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

from fleet.client import connection
from fleet.store.objects.served import Served
from tests.harness import Process, cli, run
from tests.harness.cluster import FLEET
from tests.harness.processes import free_port
from tests.harness.team import Server, add_users

TOKEN = "a-made-up-dashboard-token"


def get(port, path):
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", headers={"Authorization": f"Bearer {TOKEN}"})
    with urllib.request.urlopen(request, timeout=90) as response:
        return response.read().decode()


def test_the_demo_trains_on_a_local_fleet():
    example = shutil.copy(Path(__file__).parents[2] / "examples/digits.py", ".")
    Path(example).write_text(Path(example).read_text().replace('"epochs": 60', '"epochs": 3'))
    done = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_dashboard_serves_its_pages_and_a_job(cluster, tmp_path):
    job, port = run("train.report({'loss': 0.5})"), free_port()
    dashboard = Process(
        [*FLEET, "ui", "--port", port], tmp_path / "ui.log", {**os.environ, "FLEET_UI_TOKEN": TOKEN}
    ).start()
    try:
        dashboard.wait_until(lambda: f":{port}" in dashboard.output(), "the dashboard")
        assert "<html" in get(port, "/")
        assert job.id in get(port, "/api/jobs")
        assert "succeeded" in get(port, f"/api/job?id={job.id}")
        assert json.loads(get(port, "/api/nodes"))
    finally:
        dashboard.kill()
    assert "Traceback" not in dashboard.output()


def test_a_job_goes_through_the_server_and_its_checkpoint_comes_back(new_cluster, monkeypatch):
    own = new_cluster().start("a")
    with Server(own) as server:
        server.sign_in(monkeypatch, add_users(own)["ada"])
        job = run("print('hello'); save({}, {'w': bytes(2**24)})")
        assert "hello" in cli("logs", job.id).stdout
        Served(connection.current().server, job.checkpoint().path).get_file("w", Path("copy"))
        assert Path("copy").read_bytes() == bytes(2**24)
        assert "/v1/follow" in server.ask("GET", "/openapi.json").json()["paths"]
    assert '"exception"' not in server.output()


def test_the_coordinator_serves_metrics(new_cluster):
    own, port = new_cluster(), free_port()
    own.add_coordinator(FLEET_HTTP=port)
    own.ready()
    assert "\nfleet_" in get(port, "/metrics")
