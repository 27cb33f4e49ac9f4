"""The KEDA recipe's queries, answered by a real Prometheus from a real coordinator."""

import contextlib
import math

import urllib3
import yaml

from tests.harness import Gate, Process, attempt, start, until
from tests.harness.deployed import ROOT
from tests.harness.processes import free_port, program

TRIGGERS = yaml.safe_load((ROOT / "infra/kubernetes/keda/scaledobject.yaml").read_text())["spec"]["triggers"]


def test_the_queries_ask_for_the_workers_that_are_needed_and_for_nothing_with_no_leader(new_cluster, tmp_path):
    cluster, scraped, port = new_cluster(), free_port(), free_port()
    coordinator = cluster.add_coordinator(FLEET_HTTP=scraped)
    target = {"job_name": "fleet-coordinator", "static_configs": [{"targets": [f"127.0.0.1:{scraped}"]}]}
    (tmp_path / "prometheus.yml").write_text(
        yaml.dump({"global": {"scrape_interval": "1s"}, "scrape_configs": [target]})
    )
    command = [program("prometheus"), f"--web.listen-address=127.0.0.1:{port}"]
    prometheus = Process(command, tmp_path / "prometheus.log", cwd=tmp_path).start()

    def replicas():
        """What each trigger asks for, as KEDA and Kubernetes work it out."""
        wanted = []
        for trigger in (each["metadata"] for each in TRIGGERS):
            with contextlib.suppress(urllib3.exceptions.HTTPError, ValueError):
                url = f"http://127.0.0.1:{port}/api/v1/query"
                answer = urllib3.request("GET", url, fields={"query": trigger["query"]}, retries=False).json()
                wanted.append(
                    [math.ceil(float(r["value"][1]) / int(trigger["threshold"])) for r in answer["data"]["result"]]
                )
        return wanted

    try:
        until(lambda: replicas() == [[0], [0]], "an idle fleet")
        gang = start("", workers=20, gpus_per_worker=1)
        until(lambda: replicas() == [[3], [1]], "a gang to count")
        gang.cancel()
        cluster.add_worker("a", "--gpus", 8), cluster.add_worker("b", "--gpus", 8)
        cluster.ready()
        attempt(job := start("wait_for('end')", gpus_per_worker=1))
        until(lambda: replicas() == [[1], [2]], "both workers to be kept while a job runs")
        Gate.open("end")
        job.wait()
        until(lambda: replicas() == [[0], [0]], "none to be wanted")
        coordinator.kill()
        until(lambda: replicas() == [[], []], "no answer")
    finally:
        prometheus.kill()
