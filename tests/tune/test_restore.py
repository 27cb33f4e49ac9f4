"""Taking a sweep up again."""

import os
import random
import signal
import threading

import pytest

from fleet import tune
from fleet.model.errors import SpecError
from fleet.store.checkpoints import manifests
from fleet.store.objects.storage import open_storage
from fleet.store.redis import keys
from fleet.tune.schedulers import TrialScheduler
from fleet.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater, Searcher
from tests.harness import log_of, until
from tests.tune.helpers import (
    BY_SCORE,
    Desk,
    driver,
    finished,
    history,
    over,
    reach,
    save,
    states,
    step_of,
    steps_to,
    trial_job,
    tuner,
)

pytestmark = pytest.mark.usefixtures("cluster")


def cancel(job):
    job.cancel()
    assert job.wait(100) == "cancelled"
    return job.result(raise_on_error=False)


def test_a_restored_sweep_has_the_same_trials_and_its_searcher_goes_on_through_its_wrappers():
    desk = Desk()

    def trial(config):
        if tune.get_context().get_trial_id().endswith("3"):
            desk.wait_for("restored")
        desk.note("ran", config["x"])
        return {"score": config["x"]}

    def searching():
        searcher = ConcurrencyLimiter(Repeater(BasicVariantGenerator(random_state=1), 2), 1)
        return tuner(trial, {"x": tune.uniform(0, 1)}, search_alg=searcher, num_samples=6, **BY_SCORE)

    job = searching().submit()
    reach(job, *["succeeded"] * 3, "running")
    before = cancel(job)
    desk.open("restored")
    after = finished(tune.Tuner.restore(job.id, trial).submit())
    assert [(old.trial_id, old.config) for old in before] == [(new.trial_id, new.config) for new in after[:4]]
    generator = BasicVariantGenerator(random_state=1)
    generator.set_search_properties(None, None, {"x": tune.uniform(0, 1)}, num_samples=3)
    drawn = [generator.suggest(str(number))["x"] for number in range(3)]
    assert desk.notes("ran") == [result.config["x"] for result in after] == [x for x in drawn for _ in range(2)]


def test_a_restore_keeps_what_had_ended_continues_what_ran_and_reruns_failures_on_request(cluster, s3):
    desk = Desk()

    def trial(config):
        for step in steps_to(3):
            desk.note(config["x"], step)
            save(step, score=config["scale"](step))
            if config["x"] == "fails" and step == 2:
                assert config["divisor"], "cannot divide"
            if config["x"] == "runs" and not desk.is_open("restored"):
                signal.pause()

    names = ("ends", "fails", "runs", "waits")
    space = {**over(*names), "scale": lambda step: step * 10, "divisor": 0}
    bound = tune.with_resources(trial, {"licence": 1})
    first = tuner(bound, space, **BY_SCORE).submit()
    reach(first, "succeeded", "failed", "running", "queued")
    until(trial_job(first, 2).checkpoints)
    path = cancel(first).experiment_path
    record = first.status(), first.trials(), log_of(first)

    restored = tune.Tuner.restore(path, bound)
    assert [history(result) for result in restored.get_results()] == [[1, 2, 3], [1, 2], [1], []]
    assert restored.get_results()[3].metrics == {}
    desk.open("restored")
    second = restored.submit()
    results = second.result(100)
    assert [result.state for result in results] == ["succeeded", "failed", "succeeded", "succeeded"]
    assert "cannot divide" in str(results[1].error)
    assert [desk.notes(name) for name in names] == [[1, 2, 3], [1, 2], [1, 2, 3], [1, 2, 3]]

    third = tune.Tuner.restore(path, bound, resume_errored=True, param_space={**space, "divisor": 2}).submit()
    results = finished(third)
    assert [desk.notes(name) for name in names] == [[1, 2, 3]] * 4
    assert [history(result, "score") for result in results] == [[10, 20, 30]] * 4
    assert [(result.config["divisor"], result.config["scale"](1)) for result in results] == [
        (divisor, 10) for divisor in (0, 2, 0, 0)
    ]
    assert (first.status(), first.trials(), log_of(first)) == record
    snapshots = [key for key in s3.keys(cluster.storage) if "snapshot" in key]
    assert [sum(job.id in key for key in snapshots) for job in (first, second, third)] == [1, 1, 1]


def test_a_restore_can_start_failures_over_and_give_up_what_was_unfinished(tmp_path):
    desk = Desk()

    def broken(config):
        save(1, by="broken")
        assert config["x"] == "runs"
        signal.pause()

    def mended(config):
        desk.note("ran", config["x"])
        for step in steps_to(2):
            save(step, by="mended")

    job = tuner(broken, over("fails", "runs"), name="named", storage_path=tmp_path).submit()
    reach(job, "failed", "running")
    until(trial_job(job, 1).checkpoints)
    cancel(job)
    assert tune.Tuner.can_restore(tmp_path / "named")
    restored = tune.Tuner.restore(tmp_path / "named", mended, resume_unfinished=False, restart_errored=True)
    again, dropped = finished(restored.submit())
    assert (history(again, "by"), history(dropped, "by")) == (["mended"] * 2, ["broken"])
    assert desk.notes("ran") == ["fails"]
    assert [result.state for result in restored.fit()] == ["succeeded"] * 2
    assert desk.notes("ran") == ["fails"]


@pytest.mark.parametrize("deleted", [False, True], ids=["kept", "deleted between runs"])
def test_a_restored_trial_gets_the_checkpoint_that_it_was_lent_or_else_keeps_its_own(cluster, deleted):
    desk = Desk()

    class Lender(TrialScheduler):
        def on_trial_result(self, trial_set, trial, result):
            if trial.config["x"] == "borrows" and result["step"] == 10:
                trial_set.exploit(trial, {"x": "has borrowed"}, trial_set.trials[0])
            return self.CONTINUE

        def choose_trial_to_run(self, trial_set):
            return trial_set.longest_paused() if trial_set.trials and trial_set.trials[0].is_finished() else None

    def trial(config):
        if config["x"] != "lends":
            desk.wait_for("saved")
            return save(step_of(tune.get_checkpoint()) + 10)
        for step in steps_to(2):
            if step == 2:
                desk.wait_for("restored")
            save(step)
        return None

    keep_one = tune.CheckpointConfig(num_to_keep=1)
    job = tuner(trial, over("lends", "borrows"), scheduler=Lender(), checkpoint_config=keep_one).submit()
    until(lambda: cluster.redis.client.exists(keys.checkpoints(trial_job(job, 0).id)))
    desk.open("saved")
    reach(job, "running", "paused")
    cancel(job)
    if deleted:
        donor = trial_job(job, 0)
        manifests.discard(open_storage(donor.status()["path"]), donor.checkpoints()[0]["id"])
    desk.open("restored")
    again = tune.Tuner.restore(job.id, trial).submit()
    borrower = finished(again)[1]
    expected = ("borrows", [10, 20]) if deleted else ("has borrowed", [10, 11])
    assert (borrower.config["x"], history(borrower, "step")) == expected
    assert sum("does not take it over" in text for text in again.status()["warnings"]) == deleted


def test_a_checkpoint_that_is_deleted_just_before_its_loan_gives_way_to_its_successor_on_record_too():
    desk = Desk()

    class Slow(TrialScheduler):
        """The donor saves again, and retention acts, between the last news of the donor and the loan."""

        def next_decision(self, trial):
            return None if trial.config["x"] == "borrows" else {}

        def on_trial_result(self, trial_set, trial, result):
            if trial.config["x"] == "borrows":
                desk.open("deciding")
                desk.wait_for("deleted")
                trial_set.exploit(trial, {"x": "has borrowed"}, trial_set.trials[0])
            return self.CONTINUE

    class Witness(tune.Callback):
        def on_checkpoint(self, **info):
            desk.open("heard")

        def on_trial_restore(self, trial, **info):
            desk.note("on record", trial.checkpoint.path)

    def trial(config):
        if config["x"] == "lends":
            save(1)
            desk.wait_for("deciding")
            return save(2)
        desk.wait_for("heard")
        return tune.report(step=step_of(tune.get_checkpoint()))

    keep_one = tune.CheckpointConfig(num_to_keep=1)
    options = {"scheduler": Slow(), "callbacks": [Witness()], "checkpoint_config": keep_one}
    job = tuner(trial, over("lends", "borrows"), **options).submit()
    until(lambda: desk.is_open("deciding"))
    assert trial_job(job, 0).wait(100) == "succeeded"
    desk.open("deleted")
    donor, borrower = finished(job)
    assert desk.notes("on record") == [donor.checkpoint.path]
    assert (borrower.metrics["step"], borrower.metrics["training_iteration"]) == (2, 3)


def test_restoring_a_sweep_that_is_still_going_follows_it_and_cannot_change_it():
    desk = Desk()
    job = tuner(lambda config: desk.wait_for("go") or config["x"], over(1, 2)).submit()
    reach(job, "running", "running")
    with pytest.raises(tune.TuneError, match="has not ended"):
        tune.Tuner.restore(job.id, resume_errored=True).submit()
    with pytest.raises(tune.TuneError, match="has not ended"):
        tune.Tuner.restore(job.id, param_space={**over(1, 2), "lr": 5}).submit()
    followed = tune.Tuner.restore(job.status()["path"]).submit()
    assert followed.id == job.id
    desk.open("go")
    assert finished(followed).get_best_result(mode="max").config == {"x": 2}


@pytest.mark.parametrize("hook", ["suggest", "on_trial_complete"])
def test_a_searcher_that_raises_fails_its_sweep_which_keeps_its_results_and_can_be_restored(hook):
    desk = Desk()

    class Brittle(Searcher):
        count = 0

        def suggest(self, trial_id):
            self.count += 1
            self.stumble("suggest", 3)
            return {"x": self.count}

        def on_trial_complete(self, trial_id, result=None, error=False):
            self.stumble("on_trial_complete", 2)

        def stumble(self, where, count):
            if (where, self.count) == (hook, count) and not desk.is_open("mended"):
                raise ArithmeticError("no more ideas")

    def trial(config):
        desk.note("ran", config["x"])
        return {"score": config["x"]}

    failing = tuner(trial, search_alg=Brittle(), num_samples=4, max_concurrent_trials=1, **BY_SCORE)
    with pytest.raises(tune.TuneError, match=r"(?s)in stumble.*ArithmeticError: no more ideas.*Tuner.restore"):
        failing.fit()
    kept = failing.get_results()
    assert [result.metrics["score"] for result in kept] == [1, 2]
    desk.open("mended")
    results = finished(tune.Tuner.restore(kept.experiment_path, trial).submit())
    assert [result.metrics["score"] for result in results] == desk.notes("ran") == [1, 2, 3, 4]


def test_a_searcher_that_cannot_be_saved_is_warned_of_and_still_outlives_its_driver():
    desk = Desk()

    class Locking(Searcher):
        count = 0

        def suggest(self, trial_id):
            self.lock, self.count = threading.Lock(), self.count + 1
            return {"x": self.count, "noise": random.random()}

    def trial(config):
        if config["x"] == 2:
            desk.wait_for("killed")
        desk.note("ran", config["x"])

    job = tuner(trial, search_alg=Locking(), num_samples=3, max_concurrent_trials=1).submit()
    reach(job, "succeeded", "running")
    os.kill(driver(job)["pid"], signal.SIGKILL)
    desk.open("killed")
    assert len({result.config["noise"] for result in finished(job)}) == 3
    assert (desk.notes("ran"), states(job)) == ([1, 2, 3], ["succeeded"] * 3)
    (warning,) = job.status()["warnings"]
    assert "searcher -> .lock is a lock" in warning


def test_a_sweep_whose_name_has_been_taken_is_found_by_its_id(tmp_path):
    first, second = (tuner(lambda config: config["x"], over(x), name="same", storage_path=tmp_path) for x in (1, 2))
    job = first.submit()
    finished(job)
    second.fit()
    found = [
        first.get_results(),
        tune.Tuner.restore(job.id).get_results(),
    ]
    assert [results[0].config["x"] for results in found] == [1, 1]
    assert tune.ExperimentAnalysis(tmp_path / "same").trials[0].config["x"] == 2


@pytest.mark.parametrize("own_list", [True, False], ids=["as stored now", "as version 0.1 stored it"])
def test_a_sweeps_id_leads_to_its_latest_restore_whichever_sweep_has_its_name(tmp_path, own_list):
    def named(trainable):
        return tuner(trainable, over(1), name="same", storage_path=tmp_path)

    def mended(job, score):
        again = tune.Tuner.restore(job.id, lambda config: {"score": score}, restart_errored=True).submit()
        finished(again)

    def score_of(sweep):
        return tune.Tuner.restore(sweep).get_results()[0].metrics["score"]

    first = named(lambda config: 1 / 0).submit()
    first.result(100, raise_on_error=False)
    mended(first, 1)
    if not own_list:
        (tmp_path / f"same/jobs/{first.id}/sweep.json").unlink(missing_ok=True)
    second = named(lambda config: 1 / 0).submit()
    second.result(100, raise_on_error=False)
    mended(second, 2)
    assert [score_of(each) for each in (first.id, second.id, tmp_path / "same")] == [1, 2, 2]
    mended(first, 3)  # It has nothing left to run, and takes the name back.
    assert [score_of(each) for each in (first.id, second.id, tmp_path / "same")] == [1, 2, 1]


def test_a_snapshot_that_does_not_load_is_warned_of_and_the_journal_is_replayed(tmp_path):
    job = tuner(lambda config: config["x"], over(1), name="damaged", storage_path=tmp_path).submit()
    finished(job)
    snapshot = tmp_path / f"damaged/jobs/{job.id}/snapshot.pkl"
    snapshot.write_bytes(snapshot.read_bytes()[:100])
    again = tune.Tuner.restore(job.id, lambda config: 1 / 0).submit()
    assert [result.metrics["_metric"] for result in finished(again)] == [1]
    (warning,) = again.status()["warnings"]
    assert f"the snapshot of {job.id} cannot be loaded" in warning


def test_a_named_sweep_that_is_run_again_with_other_settings_never_returns_the_old_results(tmp_path):
    def run(lr=1, x=(1,), **options):
        options = {"name": "again", "storage_path": tmp_path, "resume": "AUTO", "verbose": 0, **BY_SCORE, **options}
        return tune.run(lambda config: {"score": config["lr"]}, config={"lr": lr, **over(*x)}, **options)

    assert run().best_result["score"] == run().best_result["score"] == 1
    for changes, message in [
        ({"lr": 5}, "lr was 1 and is now 5. Choose a new name"),
        ({"lr": 5, "resume": True}, "lr was 1 and is now 5, but .* has no trial left to run"),
        ({"x": (1, 2)}, "change what is searched: 'x'"),
        ({"num_samples": 3, "resume": True}, "num_samples was 1 and is now 3"),
        ({"mode": "min"}, "mode was 'max' and is now 'min'"),
        ({"stop": {"score": 9}}, "stop was None"),
    ]:
        with pytest.raises(SpecError, match=message):
            run(**changes)
    assert run(lr=5, resume=False).best_result["score"] == 5
