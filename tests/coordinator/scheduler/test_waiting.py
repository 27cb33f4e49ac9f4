"""Who waits, for what, and what it is told."""

import pytest
from celery import Celery

import fleet
from tests.coordinator.scheduler.helpers import causes, shown, succeed, waits
from tests.coordinator.test_queue_submissions import arrived
from tests.harness import Gate, attempt, cli, log_of, run, script, start, until
from tests.tune.helpers import Desk, over, states, tuner

pytestmark = pytest.mark.usefixtures("cluster")


def test_small_jobs_do_not_starve_a_large_one_and_each_is_told_why_it_waits_and_behind_whom():
    first, second = start("wait_for('first')"), start("wait_for('second')")
    attempt(first), attempt(second)
    large = start("pass", workers=4)
    assert waits(large, "to be free") == "waiting for 4 x (1 CPU) to be free"
    small = [start("pass"), start("pass")]
    waits(small[0], f"behind job {large.id}")
    Gate.open("first")
    succeed(first)
    small.append(start("pass"))
    waits(small[2], "behind earlier jobs")

    assert [job["id"] for job in shown("queue")] == [job.id for job in (large, *small)]
    assert f"behind job {large.id}" in cli("queue").stdout.splitlines()[2]
    said = cli("why", small[1].id).stdout
    assert f"it is number 3 in the pool default (priority 0, project default), behind {large.id}, {small[0].id}" in said
    why = shown("why", large.id)
    assert (why["position"], why["behind"], why["starts_by"]) == (1, [], None)
    assert any("room is kept for it" in entry["text"] for entry in why["story"])

    Gate.open("second")
    succeed(large, *small)
    assert all(attempt(job)["started_at"] > attempt(large)["started_at"] for job in small)
    assert shown("queue") == []


def test_only_a_job_whose_time_limit_ends_before_the_first_in_line_could_start_goes_ahead():
    began = attempt(start("wait_for('go')", time_limit_s="1h"))["started_at"]
    large = start("pass", workers=4)
    assert until(lambda: large.why()["starts_by"]) == pytest.approx(began + 3600)
    assert "it starts by" in cli("why", large.id).stdout
    long = start("pass", time_limit_s="2h")
    short = fleet.get_job(cli("submit", "--time-limit", "30m", script("pass")).stdout.strip())
    succeed(short)
    assert f"goes ahead of job {large.id}" in log_of(short)
    waits(long, f"behind job {large.id}")
    Gate.open("go")
    succeed(large, long)


def test_a_request_that_no_node_can_meet_is_flagged_at_submission_and_shown_as_demand_or_fails_if_asked():
    request = "-n", 2, "--gpus-per-worker", 8, script("pass")
    submitted = cli("submit", *request)
    assert "no present nodes can hold" in submitted.stderr
    [demand] = shown("demand")
    assert demand == {
        "pool": "default", "jobs": 1, "workers": 2, "bundle": {"CPU": 1, "GPU": 8}, "helpers": [],
        "label_selector": {}, "placement": "PACK", "workers_per_node": None, "unplaceable": True,
    }  # fmt: skip
    assert "8 GPU" in cli("demand").stdout
    assert "no present nodes can hold" in cli("submit", "--if-unplaceable", "fail", *request, code=1).stderr
    assert "no present nodes can hold" in cli("run", "--if-unplaceable", "fail", *request, code=1).stderr
    job = fleet.get_job(submitted.stdout.strip())
    assert (job.status()["state"], job.why()["position"]) == ("queued", None)
    job.cancel()
    until(lambda: shown("demand") == [])


def test_a_job_that_reaches_its_time_limit_fails_whatever_retries_it_has():
    job = run("signal.pause()", "failed", time_limit_s=0.5, max_failures=3)
    assert (job.status()["error"]["type"], causes(job)) == ("TimeLimit", ["time limit"])


def test_a_job_starts_only_after_those_that_it_names_by_id_name_or_handle_have_succeeded(cluster):
    one, other = start("wait_for('one')", name="comes-first"), start("wait_for('other')")
    by_name = fleet.get_job(cli("submit", "--after", "comes-first", "--after", other.id, script("")).stdout.strip())
    by_handle = start("pass", after=other)
    with Celery(broker=cluster.redis.url, set_as_current=False) as app:
        sent = arrived(app.send_task("fleet.submit", [{"command": "true", "after": other.id}], queue="fleet").id)
    waits(by_name, f"waiting for {one.id}")
    Gate.open("one")
    for job in (by_name, by_handle, sent):
        waits(job, f"waiting for {other.id} to succeed")
    Gate.open("other")
    succeed(by_name, by_handle, sent)
    run("pass", after=one.id)


def test_a_failure_fails_the_chain_that_comes_after_it_even_later_and_an_unknown_job_is_refused(cluster):
    first = start("wait_for('go'); sys.exit(3)")
    second = start("pass", after=first)
    third = start("pass", after=second)
    Gate.open("go")
    for job, before in ((second, first), (third, second)):
        assert (job.wait(100), job.status()["attempts"]) == ("failed", [])
        assert f"it comes after job {before.id}, which failed" in job.status()["reason"]
    for late in (start("pass", after=first), start("pass", input=f"{first.id}:data")):
        assert (late.wait(100), late.status()["error"]["type"]) == ("failed", "DependencyFailed")
    assert "no-such-job" in cli("submit", "--after", "no-such-job", script(""), code=2).stderr
    with Celery(broker=cluster.redis.url, set_as_current=False) as app:
        sent = arrived(app.send_task("fleet.submit", [{"command": "true", "after": "no-such-job"}], queue="fleet").id)
    assert sent.wait(100) == "failed"
    assert "no-such-job" in sent.status()["reason"]


def test_a_sweep_does_not_bury_a_later_job():
    desk = Desk()
    sweep = tuner(lambda config: desk.wait_for(str(config["x"])), over(*range(8))).submit()
    until(lambda: states(sweep).count("running") == 4 and len(states(sweep)) > 4, "a full fleet, and trials in line")
    later = start("pass")
    waits(later, "waiting for 1 x (1 CPU)")
    desk.open("0")
    succeed(later)
    for x in range(8):
        desk.open(str(x))
    succeed(sweep)
