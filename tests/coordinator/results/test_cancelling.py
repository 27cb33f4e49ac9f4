"""Cancelling a queued job, however far it has got, and seeing messages that no coordinator has taken."""

import json

import pytest
from celery.exceptions import TaskRevokedError

import fleet
from fleet.model.errors import SpecError
from fleet.store.redis import keys
from tests.harness import Gate, cli, until
from tests.harness.application import Application
from tests.harness.coordinators import enqueue, reaches

LONG = 90


def by_task(shop, result):
    assert shop.app.send_task("fleet.cancel", args=[result.id], queue="fleet").get(LONG)["id"] == result.id


@pytest.mark.parametrize(
    "cancel", [by_task, lambda _, result: result.revoke(), lambda _, result: result.revoke(terminate=True)]
)
def test_a_running_job_a_waiting_one_and_a_step_not_yet_sent_can_be_cancelled(shop, cluster, cancel):
    running, waiting = shop.job("wait_for('never')").delay(), shop.job(gpus_per_worker=64).delay()
    later = (shop.job("wait_for('go')") | shop.job()).delay()
    until(lambda: running.state == "STARTED")
    for result in (running, waiting, later):
        cancel(shop, result)
    until(lambda: cluster.redis.client.zscore(keys.REVOKED, later.id))
    Gate.open("go")
    for result in (running, waiting, later):
        with pytest.raises(TaskRevokedError):
            result.get(LONG)
        reaches(cluster, result.id, "cancelled")  # The application's worker may have stored REVOKED sooner.
        assert cluster.redis.client.zscore(keys.REVOKED, result.id) is None
    assert (later.parent.state, fleet.get_job(later.id).status()["attempts"]) == ("SUCCESS", [])


def test_a_cancellation_says_whether_the_job_exists(shop):
    for job_id, found in ((shop.job().delay().get(LONG)["id"], True), ("mistyped", False)):
        assert shop.app.send_task("fleet.cancel", [job_id], queue="fleet").get(LONG) == {"id": job_id, "found": found}


def test_a_cancellation_that_names_no_job_fails_and_makes_no_job(shop, cluster):
    result = shop.app.send_task("fleet.cancel", args=[], queue="fleet")
    with pytest.raises(SpecError, match="takes one argument, a job's id"):
        result.get(LONG)
    assert not cluster.redis.client.exists(keys.record(result.id))


def test_a_coordinator_hears_a_revocation_with_no_node_there(new_cluster, tmp_path):
    own = new_cluster().start()
    until(lambda: own.redis.client.pubsub_numpat())
    with Application(tmp_path / "shop", own.redis.url) as shop:
        result = shop.job().delay()
        result.revoke()
        with pytest.raises(TaskRevokedError):
            result.get(LONG)


def test_with_no_coordinator_messages_are_shown_and_those_that_are_cancelled_never_start(new_cluster, tmp_path):
    own = new_cluster().start("a")
    own.coordinators[0].stop()
    with Application(tmp_path / "shop", own.redis.url) as shop:
        by_cli, revoked, by_message = (shop.job(name=f"job{n}").apply_async(priority=3 * n) for n in range(3))
        far_ahead, kept, bad = shop.job().delay(), shop.job().delay(), shop.job(wrokers=1).delay()
        status = json.loads(cli("status", by_cli.id, "--json").stdout)
        assert (status["name"], status["state"]) == ("job0", "queued")
        assert status["reason"] == fleet.get_job(by_cli.id).why()["reason"] == "its message waits for a coordinator"
        assert "did you mean 'workers'" in cli("status", bad.id).stdout
        assert "no coordinator has taken its message" in cli("pause", kept.id, code=1).stderr
        assert len(json.loads(cli("queue", "--json").stdout)) == 6

        assert "cancelled" in cli("cancel", by_cli.id).stderr
        revoked.revoke()
        until(lambda: fleet.get_job(revoked.id).status()["state"] == "cancelled")
        listed = cli("queue").stdout
        assert [each.id in listed for each in (by_cli, revoked, kept)] == [False, False, True]
        others = [enqueue(own, gpus_per_worker=64) for _ in range(600)]
        for result in (by_message, far_ahead):
            shop.app.send_task("fleet.cancel", args=[result.id], queue="fleet", priority=9)
        waiter = fleet.get_job(kept.id)
        own.add_coordinator()
        assert waiter.wait(LONG) == "succeeded"
        for result in (by_cli, revoked, by_message, far_ahead):
            assert reaches(own, result.id, "cancelled")["attempts"] == []
            until(lambda result=result: result.state == "REVOKED")
        assert reaches(own, others[-1], "queued")


def test_a_message_is_shown_before_any_coordinator_has_run(new_cluster, monkeypatch):
    own = new_cluster()
    monkeypatch.delenv("FLEET_STORAGE")
    job_id = enqueue(own)
    assert "waits for a coordinator" in cli("status", job_id).stdout
    assert "cancelled" in cli("cancel", job_id).stderr
