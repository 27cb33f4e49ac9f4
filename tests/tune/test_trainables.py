"""Each kind of thing that a trial can run."""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fleet
from fleet import train, tune
from fleet.model import limits
from fleet.model.errors import SpecError
from fleet.train.torch import TorchTrainer, load_state, prepare_model, save_state
from fleet.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from fleet.tune.search.optuna import OptunaSearch
from tests.harness import log_of, script
from tests.tune.helpers import BY_SCORE, Desk, finished, history, over, reach, save, step_of, sweep, tuner

pytestmark = pytest.mark.usefixtures("cluster")


def test_a_function_may_report_return_or_yield_its_results():
    def trial(config):
        match config["x"]:
            case "reports":
                tune.report({"score": 1})
                tune.report(score=2)
                return {"score": 3}
            case "yields":
                return ({"score": score} for score in (4, 5))
            case "number":
                return 6
        return None

    reports, yields, number, silent = sweep(trial, over("reports", "yields", "number", "silent"))
    assert (history(reports, "score"), history(reports)) == ([1, 2, 3], [1, 2, 3])
    assert history(yields, "score") == [4, 5]
    assert number.metrics.items() >= {"_metric": 6, "done": True, "config": {"x": "number"}}.items()
    assert (silent.state, silent.metrics, silent.checkpoint) == ("succeeded", {}, None)


def test_a_trial_has_its_own_process_folder_context_parameters_and_resources():
    def trial(config, data):
        context = tune.get_context()
        assert Path(context.get_trial_dir()).samefile(".")
        assert not os.path.exists("mine.txt")
        with pytest.raises(fleet.FleetError, match="PlacementGroupFactory"):
            tune.get_executor()
        Path("mine.txt").write_text(str(config["x"]))
        identity = {"id": context.get_trial_id(), "name": context.get_trial_name(), "pid": os.getpid()}
        tune.report(total=sum(data), bundles=context.get_trial_resources().bundles, **identity)

    bound = tune.with_resources(tune.with_parameters(trial, data=list(range(10_000))), lambda c: {"cpu": c["x"]})
    results = sweep(bound, over(0.5, 2), trial_name_creator=lambda trial: f"named-{trial.config['x']}")
    assert len({result.metrics["pid"] for result in results}) == 2
    for result, x in zip(results, (0.5, 2), strict=True):
        expected = {"id": result.trial_id, "name": f"named-{x}", "total": 49_995_000, "bundles": [{"CPU": x}]}
        assert result.metrics.items() >= expected.items()
        fleet.get_job(result.trial_id).download(str(x))
        assert Path(f"{x}/outputs/mine.txt").read_text() == str(x)
    fleet.get_job(fleet.get_job(results[0].trial_id).status()["trial"]["sweep"]).download("all")
    assert [Path("all/outputs", result.trial_id, "mine.txt").read_text() for result in results] == ["0.5", "2"]


class Counter(tune.Trainable):
    def setup(self, config, desk):
        self.desk, self.count = desk, 0

    def step(self):
        self.count += 1
        if self.config["x"] == "crashes" and self.count == 5 and os.environ["FLEET_ATTEMPT"] == "1":
            raise RuntimeError("crash")
        self.desk.note(f"steps-{self.config['x']}", self.count)
        asks, ends = (self.config["x"] == kind and self.count == 4 for kind in ("asks", "ends"))
        return {"count": self.count, "should_checkpoint": asks, "done": ends}

    def save_checkpoint(self, checkpoint_dir):
        if self.config["x"] == "crashes":
            return {"count": self.count}
        Path(checkpoint_dir, "step").write_text(str(self.count))
        return None

    def load_checkpoint(self, checkpoint):
        self.count = checkpoint["count"] if isinstance(checkpoint, dict) else int(Path(checkpoint, "step").read_text())

    def cleanup(self):
        self.desk.note(f"cleanups-{self.config['x']}", self.count)


@pytest.mark.parametrize("at_end", [False, True])
def test_a_class_saves_and_stops_at_exactly_the_iterations_asked_and_resumes_after_a_crash(at_end):
    desk = Desk()
    results = sweep(
        tune.with_parameters(Counter, desk=desk),
        over("plain", "asks", "ends", "crashes"),
        stop={"count": 10},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=3, checkpoint_at_end=at_end),
        failure_config=tune.FailureConfig(max_failures=1),
    )
    saved = [[metrics["training_iteration"] for _, metrics in result.best_checkpoints] for result in results]
    last = [10] * at_end
    assert saved == [[3, 6, 9, *last], [3, 4, 6, 9, *last], [3, *[4] * at_end], [3, 6, 9, *last]]
    assert step_of(results[0].checkpoint) == saved[0][-1]
    every = list(range(1, 11))
    assert [history(result) for result in results] == [every, every, every[:4], every]
    assert desk.notes("steps-plain") == every
    assert desk.notes("steps-crashes") == [1, 2, 3, 4, *every[3:]]
    assert [desk.notes(f"cleanups-{result.config['x']}") for result in results] == [[10], [10], [4], [5, 10]]


def test_on_one_slot_a_paused_trial_makes_way_and_once_promoted_goes_on_from_its_checkpoint():
    desk = Desk()

    class Climber(Counter):
        def step(self):
            desk.note("order", [self.config["x"], self.count + 1])
            return {"score": self.config["x"] * super().step()["count"]}

    results = sweep(
        tune.with_resources(tune.with_parameters(Climber, desk=desk), {"licence": 1}),
        over(2, 1),
        scheduler=ASHAScheduler(max_t=4, grace_period=2, reduction_factor=2, promote=True),
        **BY_SCORE,
    )
    assert desk.notes("order") == [[2, 1], [2, 2], [1, 1], [1, 2], [2, 3], [2, 4]]
    assert [history(result, "score") for result in results] == [[2, 4, 6, 8], [1, 2]]
    assert [step_of(result.checkpoint) for result in results] == [4, 2]
    assert desk.notes("cleanups-2") == [2, 4]
    assert history(fleet.get_job(results[0].trial_id).result()) == [1, 2, 3, 4]


def distributed(config):
    import torch

    model = prepare_model(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    start = load_state(model=model, optimizer=optimizer, step=0)["step"]
    for step in range(start + 1, 100):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        metrics = {"score": config["x"] * step, "start": start, "size": train.get_context().get_world_size()}
        if config["everyone"]:
            save_state(metrics, model=model, optimizer=optimizer, step=step)
        elif train.get_context().get_world_rank() == 0:
            train.report(metrics)


def two_ranks(**config):
    scaling = train.ScalingConfig(2, placement_strategy="SPREAD")
    return TorchTrainer(distributed, train_loop_config=config, scaling_config=scaling)


@pytest.mark.parametrize("promote", [False, True])
def test_asha_halts_both_ranks_of_a_trainer_and_their_last_checkpoint_is_committed(promote):
    scheduler = ASHAScheduler(max_t=4, grace_period=2, reduction_factor=2, promote=promote)
    space = {"train_loop_config": over(2, 1)}
    best, worst = sweep(two_ranks(everyone=True), space, scheduler=scheduler, max_concurrent_trials=1, **BY_SCORE)
    assert (history(best, "score"), history(worst, "score")) == ([2, 4, 6, 8], [1, 2])
    assert history(best, "start") == [0, 0, 2 * promote, 2 * promote]
    for result, last in ((best, 4), (worst, 2)):
        assert [metrics["training_iteration"] for _, metrics in result.best_checkpoints] == list(range(1, last + 1))
        assert load_state(result.checkpoint, restore_rng=False, step=0) == {"step": last}
        assert fleet.get_job(result.trial_id).status()["failures"] == 0


def test_the_number_of_ranks_can_be_searched_and_only_rank_zero_need_report():
    space = {"scaling_config": {"num_workers": tune.grid_search([1, 2, 3])}}
    results = sweep(two_ranks(everyone=False, x=1), space, stop={"training_iteration": 3})
    assert [history(result, "size") for result in results] == [[1] * 3, [2] * 3, [3] * 3]
    assert not any("Traceback" in log_of(fleet.get_job(result.trial_id)) for result in results)


def test_a_script_gets_each_value_as_one_argument_and_all_of_them_as_json():
    awkward = ["two words; echo $(id) `id` > made", "--flag='a\"\n{lr}", "${HOME}", ""]
    script("""
        import json, os, sys
        from fleet import tune
        while True:
            tune.report(arguments=sys.argv[1:], params=json.loads(os.environ["FLEET_PARAMS"]))
    """)
    command = ["train.py", "{x}", "--lr={optimizer.lr:.2f}", "{{x}}"]
    space = {**over(*awkward), "optimizer": {"lr": 0.125001}}
    results = sweep(tune.Script(command), space, stop={"training_iteration": 2})
    assert [history(result, "arguments") for result in results] == [[[x, "--lr=0.13", "{x}"]] * 2 for x in awkward]
    assert [result.metrics["params"] for result in results] == [{**space, "x": x} for x in awkward]


def test_run_with_optuna_gives_an_analysis():
    def trial(config):
        save(1, loss=(config["x"] - 1) ** 2)
        save(2, loss=10 + config["x"])

    space = {"x": tune.uniform(0, 2), "fixed": "kept"}
    analysis = tune.run(
        trial, config=space, search_alg=OptunaSearch(seed=0), num_samples=4, metric="loss", mode="min", verbose=0
    )
    drawn = {trial.config["x"] for trial in analysis.trials}
    assert len(drawn) == len(analysis.results_df) == 4
    assert analysis.best_config == {"x": min(drawn), "fixed": "kept"}
    assert step_of(analysis.best_checkpoint) == 1
    assert {trial.status for trial in analysis.trials} == {"TERMINATED"}


def test_callbacks_hear_each_step_and_each_event_once_in_a_driver_without_torch():
    desk = Desk()

    class Listener(tune.Callback):
        def on_experiment_end(self, trials, **_):
            desk.note("end", [[trial.status for trial in trials], "torch" in sys.modules])

    def listen(hook):
        return lambda self, iteration, trial=None, **_: desk.note(
            f"trial{trial.config['x']}" if trial else "steps", hook if trial else [hook, iteration]
        )

    for hook in ("begin", "end"):
        setattr(Listener, f"on_step_{hook}", listen(hook))
    for hook in ("start", "restore", "result", "save", "recover", "complete", "error"):
        setattr(Listener, f"on_trial_{hook}", listen(hook))

    def trial(config):
        if config["x"] and not tune.get_checkpoint():
            save(1)
        if config["x"] >= int(os.environ["FLEET_ATTEMPT"]):
            raise ValueError

    tuner(trial, over(0, 1, 2), callbacks=[Listener()], failure_config=tune.FailureConfig(1)).fit()
    steps = desk.notes("steps")
    assert steps == [[hook, step] for step in range(len(steps) // 2) for hook in ("begin", "end")]
    again = ["start", "result", "save", "recover", "start", "restore"]
    assert [desk.notes(f"trial{x}") for x in range(3)] == [
        ["start", "complete"],
        [*again, "complete"],
        [*again, "error"],
    ]
    assert desk.notes("end") == [[["TERMINATED", "TERMINATED", "ERROR"], False]]


@pytest.mark.parametrize("synch", [False, True])
def test_the_worst_of_a_population_takes_over_the_one_checkpoint_that_the_best_keeps(synch):
    desk = Desk()

    def trial(config):
        if config["x"] == 1:
            desk.wait_for("the best has stored its checkpoint")
        total = step_of(tune.get_checkpoint())
        while True:
            total += config["x"]
            save(total, score=total, params=json.loads(os.environ["FLEET_PARAMS"]))

    scheduler = PopulationBasedTraining(
        "training_iteration", perturbation_interval=2, custom_explore_fn=lambda c: {"x": c["x"] + 1}, synch=synch
    )
    job = tuner(
        tune.with_resources(trial, {"licence": 1}),
        over(100, 1),
        scheduler=scheduler,
        stop={"training_iteration": 4},
        checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
        **BY_SCORE,
    ).submit()
    reach(job, "paused" if synch else "queued", "running")
    desk.open("the best has stored its checkpoint")
    best, worst = finished(job)
    assert history(best, "score") == [100, 200, 300, 400]
    assert history(worst, "score") == [1, 2, 301, 402], log_of(job)
    assert worst.config == worst.metrics["params"] == {"x": 101}
    kept = [{step_of(checkpoint) for checkpoint, _ in result.best_checkpoints} for result in (best, worst)]
    assert (kept[0] - {200}, kept[1]) == ({400}, {402})  # One that is lent stays if its owner ends first.


def test_a_thread_may_report_a_trials_results_and_be_stopped_while_a_monitor_only_logs():
    def trial(config):
        def work():
            for step in range(1, 9):
                save(step, score=step)

        def in_child():
            tune.report(score=100)

        with ThreadPoolExecutor(1) as pool:
            pool.submit(tune.report, temperature=70).result()
            child = multiprocessing.get_context("fork").Process(target=in_child)
            child.start()
            child.join()
            pool.submit(work).result()

    job = tuner(trial, stop={"training_iteration": 3}, metric="score", mode="max").submit()
    (result,) = finished(job)
    assert (history(result, "score"), step_of(result.checkpoint)) == ([1, 2, 3], 3)
    assert log_of(job).count("the sweep does not see it") == 1


def test_without_a_metric_a_threads_reports_are_results_until_the_function_reports_for_itself():
    def trial(config):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(tune.report, by="thread").result()
            tune.report(by="function")
            pool.submit(tune.report, by="monitor").result()

    assert history(sweep(trial)[0], "by") == ["thread", "function"]


def test_parameters_are_not_held_to_the_limit_of_a_function(monkeypatch):
    monkeypatch.setattr(limits, "FUNCTION_BYTES", limits.MIB)
    data = bytes(2 * limits.MIB)
    with pytest.raises(SpecError, match="over the limit"):
        tuner(lambda config: len(data)).submit()
    (result,) = sweep(tune.with_parameters(lambda config, data: len(data), data=data))
    assert result.metrics["_metric"] == len(data)
