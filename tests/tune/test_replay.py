"""Drivers that are lost, sweeps that are restored, and all of it at random. For many new scenarios:

pytest tests/tune/test_replay.py tests/core/test_simulation.py --hypothesis-profile=long
"""

import math
import os
import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fleet import tune
from fleet.tune import FailureConfig, TuneConfig
from fleet.tune.schedulers import (
    ASHAScheduler,
    HyperBandScheduler,
    MedianStoppingRule,
    PopulationBasedTraining,
    TrialScheduler,
)
from fleet.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Repeater, Searcher
from fleet.tune.search.wrapper import Wrapper
from fleet.tune.stopper import MaximumIterationStopper
from tests.tune.bench import Bench, Listed, level, xs

_LONG = settings.get_current_profile_name() == "long"


@pytest.fixture(autouse=True)
def _isolated():
    """These need no folder and no fleet."""


class Unrepeatable(Searcher):
    def suggest(self, trial_id):
        return {"x": int.from_bytes(os.urandom(4))}


class Counted(Wrapper):
    def __init__(self, searcher):
        super().__init__(searcher)
        self.completions, self.declined = Counter(), set()

    def total_trials(self, num_samples):
        return self.searcher.total_trials(num_samples)

    def suggest(self, trial_id):
        suggestion = self.searcher.suggest(trial_id)
        (self.declined.discard if isinstance(suggestion, dict) else self.declined.add)(trial_id)
        return suggestion

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.completions[trial_id] += 1
        self.searcher.on_trial_complete(trial_id, result, error)

    def on_pause(self, trial_id):
        self.searcher.on_pause(trial_id)

    def on_unpause(self, trial_id):
        self.searcher.on_unpause(trial_id)


class Meddler(TrialScheduler):
    """Pauses and stops any trial at any result, whatever state it is in."""

    def __init__(self):
        self.rng, self.left = random.Random(0), 12

    def on_trial_result(self, tune_controller, trial, result):
        self.left -= 1
        if self.left > 0:
            other = self.rng.choice(tune_controller.get_trials())
            (tune_controller.pause_trial if self.rng.random() < 0.8 else tune_controller.stop_trial)(other)
        return self.CONTINUE

    def choose_trial_to_run(self, tune_controller):
        return tune_controller.longest_paused()


def state_of(policy):
    state = policy.state
    own = {name: value for name, value in vars(state).items() if name not in ("algorithms", "trial_set")}
    scheduler = state.algorithms.scheduler
    plain = {k: v.getstate() if isinstance(v, random.Random) else v for k, v in vars(scheduler).items()}
    plain.pop("_mutations", None)
    trials = [vars(trial) for trial in state.trial_set.trials]
    return repr(_ordered([own, trials, state.trial_set.searching, plain]))


def _ordered(value):
    """Equal sets need not list their members alike."""
    if isinstance(value, set):
        return sorted(value)
    if isinstance(value, list):
        return list(map(_ordered, value))
    if isinstance(value, dict) or hasattr(value, "__dataclass_fields__"):
        return {key: _ordered(item) for key, item in (value if isinstance(value, dict) else vars(value)).items()}
    return value


def decisions(bench):
    steps = [row for row in bench.journal if row["kind"] == "step"]
    return [command for row in steps for commands in row["tape"].values() for command in commands]


@pytest.mark.parametrize("from_snapshot", [False, True], ids=["from nothing", "from a snapshot"])
@pytest.mark.parametrize("promote", [False, True], ids=["stopping", "promoting"])
def test_a_sweep_that_loses_its_driver_decides_as_an_undisturbed_one_does(promote, from_snapshot):
    def sweep():
        searcher = BasicVariantGenerator(random_state=1)
        scheduler = ASHAScheduler(max_t=8, reduction_factor=2, promote=promote)
        return Bench({"x": tune.uniform(0, 1)}, length=8, num_samples=8, search_alg=searcher, scheduler=scheduler)

    disturbed = sweep()
    while not disturbed.ended:
        snapshot = disturbed.snapshot() if from_snapshot else None
        disturbed.turn(5)
        disturbed.replace_driver(snapshot)
        assert not disturbed.policy.diverged
    assert decisions(disturbed) == decisions(sweep().run())


def test_a_replay_follows_the_tape_whatever_the_searcher_says_this_time():
    bench = Bench(search_alg=Unrepeatable(), num_samples=5)
    bench.run(until=lambda: len(bench.trials) == 3)
    before = state_of(bench.policy)
    bench.replace_driver()
    assert bench.policy.diverged
    assert state_of(bench.policy) == before
    assert bench.run().statuses == ["TERMINATED"] * 5


def test_a_replay_calls_no_callback():
    class Counting(tune.Callback):
        steps = 0

        def on_step_begin(self, **info):
            self.steps += 1

    bench = Bench(xs(1, 2), run={"callbacks": [callback := Counting()]}).run()
    assert bench.replayed().state.steps == callback.steps


@pytest.mark.parametrize("from_snapshot", [False, True], ids=["from nothing", "from a snapshot"])
def test_a_restored_sweep_goes_on_through_nested_searchers_and_repeats_no_config(from_snapshot):
    searcher = ConcurrencyLimiter(Repeater(BasicVariantGenerator(), repeat=3), 2)
    bench = Bench(xs(1, 2, 3), slots=2, search_alg=searcher, num_samples=3)
    bench.run(until=lambda: len(bench.trials) == 4)
    before, snapshot = [trial.trial_id for trial in bench.trials], bench.snapshot()
    bench.cancel().restore(snapshot=snapshot if from_snapshot else None)
    assert [trial.trial_id for trial in bench.trials] == before
    assert len(bench.searcher.live_trials) == 2
    tried = [(trial.config["x"], trial.config["__trial_index__"]) for trial in bench.run().trials]
    assert tried == [(x, index) for x in (1, 2, 3) for index in range(3)]


def interrupted():
    """One trial has finished, one has failed at its third iteration, one is halfway, and one has not begun."""
    space = {**xs(0, 1, 2, 3), "fixed": False}
    bench = Bench(
        space, length=4, curve=lambda c, at: None if (c["x"], at, c["fixed"]) == (1, 3, False) else level(c, at)
    )
    bench.run(until=lambda: bench.reported[2] == [1, 2])
    return bench.cancel(), space


def test_a_restore_keeps_what_has_ended_and_continues_the_rest_from_its_checkpoints():
    bench, _ = interrupted()
    bench.restore().step()
    assert bench.statuses == ["TERMINATED", "ERROR", "PENDING", "PENDING"]
    assert bench.reached == [4, 2, 2, 0]
    assert bench.run().starts[3:] == [(2, 2), (3, 0)]
    assert [trial.state for trial in bench.table().trials.values()] == ["succeeded", "failed", "succeeded", "succeeded"]


@pytest.mark.parametrize(("errored", "start"), [("resume", 2), ("restart", 0)])
def test_failed_trials_are_rerun_on_request_with_a_corrected_config(errored, start):
    bench, space = interrupted()
    bench.restore({**space, "fixed": True}, errored=errored).run()
    assert (1, start) in bench.starts[3:]
    assert bench.statuses == ["TERMINATED"] * 4
    assert [trial.config["fixed"] for trial in bench.trials] == [False, True, True, True]
    assert [len(trial.history) for trial in bench.table().trials.values()] == [4] * 4


def test_trials_that_a_restore_leaves_unfinished_keep_the_config_that_they_ran_with():
    bench, space = interrupted()
    bench.restore({**space, "fixed": True}, errored="resume", resume_unfinished=False).run()
    assert bench.reached == [4, 4, 2, 0]
    assert [trial.config["fixed"] for trial in bench.table().trials.values()] == [False, True, False, False]


@pytest.mark.parametrize("samples", [2, 5])
def test_a_driver_that_hears_of_its_sweeps_cancel_gives_up_no_trial_and_makes_none(samples):
    bench = Bench({"x": 1}, num_samples=samples, max_pending_trials=1)
    bench.turn(2)
    bench.core.ask(bench.sweep, "cancel")
    bench.play(*bench.running())
    bench.drive(heed=False)
    assert len(bench.trials) == 2
    assert bench.run().restore().run().reached == [3] * samples


def test_a_restore_with_a_new_searcher_tells_it_the_results_of_what_it_would_have_suggested():
    bench = Bench(search_alg=Listed({"x": 1}, {"x": 2}), num_samples=-1)
    bench.run(until=lambda: bench.reported[1])
    searcher = Listed({"x": 1}, {"x": 8}, {"x": 9})
    bench.cancel().restore(tuning=TuneConfig("max", "score", searcher, num_samples=-1)).run()
    assert sorted(bench.searcher.completions) == [(0, 1, False), (1, None, True), (2, 9, False)]
    assert bench.policy.state.searcher_lacks_history


def test_a_restore_with_more_samples_takes_a_finished_sweep_further():
    bench = Bench({"x": tune.uniform(0, 1)}, num_samples=2).run()
    bench.restore(tuning=TuneConfig("max", "score", num_samples=4)).run()
    assert bench.reached == [3] * 4


@pytest.mark.parametrize(("before", "after"), [(1, 16), (16, 1)])
def test_a_restore_with_other_limits_loses_no_trial_and_skips_no_config(before, after):
    bench = Bench(xs(*range(6)), max_pending_trials=before)
    bench.run(until=lambda: bench.reported[2])
    bench.cancel().restore(tuning=TuneConfig("max", "score", max_pending_trials=after)).run()
    assert [trial.config["x"] for trial in bench.trials] == list(range(6))
    assert bench.reported == {number: [1, 2, 3] for number in range(6)}


@pytest.mark.parametrize("stop", [{"training_iteration": 4}, MaximumIterationStopper(4)], ids=["threshold", "stopper"])
@pytest.mark.parametrize("heard_first", ["stop", "loss"])
def test_a_stopped_trial_that_loses_its_last_checkpoint_with_its_node_runs_to_that_iteration_again(stop, heard_first):
    bench = Bench(xs(1), length=9, run={"stop": stop})
    bench.run(until=lambda: bench.reported[0] == [1, 2])
    bench.saves = False
    bench.run(until=lambda: 4 in bench.reported[0])
    bench.drive()
    if heard_first == "stop":
        bench.deliver()
    bench.core.lose("slot0")
    bench.core.node("slot0", cpus=1, incarnation="again")
    bench.saves = True
    bench.deliver()
    bench.replace_driver()
    (shown,) = bench.run().table().trials.values()
    assert (bench.reported[0], bench.starts) == ([1, 2, 3, 4, 3, 4], [(0, 0), (0, 2)])
    assert (shown.state, [result["training_iteration"] for result in shown.history]) == ("succeeded", [1, 2, 3, 4])
    assert (bench.job(0).checkpoints[-1].attempt, bench.job(0).checkpoints[-1].index) == (2, 2)


def pbt(**options):
    mutations = {"x": [0, 1, 2, 3]}
    return PopulationBasedTraining(perturbation_interval=2, hyperparam_mutations=mutations, seed=0, **options)


SCHEDULERS = {
    "fifo": lambda: None,
    "asha": lambda: ASHAScheduler(max_t=4, reduction_factor=2, brackets=2),
    "promote": lambda: ASHAScheduler(max_t=8, reduction_factor=2, promote=True),
    "hyperband": lambda: HyperBandScheduler(max_t=4, reduction_factor=2),
    "median": lambda: MedianStoppingRule(grace_period=1, min_samples_required=1),
    "soft median": lambda: MedianStoppingRule(
        grace_period=1, min_samples_required=2, min_time_slice=1, hard_stop=False
    ),
    "pbt": pbt,
    "synch pbt": lambda: pbt(synch=True),
    "meddler": Meddler,
}
SEARCHERS = {
    "random": lambda: BasicVariantGenerator(random_state=0),
    "limited": lambda: ConcurrencyLimiter(BasicVariantGenerator(random_state=0), 2),
    "batches": lambda: ConcurrencyLimiter(BasicVariantGenerator(random_state=0), 2, batch=True),
    "repeats": lambda: Repeater(ConcurrencyLimiter(BasicVariantGenerator(random_state=0), 1), 2),
    "hesitant": lambda: Listed(None, {"x": 3}, {"x": 0}, None, None, {"x": 2}, {"x": 1}),
    "urandom": Unrepeatable,
}
CURVES = {
    "level": level,
    "rising": lambda config, at: {"score": config["x"] % 4 * at},
    "falling": lambda config, at: {"score": config["x"] % 4 - 10 * at},
    "unrankable": lambda config, at: {"score": [1, math.nan, None, "text", math.inf][(config["x"] + at) % 5]},
}
MOVES = [
    *["turn"] * 8, *["play", "drive", "deliver"] * 3, "play late", "drive late", "crash", "lose node", "pause",
    "resume", "cancel", "pause sweep", "resume sweep", "snapshot", "lose driver", "cancel sweep", "restore", "renew",
]  # fmt: skip


class Storm:
    def __init__(self, bench, searcher):
        self.bench, self.core, self.searcher, self.snapshot = bench, bench.core, searcher, None
        self.resumed = 0
        """A trial that its user resumes runs whatever the limits are."""

    def make(self, move, pick):
        bench, core = self.bench, self.core
        running, jobs = bench.running(), [job for job in core.state.jobs.values() if job.wanted.trial]
        launched = len(bench.jobs)
        match move.split():
            case ["turn"]:
                bench.turn()
            case ["deliver"]:
                bench.deliver()
            case ["drive", *late]:
                bench.drive(heed=not late)
            case ["play", *late] if running:
                bench.play(running[pick % len(running)], heed=not late)
            case ["crash"] if running:
                core.crash(running[pick % len(running)].job)
            case ["lose", "node"] if running:
                core.lose(name := running[pick % len(running)].attempt.ranks[0].node)
                core.node(name, cpus=1, incarnation=f"{name}.{len(core.log)}")
            case ["pause" | "resume" | "cancel" as action] if jobs:
                self.resumed += action == "resume"
                core.ask(jobs[pick % len(jobs)], action)
            case [action, "sweep"]:
                core.ask(bench.sweep, action)
            case ["snapshot"]:
                self.snapshot = bench.snapshot()
            case ["lose", "driver"]:
                self.replay(self.snapshot if pick % 2 else None)
            case ["restore"]:
                bench.cancel().restore(snapshot=self.snapshot, errored=[None, "resume", "restart"][pick % 3])
            case ["renew"]:
                algorithms = Counted(SEARCHERS[self.searcher]()), list(SCHEDULERS.values())[pick]()
                tuning = replace(bench.definition.tune_config, search_alg=algorithms[0], scheduler=algorithms[1])
                bench.cancel().restore(tuning=replace(tuning, max_pending_trials=pick % 3 + 1))
                self.snapshot = None
        self.check_limits(launching=len(bench.jobs) > launched)
        if bench.is_settled:
            assert all(process.attempt.order.stop for process in bench.running() if process.waiting)

    def replay(self, snapshot):
        before = state_of(self.bench.policy)
        self.bench.replace_driver(snapshot)
        assert state_of(self.bench.policy) == before
        assert not self.bench.policy.diverged or self.searcher == "urandom" or self.bench.definition.renewed_after

    def check_limits(self, *, launching):
        bench, tuning = self.bench, self.bench.definition.tune_config
        running = [process for process in bench.running() if not process.job.paused]
        assert len(running) <= (tuning.max_concurrent_trials or math.inf) + self.resumed
        assert len(bench.trials) <= tuning.num_samples
        if launching and tuning.max_pending_trials:
            pending = [t for t in bench.policy.state.active.values() if t.status == "PENDING" and not t._held]
            assert len(pending) <= tuning.max_pending_trials

    def calm(self):
        """The user lets everything go on."""
        bench = self.bench
        bench.deliver()
        for job in list(self.core.state.jobs.values()):
            self.resumed += job.paused
            self.core.ask(job, "resume")
        if bench.sweep.outcome == "cancelled":
            bench.run().restore(snapshot=self.snapshot)
        bench.run(until=lambda: self.check_limits(launching=False))


@pytest.mark.timeout(0 if _LONG else 240)
@settings(
    max_examples=3000 if _LONG else 100,
    derandomize=not _LONG,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    scheduler=st.sampled_from(list(SCHEDULERS)),
    searcher=st.sampled_from(list(SEARCHERS)),
    curve=st.sampled_from(list(CURVES)),
    limits=st.fixed_dictionaries(
        {
            "slots": st.integers(1, 3),
            "num_samples": st.sampled_from([5, 1, 3, 7]),
            "max_concurrent_trials": st.sampled_from([None, 1, 2]),
            "max_pending_trials": st.sampled_from([None, 1, 3]),
        }
    ),
    retries=st.integers(0, 1),
    moves=st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 8)), min_size=20, max_size=80),
)
def test_any_sweep_ends_in_good_order_whatever_befalls_it(scheduler, searcher, curve, limits, retries, moves):
    algorithms = {"scheduler": SCHEDULERS[scheduler](), "search_alg": Counted(SEARCHERS[searcher]())}
    run = {"failure_config": FailureConfig(retries)}
    bench = Bench({"x": tune.randint(0, 4)}, length=5, curve=CURVES[curve], run=run, **algorithms, **limits)
    storm = Storm(bench, searcher)
    for move, pick in moves:
        storm.make(move, pick)
    storm.calm()

    assert bench.sweep.state == "succeeded"
    assert not bench.core.state.jobs
    assert not any(any(node.used.values()) or node.tasks for node in bench.core.state.nodes.values())
    assert len(bench.trials) == limits["num_samples"] or searcher == "hesitant"
    # A searcher that a restore brought in is not told the end of an earlier trial for which it had no suggestion.
    untold = bench.searcher.declined if bench.searcher.adaptive else set()
    assert bench.searcher.completions == {trial.trial_id: 1 for trial in bench.trials if trial.trial_id not in untold}
    if scheduler == "fifo" and all(move not in ("cancel", "crash", "renew") for move, _ in moves):
        assert set(bench.reached) == {5}
    storm.replay(storm.snapshot)
    storm.replay(None)
    for trial, shown in zip(bench.trials, bench.table().trials.values(), strict=True):
        assert (shown.id, shown.job, shown.path, shown.config) == (
            trial.trial_id,
            trial.job_id,
            trial.path,
            trial.config,
        )
        assert shown.state in {"TERMINATED": ("succeeded", "cancelled"), "ERROR": ("failed",)}[trial.status]
        assert trial._cut_short or not shown.stopped  # A stop can come too late, which only the table knows.
        assert shown.last.get("training_iteration") == trial.last_result.get("training_iteration")
