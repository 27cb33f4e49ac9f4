"""Schemathesis sends every route what its OpenAPI document allows, and what it forbids."""

import subprocess

import pytest

from tests.harness import run, script
from tests.harness.processes import program
from tests.harness.team import Server, add_users


@pytest.mark.parametrize("ids", ["any", "of a real job"])
def test_no_request_makes_the_server_fail(new_cluster, ids):
    cluster, options = new_cluster().start("a"), []
    job = run("print('a line'); save({'loss': 1}, {'w': 1})")
    script('[parameters]\n"body.wait_s" = 0\n"body.timeout_s" = 0\n', "schemathesis.toml")
    if ids != "any":
        file = f"{cluster.storage}/jobs/{job.id}/submitted.json"
        with open("schemathesis.toml", "a") as settings:
            settings.write(f'"body.job_id" = "{job.id}"\n"body.location" = "{file}"\n"query.location" = "{file}"\n')
        options = ["--exclude-path", "/v1/cleanup"]
    with Server(cluster) as server:
        command = [
            *(program("schemathesis"), "run", f"http://127.0.0.1:{server.port}/openapi.json", *options),
            *("--header", f"Authorization: Bearer {add_users(cluster)['root']}", "--checks", "not_a_server_error"),
            *("--phases", "coverage,fuzzing", "--max-examples", "25", "--seed", "0", "--suppress-health-check", "all"),
        ]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-6000:] + server.output()[-4000:]
        assert server.output().count('"action"') > 100
        assert '"exception"' not in server.output()
    assert '"exception"' not in cluster.logs()
