"""Gangs, resources and the queue, on real nodes."""

import json

import pytest

import fleet
from tests.harness import Gate, attempt, cli, log_of, reported, run, script, start, until


def test_two_gangs_that_do_not_fit_together_run_in_turn(cluster):
    first, second = start("wait_for('go')", workers=3), start("pass", workers=3)
    attempt(first)
    until(lambda: second.status()["reason"].startswith("waiting for 3 x (1 CPU)"))
    assert second.status()["attempts"] == []
    assert sum(node["used"].get("CPU", 0) for node in json.loads(cli("nodes", "--json").stdout)) == 3
    Gate.open("go")
    assert (first.wait(60), second.wait(60)) == ("succeeded", "succeeded")


def test_a_higher_priority_starts_first_and_equals_keep_their_order(cluster):
    attempt(start("wait_for('go')", workers=4))
    jobs = [start("pass", workers=4, priority=priority) for priority in (0, 0, 5)]
    Gate.open("go")
    assert [job.wait(60) for job in jobs] == ["succeeded"] * 3
    assert sorted(jobs, key=lambda job: attempt(job)["started_at"]) == [jobs[2], jobs[0], jobs[1]]


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ({"workers": 2}, "aa"),
        ({"workers": 3, "placement": "PACK"}, "aab"),
        ({"workers": 2, "placement": "SPREAD"}, "ab"),
        ({"workers": 2, "placement": "STRICT_SPREAD"}, "ab"),
        ({"workers": 2, "label_selector": {"zone": "west"}}, "bb"),
        ({"workers": 2, "resources_per_worker": {"licence": 0.5}}, "aa"),
        ({"workers": 4, "cpus_per_worker": 0.5, "placement": "STRICT_PACK"}, "aaaa"),
    ],
)
def test_ranks_run_where_the_spec_says(cluster, options, nodes):
    job = run("train.report({'node': os.environ['FLEET_NODE']})", **options)
    assert "".join(reported(job, rank)[0]["node"] for rank in range(len(nodes))) == nodes


@pytest.mark.parametrize(
    "options",
    [["-n", 3, "--placement", "STRICT_PACK"], ["--gpus-per-worker", 1], ["--resource", "licence=2"]],
)
def test_a_job_that_no_node_can_hold_says_so_and_blocks_nobody(cluster, options):
    job = fleet.get_job(cli("submit", *options, script("pass")).stdout.strip())
    run("pass", workers=4)
    assert job.status()["state"] == "queued"
    assert job.status()["reason"].startswith("no present nodes can hold")


def test_a_cancelled_queued_job_never_starts_even_after_restarts(new_cluster):
    own = new_cluster().start()
    job = start("Path(os.environ['GATES'], 'started').touch()")
    assert "cancelled" in cli("cancel", job.id).stderr
    assert job.status()["state"] == "cancelled"
    own.coordinators[0].kill()
    own.redis.kill()
    own.redis.start()
    own.start("a")
    run("pass")
    assert (job.status()["state"], job.status()["attempts"]) == ("cancelled", [])
    assert not (Gate.folder() / "started").exists()


def test_ranks_see_their_jobs_gpus_and_fractions_share_one(new_cluster):
    """The cards are declared, not real: this checks what ranks are told."""
    own = new_cluster()
    own.add_worker("a", "--cpus", 8, "--gpus", 3, CUDA_VISIBLE_DEVICES="4,5,7")
    own.start()
    source = "train.report({'gpus': os.environ['CUDA_VISIBLE_DEVICES']}); wait_for('go')"
    jobs = [
        start(source, gpus_per_worker=0.5),
        start(source, workers=2, gpus_per_worker=1),
        start(source, gpus_per_worker=0.5),
        start(source),
    ]
    seen = [until(lambda job=job: reported(job))[0]["gpus"] for job in jobs]
    assert seen == ["4", "5,7", "4", ""]
    late = start(source, gpus_per_worker=0.25)
    until(lambda: "to be free" in late.status()["reason"])
    Gate.open("go")
    assert late.wait(60) == "succeeded", log_of(late)


def test_a_second_worker_with_a_live_ones_name_is_refused(cluster, tmp_path, monkeypatch):
    assert "already running here" in cli("worker", "--name", "a", code=2).stderr
    monkeypatch.setenv("FLEET_HOME", str(tmp_path / "other-host"))
    assert "a live worker is already named 'a'" in cli("worker", "--name", "a", code=2).stderr
