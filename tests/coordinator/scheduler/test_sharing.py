"""Pools, projects and the size of the queue."""

import pytest

from fleet.model.errors import SpecError
from tests.coordinator.scheduler.helpers import (
    assert_no_step_lost_or_repeated,
    causes,
    counting,
    shown,
    succeed,
    under_way,
    waits,
)
from tests.harness import Gate, attempt, cli, log_of, run, script, start, until


def test_a_quota_is_taken_back_from_a_borrower_of_any_priority_and_no_more_than_that(cluster):
    cli("project", "owner", "--quota", "CPU=2")
    borrowers = [counting(cpus_per_worker=2, project="borrower", priority=9) for _ in range(2)]
    owed = start("wait_for('go')", workers=2, project="owner")
    attempt(owed)
    beyond = start("pass", project="owner")
    waits(beyond, "waiting for 1 x (1 CPU)")
    [victim] = [job for job in borrowers if causes(job) == ["preempted"]]
    assert "takes back what project owner is owed" in log_of(victim)
    used = {each["name"]: each["used"] for each in shown("projects")}
    assert (used["owner"], used["borrower"]) == ({"CPU": 2}, {"CPU": 2})
    beyond.cancel()
    Gate.open("go")
    assert_no_step_lost_or_repeated(under_way(victim, 2), attempts=2)


def test_a_projects_jobs_wait_at_its_limit_though_nodes_are_idle_until_it_is_lifted(cluster):
    cli("project", "capped", "--limit", "cpus=1")
    attempt(start("wait_for('end')", project="capped"))
    second = start("pass", project="capped")
    waits(second, "project capped's limit of 1 CPU")
    too_large = cli("submit", "--project", "capped", "-n", 2, script("pass"))
    assert "is more than project capped's limit" in too_large.stderr
    assert shown("demand") == []
    run("pass", workers=3)
    assert "above its limit" in cli("project", "capped", "--quota", "CPU=2", code=2).stderr
    cli("project", "capped", "--limit", "CPU=none")
    succeed(second)


def test_pools_keep_jobs_apart_a_full_queue_refuses_more_and_what_was_declared_survives_redis(new_cluster):
    own = new_cluster(FLEET_MAX_JOBS=2).start()
    with pytest.raises(SpecError, match="there is no pool 'big'"):
        start("pass", pool="big")
    cli("pools", "--add", "big")
    cli("pools", "--add", "spare")
    homeless, job = start("pass"), start("pass", pool="big")
    with pytest.raises(SpecError, match=r"the queue is full.*FLEET_MAX_JOBS"):
        start("pass")
    own.add_worker("a", "--pool", "big")
    succeed(job)
    waits(homeless, "no present nodes")
    run("pass", pool="big")
    assert {each["name"]: each["nodes"] for each in shown("pools")} == {"big": 1, "default": 0, "spare": 0}
    homeless.cancel()

    cli("project", "vision", "--pool", "spare", "--weight", 2, "--quota", "GPU=4", "--limit", "GPU=8")
    terms = {"name": "vision", "pool": "spare", "weight": 2, "quota": {"GPU": 4}, "limit": {"GPU": 8}}
    own.redis.wipe()
    assert shown("projects") == []
    cli("recover")
    assert until(lambda: shown("projects")) == [{**terms, "used": {}, "share": {}}]
    assert [each["name"] for each in shown("pools")] == ["big", "default", "spare"]
