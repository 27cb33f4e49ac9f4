"""`--http` on real services, and the files in infra/ under a real Prometheus."""

import contextlib
import json
import math
import re
import socket
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from fleet.store.redis import keys
from fleet.system.endpoints import Endpoints
from tests.harness import Gate, Process, attempt, cli, run, start, until
from tests.harness.nvml import Nvml
from tests.harness.processes import free_port, program
from tests.train.recovery import helpers as recovery

INFRA = Path(__file__).parents[2] / "infra"
RULES = yaml.safe_load((INFRA / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((INFRA / "grafana/fleet.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(port, path):
    try:
        with DIRECT.open(f"http://127.0.0.1:{port}{path}", timeout=30) as reply:
            return reply.status, reply.read().decode().strip()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode().strip()
    except OSError:
        return None, ""


def samples(port):
    return [sample for family in text_string_to_metric_families(get(port, "/metrics")[1]) for sample in family.samples]


def value(port, name, **labels):
    found = [each.value for each in samples(port) if each.name == name and labels.items() <= each.labels.items()]
    return sum(found) if found else None


def becomes(port, status, reason):
    until(lambda: get(port, "/readyz") == (status, reason), f"/readyz to say {reason!r}")
    assert get(port, "/healthz") == (200, "alive")


def promtool(*arguments, given=None):
    command = [program("promtool"), *arguments]
    done = subprocess.run(command, input=given, cwd=INFRA / "prometheus", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@contextlib.contextmanager
def prometheus(folder, coordinators, workers):
    """With the config that is shipped, but these targets, and a quicker pace. Gives a function that asks its API."""
    config = yaml.safe_load((INFRA / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(INFRA / "prometheus" / name) for name in config["rule_files"]]
    for job, ports in zip(config["scrape_configs"], (coordinators, workers), strict=True):
        job["static_configs"] = [{"targets": [f"127.0.0.1:{port}" for port in ports]}]
    folder.mkdir()
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    port = free_port()
    server = Process([program("prometheus"), f"--web.listen-address=127.0.0.1:{port}"], folder / "log", cwd=folder)

    def ask(what, **parameters):
        status, body = get(port, f"/api/v1/{what}?{urllib.parse.urlencode(parameters)}")
        assert status == 200, body
        return json.loads(body)["data"]

    try:
        server.start().wait_until(lambda: get(port, "/-/ready")[0] == 200, "Prometheus")
        yield ask
    finally:
        server.kill()


def test_every_alert_passes_promtool_is_seen_to_fire_and_names_a_runbook():
    promtool("check", "config", "prometheus.yml")
    promtool("test", "rules", "alerts.test.yml")
    cases = yaml.safe_load((INFRA / "prometheus/alerts.test.yml").read_text())["tests"]
    checks = {(each["alertname"], bool(each["exp_alerts"])) for case in cases for each in case["alert_rule_test"]}
    assert checks == {(rule["alert"], fires) for rule in RULES for fires in (True, False)}
    for rule in RULES:
        assert (Path(__file__).parents[2] / rule["annotations"]["runbook_url"]).is_file()


def test_prometheus_draws_every_panel_of_a_real_fleet_and_probes_tell_an_outage_from_a_crash(
    new_cluster, s3_server, proxy, tmp_path
):
    own = new_cluster(s3_server.prefix(), FLEET_HEALTH_EVERY_S=0.2)
    leader, standby, worker = free_port(), free_port(), free_port()
    own.add_worker("a", "--http", worker, **Nvml(tmp_path / "nvml", 1).variables)
    with prometheus(tmp_path / "prometheus", [leader, standby], [worker]) as ask:

        def query(text):
            text = text.replace("$pool", ".*").replace("$__rate_interval", "1m")
            return [each for each in ask("query", query=text)["result"] if not math.isnan(float(each["value"][1]))]

        def alerted(name):
            until(lambda: query(f'ALERTS{{alertname="{name}"}}'), name)

        becomes(worker, 503, "waiting for a coordinator to let it join")
        own.add_coordinator(FLEET_HTTP=leader)
        becomes(leader, 200, "leading")
        own.add_coordinator(FLEET_HTTP=f"127.0.0.1:{standby}")
        becomes(standby, 200, "standing by")
        becomes(worker, 200, "ready")
        sockets = psutil.Process(own.workers["a"].pid).net_connections("tcp")
        assert {each.laddr.ip for each in sockets if each.laddr.port == worker} == {"127.0.0.1"}

        until(lambda: query("fleet_leader == 1"), "a first scrape")
        recovery.finish(recovery.start(2, [(1, 2, "forward", "kill")], {"steps": 4}))
        job = start("save({}, {'w': 1}); assert ATTEMPT > 1; wait_for('end')", workers=2, max_failures=1)
        attempt(job, 2)
        waiting = start("pass")
        until(lambda: value(leader, "fleet_demand_jobs", status="blocked") == 1, "the second job to wait")
        until(lambda: value(worker, "fleet_worker_ranks") == 2, "the ranks to be counted")
        assert value(leader, "fleet_restarts_total", cause="failure") == value(leader, "fleet_queue_jobs") == 1
        assert value(leader, "fleet_resources_reserved", resource="CPU") == 2
        assert value(worker, "fleet_worker_gpu_utilization_ratio", gpu="0") == 0.75
        for text in QUERIES:
            until(lambda text=text: query(text), f"data for {text}")
        until(lambda: not query('ALERTS{alertname!="FleetDiskLow"}'), "a sound fleet to have no alert")
        assert {rule["health"] for rule in ask("rules")["groups"][0]["rules"]} == {"ok"}
        named = re.findall(r"fleet_\w+", json.dumps([RULES, DASHBOARD]))
        exported = {sample.name for port in (leader, worker) for sample in samples(port)}
        assert set(named) <= exported
        manual = (INFRA.parent / "docs/monitoring.md").read_text()
        ours = {re.sub("_(bucket|count|sum)$", "", name) for name in exported if name.startswith("fleet_")}
        assert ours == set(re.findall(r"`(fleet_\w+)", manual))
        for port in (leader, worker):
            promtool("check", "metrics", given=get(port, "/metrics")[1] + "\n")
        assert [value(standby, name) for name in ("fleet_leader", "fleet_jobs", "fleet_nodes")] == [0, None, None]

        proxy.rule = lambda method, path: 503
        alerted("FleetStorageDown")
        becomes(leader, 200, "leading")
        proxy.rule = lambda method, path: None
        until(lambda: value(leader, "fleet_storage_up"), "storage to be back")

        own.coordinators[0].kill()
        becomes(standby, 200, "leading")
        assert value(standby, "fleet_jobs", state="running") == value(standby, "fleet_queue_jobs") == 1

        own.redis.kill()
        for port in (standby, worker):
            becomes(port, 503, "Redis does not answer")
        alerted("FleetRedisDown")
        own.redis.start()
        becomes(worker, 200, "ready")
        Gate.open("end")
        assert (job.wait(100), waiting.wait(100), len(job.status()["attempts"])) == ("succeeded", "succeeded", 2)

    attempt(start("wait_for('never')"))
    own.redis.client.config_set("maxmemory", 1)  # Nobody can lead, or answer the worker's leaving.
    own.workers["a"].popen.terminate()
    becomes(worker, 503, "leaving")
    until(lambda: not own.redis.client.exists(keys.LEADER), "the lease to lapse")
    until(lambda: value(standby, "fleet_leader") == 0, "the coordinator to know it")
    assert value(standby, "fleet_redis_memory_bytes") > value(standby, "fleet_redis_max_memory_bytes") == 1


def test_a_loop_that_stops_turning_is_neither_healthy_nor_ready():
    port = free_port()
    with contextlib.closing(Endpoints(str(port), "worker", stuck_s=0.5)) as endpoints:
        endpoints.readiness = lambda: (True, "ready")
        until(lambda: get(port, "/healthz")[0] == 503)
        assert "its loop has not turned" in get(port, "/readyz")[1]
        assert value(port, "fleet_healthy") == value(port, "fleet_ready") == 0
        until(lambda: endpoints.heartbeat() or get(port, "/readyz") == (200, "ready"))
        assert get(port, "/")[0] == 404


def test_a_probe_may_use_head_and_a_failed_scrape_leaves_the_probes_working():
    port = free_port()
    with contextlib.closing(Endpoints(str(port), "worker")) as endpoints:
        for path in ("/metrics", "/healthz"):
            with socket.create_connection(("127.0.0.1", port), 30) as client, client.makefile("rb") as reply:
                client.sendall(f"HEAD {path} HTTP/1.0\r\n\r\n".encode())
                head, _, body = reply.read().partition(b"\r\n\r\n")
            assert (head.split()[1], body) == (b"200", b"")
        endpoints.metrics = lambda: 1 / 0
        assert get(port, "/metrics") == (500, "see this service's log")
        assert get(port, "/healthz?verbose") == (200, "alive")


def test_a_bad_address_or_a_busy_port_stops_a_service_at_once(monkeypatch):
    monkeypatch.setenv("FLEET_REDIS_URL", f"redis://127.0.0.1:{free_port()}/0")
    for service, address in (("coordinator", "70000"), ("worker", "http://localhost:80")):
        assert "take [HOST:]PORT" in cli(service, "--http", address, code=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for service in ("coordinator", "worker"):
            assert "Address already in use" in cli(service, "--http", busy.getsockname()[1], code=2).stderr


def test_the_local_fleet_gives_each_service_a_port(monkeypatch):
    monkeypatch.setenv("FLEET_HTTP", "many")
    assert "take [HOST:]PORT" in cli("up", code=1).stderr
    held = [free_port()]
    while (first := next((port for port in held if port + 1 in held), None)) is None:
        held.append(free_port())
    monkeypatch.setenv("FLEET_HTTP", str(first))
    run("pass")
    becomes(first, 200, "leading")
    becomes(first + 1, 200, "ready")


def test_without_http_or_a_webhook_nothing_of_theirs_is_imported():
    unwanted = "{'prometheus_client', 'fleet.coordinator.background.webhooks'}"
    check = "import sys, fleet.coordinator.main, workers.main, workers.node.agent\n"
    check += f"assert not {unwanted} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
