"""Ranks that fail, hang or are paused."""

import json
import os
import signal

import psutil
import pytest

from tests.harness import Gate, attempt, cli, gone, log_of, pids, reported, run, start, until


def test_a_killed_rank_restarts_the_gang_from_its_checkpoint_and_later_metrics_are_superseded(cluster):
    job = start(
        """
        for step in range(int(load("step", 0)) + 1, 7):
            save({"step": step}, {"step": step}) if step % 2 == 0 else train.report({"step": step})
            if (ATTEMPT, step) == (1, 3):
                signal.pause()
        """,
        workers=2,
        placement="SPREAD",
        max_failures=1,
    )
    until(lambda: len(job.metrics()) == 6)
    first = pids(job)
    os.kill(first[1], signal.SIGKILL)
    assert job.result(60).metrics_history == [{"step": step} for step in range(1, 7)]
    assert reported(job, superseded=True) == reported(job, 1, superseded=True) == [{"step": 3}]
    failed, resumed = job.status()["attempts"]
    assert (failed["error"]["rank"], failed["error"]["node"], failed["error"]["type"]) == (1, "b", "SIGKILL")
    assert resumed["checkpoint"] == job.checkpoints()[0]["path"]
    assert resumed["checkpoint_read"]
    assert all(map(gone, first))


def test_status_says_when_the_script_ignored_its_checkpoint(cluster):
    job = run("save({}, {'f': 1}); sys.exit(ATTEMPT == 1)", max_failures=1)
    assert job.status()["attempts"][1]["checkpoint_read"] is False
    assert "(not read)" in cli("status", job.id).stdout


def test_a_crash_loop_backs_off_and_ends_when_its_failures_are_spent(cluster):
    job = run("raise KeyError(os.environ['TORCHELASTIC_RESTART_COUNT'])", "failed", max_failures=3)
    assert [line.partition("retrying ")[2] for line in job.logs() if "retrying" in line] == [
        "now",
        "in 0.5 s",
        "in 1 s",
    ]
    assert job.status()["error"]["message"] == "'3'"


def test_a_rank_that_ignores_sigterm_does_not_keep_its_gang(cluster):
    source = """
        from fleet.train.collective import barrier
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        barrier()
        sys.exit(5) if RANK else signal.pause()
    """
    job = run(source, "failed", workers=2)
    assert (job.status()["error"]["rank"], job.status()["error"]["exit_code"]) == (1, 5)


def test_a_stopped_process_counts_as_failed(cluster):
    job = start("signal.pause() if ATTEMPT == 1 else None", workers=2, max_failures=1)
    os.kill(pids(job)[1], signal.SIGSTOP)
    assert job.wait(100) == "succeeded"
    error = job.status()["attempts"][0]["error"]
    assert (error["rank"], error["type"]) == (1, "Stopped")


def test_the_fork_servers_death_costs_the_job_no_failure(new_cluster):
    new_cluster().start("a")
    job = start("signal.pause() if ATTEMPT == 1 else None", workers=2)
    psutil.Process(pids(job)[0]).parent().kill()
    assert job.wait(100) == "succeeded", log_of(job)
    assert job.status()["failures"] == 0


TRAINING = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def stuck_in_step():
        wait_for("go")

    class StuckInSave:
        def __reduce__(self):
            wait_for("go")
            return int, ()

    for step in range(30):
        if (ATTEMPT, RANK, step) == (1, 1, int(os.environ["AT"])):
            if os.environ["WHERE"] == "step":
                stuck_in_step()
            elif os.environ["WHERE"] == "save":
                torch.save(StuckInSave(), "state.pt")
            else:
                time.sleep(5)
        model(torch.ones(1, 2)).sum().backward()
        optimizer.step()
"""


def test_a_blocked_rank_is_named_with_its_stack_but_a_slow_first_step_is_not(new_cluster):
    new_cluster(FLEET_STALL_S=2).start("a", "b")
    for where, frame in (("step", "stuck_in_step"), ("save", "__reduce__")):
        job = start(TRAINING, workers=2, placement="SPREAD", env={"WHERE": where, "AT": "20"})
        stall = until(lambda job=job: attempt(job)["stall"])
        assert stall["message"].startswith("stalled: rank 1 (on b)")
        assert frame in stall["stacks"]["1"]
        assert frame in cli("status", job.id).stdout
        assert "stack of rank 0" in log_of(job)
        Gate.open("go")
        assert job.wait(60) == "succeeded"
        assert len(job.status()["attempts"]) == 1
        (Gate.folder() / "go").unlink()
    slow = run(TRAINING, workers=2, env={"WHERE": "sleep", "AT": "0"})
    assert slow.status()["warnings"] == []


def test_with_a_hang_timeout_a_stall_restarts_the_attempt(cluster):
    job = run(TRAINING, workers=2, hang_timeout_s=3, max_failures=1, env={"WHERE": "step", "AT": "20"})
    error = job.status()["attempts"][0]["error"]
    assert (error["rank"], error["type"]) == (1, "Hang")
    assert "stuck_in_step" in error["traceback"]


@pytest.mark.parametrize("in_step", [True, False], ids=["with collectives", "ranks drifting apart"])
def test_a_pause_stops_all_ranks_at_one_step_and_resume_continues_from_it(cluster, in_step):
    job = start(
        f"""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()  # Gloo fails a rank that is still connecting when its peer exits.
        step = int(load(f"step{{RANK}}", 0))
        train.log({{"from": step}})
        while ATTEMPT == 1:
            step += 1
            dist.barrier() if {in_step} else time.sleep(0.001 * (1 + RANK))
            if train.should_checkpoint_and_stop():
                save({{"at": step}}, {{f"step{{RANK}}": step}})
                break
            if step == 20:
                print("under way")
        """,
        workers=4,
    )
    until(lambda: log_of(job).count("under way") == 4)
    if in_step:
        assert "paused" in cli("pause", job.id).stderr
    else:
        job.pause()  # A command is slow to start, and the fastest rank's lead would grow meanwhile.
    until(lambda: job.status()["state"] == "paused")
    assert not any(node["used"] for node in json.loads(cli("nodes", "--json").stdout))
    step = job.checkpoints()[0]["metrics"]["at"]
    cli("resume", job.id)
    assert job.wait(60) == "succeeded"
    assert [reported(job, rank) for rank in range(4)] == [[{"from": 0}, {"at": step}, {"from": step}]] * 4
    assert job.status()["failures"] == 0


def test_a_paused_plain_script_gets_sigterm_alone_and_what_it_saves_is_put_back(cluster):
    job = start("""
        import subprocess
        saved = Path(os.environ["FLEET_CHECKPOINT_DIR"], "state")
        if saved.exists():
            sys.exit(print("resumed:", saved.read_text()))
        child = subprocess.Popen(["sleep", "1000"])
        def on_term(*_):
            time.sleep(0.2)
            saved.write_text(f"child alive: {child.poll() is None}")
            sys.exit(0)
        signal.signal(signal.SIGTERM, on_term)
        print("ready")
        signal.pause()
    """)
    until(lambda: "ready" in log_of(job))
    job.pause()
    until(lambda: job.status()["state"] == "paused")
    job.resume()
    assert job.wait(60) == "succeeded"
    assert "resumed: child alive: True" in log_of(job)


def test_ranks_that_outstay_the_grace_period_are_killed_and_the_job_still_resumes(new_cluster):
    new_cluster(FLEET_STOP_GRACE_S=1).start("a")
    job = start("signal.signal(signal.SIGTERM, signal.SIG_IGN); print('ready'); ATTEMPT > 1 or signal.pause()")
    until(lambda: "ready" in log_of(job))
    job.pause()
    until(lambda: job.status()["state"] == "paused")
    assert "did not stop within 1 s" in job.status()["warnings"][0]
    job.resume()
    assert job.wait(60) == "succeeded"


def test_a_rank_on_a_node_that_uses_s3_builds_its_client_without_parsing_botocores_models(cluster):
    source = """
        from fleet.store.objects.s3 import Bucket
        opened = []
        sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
        Bucket("s3://fleet").connect()
        assert not [path for path in opened if "service-2.json" in path or "endpoint" in os.path.basename(path)], opened
    """
    assert start(source).wait(60) == "succeeded"
