"""Schemathesis sends every route what its OpenAPI document allows, and what it forbids."""

import subprocess

from tests.harness.processes import program
from tests.harness.team import Server, add_users


def test_no_request_makes_the_server_fail(new_cluster):
    cluster = new_cluster().start()
    with Server(cluster) as server:
        command = [
            *(program("schemathesis"), "run", f"http://127.0.0.1:{server.port}/openapi.json"),
            *("--header", f"Authorization: Bearer {add_users(cluster)['root']}", "--checks", "not_a_server_error"),
            *("--phases", "coverage,fuzzing", "--max-examples", "25", "--seed", "0", "--suppress-health-check", "all"),
        ]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-6000:] + server.output()[-4000:]
        assert server.output().count('"action"') > 100
        assert '"exception"' not in server.output()
    assert '"exception"' not in cluster.logs()
