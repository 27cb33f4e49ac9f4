"""Watching and steering a sweep, and the ways in which one ends early."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys

import pytest

import fleet
from fleet import tune
from tests.harness import attempt, cli, log_of, script, until
from tests.tune.helpers import (
    BY_SCORE,
    Desk,
    finished,
    history,
    over,
    reach,
    reserved,
    save,
    states,
    steps_to,
    sweep,
    trial_job,
    tuner,
)

pytestmark = pytest.mark.usefixtures("cluster")


def gated(desk):
    def trial(config):
        print("hello from", config["x"])
        for step in steps_to(2):
            if step == 2:
                desk.wait_for("go")
            save(step, score=config["x"] * step)

    return trial


def test_a_sweep_is_shown_paused_and_resumed_as_a_whole(cluster):
    desk = Desk()
    job = tuner(gated(desk), over(1, 2, 3), max_concurrent_trials=2, **BY_SCORE).submit()
    first, second = trial_job(job, 0), trial_job(job, 1)
    until(lambda: first.checkpoints() and second.checkpoints())
    shown = cli("status", job.id).stdout
    assert f"2 of 3: 2 running; best score 2, by {second.id}" in shown
    assert first.id in shown

    cli("pause", job.id)
    until(lambda: job.status()["state"] == "paused")
    assert states(job) == ["paused"] * 2
    assert f"`fleet resume {job.id}`" in first.status()["reason"]
    assert not reserved(cluster)
    desk.open("go")
    cli("resume", job.id)
    assert [history(result, "score") for result in finished(job)] == [[1, 2], [2, 4], [3, 6]]
    assert [len(trial.status()["attempts"]) for trial in (first, second)] == [2, 2]
    log = cli("logs", job.id).stdout
    assert [log.count(f"hello from {x}") for x in (1, 2, 3)] == [2, 2, 1]
    assert [found["id"] for found in json.loads(cli("jobs", "--json").stdout) if job.id in found["id"]] == [job.id]


def test_one_trial_is_shown_paused_resumed_and_cancelled_while_the_others_go_on():
    desk = Desk()
    job = tuner(gated(desk), over(1, 2, 3), max_concurrent_trials=1, **BY_SCORE).submit()
    first = trial_job(job, 0)
    until(first.checkpoints)
    cli("pause", first.id)
    reach(job, "paused", "running")
    cli("cancel", trial_job(job, 1).id)
    desk.open("go")
    reach(job, "paused", "cancelled", "succeeded")
    shown = cli("status", first.id).stdout
    assert all(text in shown for text in (f"sweep      {job.id}", '{"x": 1}', f"`fleet resume {first.id}`"))
    assert job.status()["state"] == "running"
    first.resume()
    assert history(finished(job)[0], "score") == [1, 2]
    assert list(first.logs(0)) == ["[rank 0] hello from 1"] * 2


def test_a_trial_that_waits_for_a_paused_sweeps_word_is_paused_and_loses_no_result():
    desk = Desk()

    def trial(config):
        for step in steps_to(10**6):
            save(step)

    def enough(trial_id, result):
        return desk.is_open("enough")

    job = tuner(trial, over(1, 2), stop=enough).submit()
    for number in (1, 2):
        attempt(trial_job(job, 0), number)
        reached = job.trials()[0]["metrics"].get("step", 0)
        until(lambda reached=reached: job.trials()[0]["metrics"].get("step", 0) > reached + 1)
        job.pause()
        until(lambda: job.status()["state"] == "paused")
        job.resume()
    desk.open("enough")
    for result in finished(job):
        assert history(result, "step") == history(result) == list(range(1, result.metrics["step"] + 1))


def test_on_a_terminal_the_table_is_live_and_ctrl_c_cancels_the_sweep():
    desk = Desk()
    script(f"""
        import os, signal, time
        from fleet import tune

        signal.signal(signal.SIGINT, signal.default_int_handler)  # It is ignored if the tests run in the background.

        def trial(config):
            tune.report(score=111.5)
            while not os.path.exists("{desk.folder}/go"):
                time.sleep(0.01)
            tune.report(score=222.5)
            signal.pause()

        space = {{"x": tune.grid_search(["[bold]\\x1b]0;title\\x07", "plain"])}}
        tune.Tuner(trial, param_space=space, run_config=tune.RunConfig(name="on-a-terminal")).fit()
    """)
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    client = subprocess.Popen([sys.executable, "train.py"], stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)
    screen = b""
    while b"111.5" not in screen or b"2 running" not in screen:
        screen += os.read(ours, 1 << 16)
    desk.open("go")
    while b"222.5" not in screen:
        screen += os.read(ours, 1 << 16)
    client.send_signal(signal.SIGINT)
    with contextlib.suppress(OSError):
        while more := os.read(ours, 1 << 16):
            screen += more
    os.close(ours)
    assert client.wait() != 0
    assert b"[bold]" in screen
    assert b"\x1b]0;" not in screen
    job = fleet.get_job("on-a-terminal")
    assert (job.wait(100), states(job)) == ("cancelled", ["cancelled"] * 2)


def test_fail_fast_ends_the_sweep_at_the_first_failure_and_raises_on_request():
    def trial(config):
        if config["x"] == "fails":
            raise KeyError("the cause")
        signal.pause()

    def failing(fail_fast):
        failures = tune.FailureConfig(fail_fast=fail_fast)
        return tuner(trial, over("runs", "fails", "never"), max_concurrent_trials=2, failure_config=failures)

    assert [result.state for result in failing(True).fit()] == ["cancelled", "failed"]
    with pytest.raises(tune.TuneError, match=r"fail_fast.*the cause") as raised:
        failing("raise").fit()
    assert isinstance(raised.value.__cause__.worker_failures[0], KeyError)


def test_a_missing_metric_ends_the_sweep_and_lists_what_was_reported():
    with pytest.raises(tune.TuneError, match=r"reported no 'score'.*it reported accuracy, val/loss"):
        tuner(lambda config: {"accuracy": 1, "val": {"loss": 2}}, num_samples=-1, **BY_SCORE).fit()


def test_a_callback_that_exits_fails_the_sweep_and_still_hears_of_its_end():
    desk = Desk()

    class Quitter(tune.Callback):
        def on_step_begin(self, **_):
            sys.exit(0)

        def on_experiment_end(self, **_):
            desk.open("ended")

    with pytest.raises(tune.TuneError, match="SystemExit"):
        tuner(lambda config: 1, callbacks=[Quitter()]).fit()
    assert desk.is_open("ended")


def test_the_time_budget_stops_an_endless_sweep_and_its_silent_trials():
    job = tuner(lambda config: signal.pause(), num_samples=-1, max_pending_trials=2, time_budget_s=0.5).submit()
    results = finished(job)
    assert results.num_terminated == len(results) >= 2
    assert "time budget is spent" in log_of(job)


def test_a_stopped_function_runs_its_finally_and_cannot_report_on():
    desk = Desk()

    def trial(config):
        try:
            for step in range(1, 5):
                with contextlib.suppress(BaseException if config["x"] == "stubborn" else Exception):
                    save(step, val={"loss": step})
        finally:
            desk.note("left", config["x"])

    results = sweep(trial, over("plain", "stubborn"), stop={"val/loss": 2})
    assert [history(result, "step") for result in results] == [[1, 2]] * 2
    assert [len(result.best_checkpoints) for result in results] == [2, 2]
    assert sorted(desk.notes("left")) == ["plain", "stubborn"]
