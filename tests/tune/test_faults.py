"""A sweep's submitter, driver, coordinator and Redis going away."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import fleet
from fleet import tune
from fleet.store.redis import keys
from fleet.tune.schedulers import ASHAScheduler
from fleet.tune.search import BasicVariantGenerator
from tests.harness import cli, gone, log_of, script, until
from tests.tune.helpers import (
    BY_SCORE,
    Desk,
    driver,
    finished,
    history,
    over,
    reach,
    save,
    step_of,
    steps_to,
    trial_job,
    tuner,
)


def halving(desk, gates, *, promote=True, **options):
    """A seeded serial sweep of six trials. `gates` names the trials, by number, that wait before their first result."""

    def trial(config):
        number = int(tune.get_context().get_trial_id()[-5:])
        if number in gates:
            desk.open(f"at {gates[number]}")
            desk.wait_for(gates[number])
        for step in steps_to(4):
            desk.note(os.environ["FLEET_TRIAL_ID"][:-6], [number, step])
            save(step, score=config["x"] * step) if promote else tune.report(score=config["x"] * step)

    return tuner(
        trial,
        {"x": tune.uniform(0, 1)},
        search_alg=BasicVariantGenerator(random_state=3),
        scheduler=ASHAScheduler(max_t=4, reduction_factor=2, promote=promote),
        num_samples=6,
        max_concurrent_trials=1,
        **BY_SCORE,
        **options,
    ).submit()


def verdicts(job):
    """Each trial's config, and whether it was stopped, after which result."""
    finished(job)
    assert not job.status()["warnings"]
    return sorted(line.partition(f"{job.id}-")[2] for line in job.logs() if line.startswith("[fleet] trial"))


def outcome(job):
    results = finished(job)
    return verdicts(job), [(history(result, "score"), step_of(result.checkpoint)) for result in results]


def arrive(desk, gate):
    until(lambda: desk.is_open(f"at {gate}"), f"a trial to reach {gate}")


def test_a_sweep_that_loses_its_coordinator_its_driver_and_redis_decides_as_an_undisturbed_one(new_cluster):
    own, desk = new_cluster().start("a"), Desk()
    calm = halving(desk, {})
    expected = outcome(calm)
    assert {verdict.split(" after")[0][6:] for verdict in expected[0]} == {"succeeded", "was stopped"}

    job = halving(desk, {2: "killed", 4: "restarted"})
    arrive(desk, "killed")
    pid = driver(job)["pid"]
    own.coordinators[0].kill()
    os.kill(pid, signal.SIGKILL)
    desk.open("killed")
    own.add_coordinator()
    arrive(desk, "restarted")
    own.redis.kill()
    desk.open("restarted")
    until(lambda: [4, 1] in desk.notes(job.id))
    own.redis.start()
    assert outcome(job) == expected
    assert desk.notes(job.id) == desk.notes(calm.id)
    assert log_of(job).count("lost its driver") == 1
    until(own.is_idle)


def test_a_sweep_outlives_its_submitter_and_its_drivers_node(new_cluster):
    own, desk = new_cluster(FLEET_NODE_TIMEOUT_S=4).start("a", "b"), Desk()
    script(f"""
        import os, time
        from fleet import tune

        def trial(config):
            while not os.path.exists("{desk.folder}/go"):
                time.sleep(0.01)
            return config["x"]

        space = {{"x": tune.grid_search(list(range(6)))}}
        tune.Tuner(trial, param_space=space, run_config=tune.RunConfig(name="orphan")).fit()
    """)
    with subprocess.Popen([sys.executable, "train.py"], stderr=subprocess.PIPE, text=True) as submitter:
        assert any("results of" in line for line in submitter.stderr)
        submitter.kill()
    job = fleet.get_job("orphan")
    reach(job, *["running"] * 4, *["queued"] * 2)
    lost = driver(job)
    own.workers[lost["node"]].kill()
    until(lambda: gone(lost["pid"]))
    desk.open("go")
    assert job.wait(100) == "succeeded", log_of(job)
    results = tune.Tuner.restore(job.id).get_results()
    assert [history(result, "_metric") for result in results] == [[x] for x in range(6)]


def test_a_class_that_loses_its_node_in_its_last_save_ends_with_that_checkpoint_all_the_same(new_cluster):
    own, desk = new_cluster(FLEET_NODE_TIMEOUT_S=4).start("a", "b"), Desk()

    class Counter(tune.Trainable):
        def step(self):
            return {"score": self.iteration}

        def save_checkpoint(self, checkpoint_dir):
            if self.iteration == 5 and not desk.is_open("at the end"):
                desk.open("at the end")
                signal.pause()
            Path(checkpoint_dir, "step").write_text(str(self.iteration))

        def load_checkpoint(self, checkpoint):
            pass

    saving = tune.CheckpointConfig(checkpoint_frequency=3)
    job = tuner(Counter, stop=lambda _, result: result["score"] == 4, checkpoint_config=saving).submit()
    arrive(desk, "the end")
    own.workers[trial_job(job, 0).status()["attempts"][0]["ranks"][0]["node"]].kill()
    (result,) = finished(job)
    assert (history(result), step_of(result.checkpoint)) == ([1, 2, 3, 4, 5], 5)


def test_a_sweep_whose_redis_loses_its_last_writes_decides_as_an_undisturbed_one(new_cluster, tmp_path):
    """These trials save nothing. One that resumed from a checkpoint would not repeat the results that were lost."""
    own, desk = new_cluster().start("a"), Desk()
    expected = outcome(halving(desk, {}, promote=False))
    job = halving(desk, {1: "copied", 4: "reverted"}, promote=False)
    arrive(desk, "copied")
    own.redis.freeze()
    shutil.copytree(own.redis.folder, tmp_path / "earlier")
    own.redis.thaw()
    desk.open("copied")
    arrive(desk, "reverted")
    orphan = Path(job.trials()[4]["path"], "manifests", "of the trial that Redis forgets.json")
    orphan.parent.mkdir(parents=True)
    orphan.touch()
    own.redis.kill()
    shutil.rmtree(own.redis.folder)
    (tmp_path / "earlier").rename(own.redis.folder)
    own.redis.start()
    desk.open("reverted")
    verdicts, courses = outcome(job)
    assert (sorted(verdict.removeprefix("r1-") for verdict in verdicts), courses) == expected
    assert orphan.exists()
    assert not orphan.is_relative_to(job.trials()[4]["path"])
    assert f"{orphan.parents[1]} belongs to a trial that Redis has lost" in log_of(job)
    until(own.is_idle)


def test_recover_takes_a_sweep_up_again_after_redis_is_lost(new_cluster):
    own, desk = new_cluster().start("a"), Desk()

    def trial(config):
        for step in steps_to(2):
            if step == 2 and config["x"] > 1:
                desk.wait_for("recovered")
            desk.note(str(config["x"]), step)
            save(step, score=config["x"] * step)

    job = tuner(trial, over(1, 2, 3), max_concurrent_trials=1, **BY_SCORE).submit()
    until(trial_job(job, 1).checkpoints)
    reach(job, "succeeded", "running")
    job.resume()  # Any request has the journal stored at once.
    until(lambda: not own.redis.client.hexists(keys.UNARCHIVED, job.id))
    pid = driver(job)["pid"]
    own.redis.wipe()
    until(lambda: gone(pid) and own.is_idle())
    assert job.id in cli("recover").stdout
    desk.open("recovered")
    assert [history(result, "score") for result in finished(job)] == [[1, 2], [2, 4], [3, 6]]
    assert [desk.notes(x) for x in "123"] == [[1, 2]] * 3
    until(own.is_idle)


def test_a_sweep_ends_with_the_attempt_that_waits_for_it_and_the_next_attempt_restores_it(cluster, tmp_path):
    desk, runs = Desk(), str(tmp_path / "runs")

    def trial(config):
        if tune.get_checkpoint() is None:
            save(1)
            fleet.train.get_all_reported_checkpoints()
            desk.note("trials", [os.environ["FLEET_JOB_ID"], os.getpid()])
            desk.wait_for("never")
        save(2)

    def caller():
        desk.note("callers", os.getpid())
        is_restart = tune.Tuner.can_restore(f"{runs}/inner")
        inner = (
            tune.Tuner.restore(f"{runs}/inner", trial) if is_restart else tuner(trial, name="inner", storage_path=runs)
        )
        return step_of(inner.fit()[0].checkpoint)

    running = fleet.train.RunConfig(failure_config=fleet.train.FailureConfig(1))
    job = fleet.train.DataParallelTrainer(caller, run_config=running).submit()
    ((trial_id, pid),) = until(lambda: desk.notes("trials"), "the trial")
    until(lambda: tune.Tuner.can_restore(f"{runs}/inner"))
    os.kill(desk.notes("callers")[0], signal.SIGKILL)
    assert job.wait(100) == "succeeded", log_of(job)
    first = fleet.get_job(trial_id.rpartition("-")[0]).status()
    assert (first["state"], first["reason"]) == ("cancelled", f"attempt 1 of job {job.id}, which started it, has ended")
    assert (gone(pid), job.result().return_value) == (True, 2)
