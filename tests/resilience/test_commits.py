"""The coordinator's own requests to storage: each job's are apart from the others', and none is made blind."""

import os
from pathlib import Path

from tests.harness import cli, start, until


def test_a_job_whose_storage_is_dead_delays_no_other_jobs_commits_and_doctor_fails(new_cluster, s3, proxy):
    new_cluster(s3.prefix()).start("a")
    where = s3.prefix()
    dead = where.removeprefix("s3://fleet/")
    proxy.rule = lambda method, path: 503 if dead in path and "/manifests/" in path and method == "PUT" else None
    stuck = start("[save({}, {'w': n}) for n in range(20)]; train.log({'done': 1}); signal.pause()", storage_path=where)
    until(lambda: "503" in str(stuck.status()["warnings"]))
    until(lambda: sum(key.endswith("/w") for key in s3.keys(where)) == 20)
    stuck.cancel()
    bystander = start("[save({}, {'w': n}) for n in range(3)]")
    assert (bystander.wait(60), len(bystander.checkpoints())) == ("succeeded", 3)
    assert stuck.id in cli("doctor", code=1).stdout
    proxy.rule = lambda *_: None
    assert (stuck.wait(60), len(stuck.checkpoints())) == ("cancelled", 20)


def without(folder):
    """A command under which the folder is an empty mount point."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", *user, "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', folder]


def test_a_node_that_lacks_the_mount_loses_the_job_and_no_checkpoint(new_cluster, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    own = new_cluster().start("b")
    source = "n = int(load('n', 0)) + 1; save({'n': n}, {'n': n})"
    options = {"name": "run", "storage_path": shared, "keep_checkpoints": 2}
    assert start(source, **options).result(60).metrics == {"n": 1}
    own.add_worker("a", wrapper=without(shared))
    own.ready()
    job = start(source, **options)
    assert job.result(60).metrics == {"n": 2}
    assert [Path(each["path"], "n").read_text() for each in job.checkpoints()] == ["1", "2"]
    status = job.status()
    assert ([attempt["nodes"] for attempt in status["attempts"]], status["failures"]) == ([["a"], ["b"]], 0)
    assert "suspect" in cli("nodes").stdout


def test_no_manifest_is_written_while_the_coordinator_cannot_see_the_files(new_cluster, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    own = new_cluster()
    blind = own.add_coordinator(wrapper=without(shared))
    own.add_worker("a")
    own.ready()
    job = start("save({}, {'w': 1})", storage_path=shared)
    until(lambda: job.status()["finished_at"] or "cannot see" in str(job.status()["warnings"]))
    assert job.status()["state"] == "running"
    blind.kill()
    own.add_coordinator()
    assert (job.wait(60), len(job.checkpoints())) == ("succeeded", 1)
