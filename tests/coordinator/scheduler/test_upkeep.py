"""Taking nodes out of service, and putting them back."""

from tests.coordinator.scheduler.helpers import (
    assert_no_step_lost_or_repeated,
    causes,
    counting,
    node,
    steps,
    succeed,
    under_way,
    waits,
)
from tests.harness import attempt, cli, gone, log_of, pids, start, until


def test_a_drain_moves_a_job_with_no_step_lost_and_gives_the_node_no_work_until_it_is_undrained(cluster):
    job = counting(workers=2)
    assert attempt(job)["nodes"] == ["a"]
    assert "node a is drained" in cli("drain", "a", "--reason", "new driver", "--wait").stderr
    assert all(map(gone, pids(job)))
    assert [node("a")[key] for key in ("state", "reason", "used")] == ["drained", "new driver", {}]
    assert attempt(job, 2)["nodes"] == ["b"]
    assert_no_step_lost_or_repeated(under_way(job, 2), attempts=2)
    assert causes(job) == ["drained", None]
    bound = start("pass", label_selector={"zone": "east"}, if_unplaceable="fail")
    waits(bound, "no present nodes")
    cli("undrain", "a")
    succeed(bound)


def test_a_job_that_forbids_preemption_stays_on_a_drained_node_until_the_deadline(cluster):
    job = counting(preemptible=False)
    assert "node a is draining" in cli("drain", "a", "--timeout", 0.1, code=124).stderr
    assert (node("a")["state"], causes(job)) == ("draining", [None])
    cli("drain", "a", "--deadline", "200ms", "--wait")
    assert attempt(job, 2)["nodes"] == ["b"]
    assert_no_step_lost_or_repeated(under_way(job, 2), attempts=2)


def test_sigterm_moves_a_gang_at_one_step_a_second_signal_hurries_and_a_drain_outlasts_a_restart(new_cluster):
    own = new_cluster(FLEET_DRAIN_S=600, FLEET_STOP_GRACE_S=600).start("a", "b")
    job = counting(workers=2, placement="SPREAD")
    assert attempt(job)["nodes"] == ["a", "b"]
    own.workers["a"].stop()
    assert own.workers["a"].popen.returncode == 0
    assert attempt(job, 2)["nodes"] == ["b"]
    assert_no_step_lost_or_repeated(under_way(job, 2), attempts=2)
    last = [max(step for number, step in steps(job, rank) if number == 1) for rank in (0, 1)]
    assert last == [job.checkpoints()[0]["metrics"]["step"]] * 2
    assert causes(job) == ["drained", None]

    slow = start("train.should_checkpoint_and_stop(); print('has begun'); signal.pause()", preemptible=False)
    until(lambda: "has begun" in log_of(slow))
    cli("drain", "b", "--reason", "new fan")
    worker = own.workers["b"]
    worker.popen.terminate()
    until(lambda: causes(slow) == ["drained"])
    assert (node("b")["reason"], worker.alive) == ("its worker is stopping", True)
    worker.popen.terminate()
    assert worker.popen.wait(90) == 0

    worker = own.add_worker("b")
    until(lambda: own.nodes()["b"]["info"]["pid"] == worker.pid)
    assert [node("b")[key] for key in ("state", "reason")] == ["drained", "new fan"]
    waits(slow, "no present nodes")


def test_a_health_check_closes_a_node_until_it_passes_and_a_rank_that_ignores_a_drain_is_ended(new_cluster, tmp_path):
    own, fault = new_cluster(FLEET_HEALTH_EVERY_S=0.1, FLEET_DRAIN_S=0.2, FLEET_STOP_GRACE_S=600), tmp_path / "fault"
    worker = own.add_worker("a", "--health-check", f"! cat {fault}")
    own.start()
    stubborn = start("train.should_checkpoint_and_stop(); print('has begun'); signal.pause()")
    until(lambda: "has begun" in log_of(stubborn))
    fault.write_text("the link is down\n")
    until(lambda: node("a")["reason"] == "its health check exited with code 1: the link is down")
    assert "node a is quarantined" in cli("undrain", "a", code=1).stderr
    later = start("pass")
    waits(later, "no present nodes")
    fault.unlink()
    succeed(later)
    assert (stubborn.status()["state"], causes(stubborn)) == ("running", [None])

    worker.stop()
    assert worker.popen.returncode == 0
    assert all(map(gone, pids(stubborn)))
    waits(stubborn, "a node to join")
    assert stubborn.status()["failures"] == 0
