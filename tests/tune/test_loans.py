"""A checkpoint that PBT has lent is kept until its borrower can do without it."""

import pytest

from fleet.tune import CheckpointConfig
from fleet.tune.schedulers import PopulationBasedTraining
from tests.tune.bench import Bench, xs


def population():
    """Two trials that take turns on one node, and each keep one checkpoint. The second takes over from the first."""
    scheduler = PopulationBasedTraining(
        "training_iteration", perturbation_interval=3, custom_explore_fn=lambda config: {"x": 1}, synch=True, seed=0
    )
    return Bench(xs(2, 1), length=8, scheduler=scheduler, run={"checkpoint_config": CheckpointConfig(num_to_keep=1)})


@pytest.mark.parametrize("turns", range(2, 30, 2))
def test_wherever_a_sweep_is_cancelled_and_restored_no_trial_skips_an_iteration(turns):
    bench = population()
    bench.turn(turns)
    bench.cancel().restore().run()
    assert [sorted(set(bench.reported[number])) for number in (0, 1)] == [list(range(1, 9))] * 2
    assert not bench.sweep.warnings


def test_a_loan_ends_once_its_borrower_has_saved():
    bench = population()
    bench.run(until=lambda: bench.sweep.needs)
    (lent,) = bench.sweep.needs
    assert lent in bench.trials[1].checkpoint.path
    bench.run(until=lambda: not bench.sweep.needs)
    assert bench.reported[1][-1] in (4, 5)
    bench.run()
    assert lent not in [checkpoint.id for checkpoint in bench.job(0).checkpoints]


def test_a_trial_whose_borrowed_checkpoint_is_deleted_between_runs_goes_on_as_it_was():
    bench = population()
    bench.run(until=lambda: bench.sweep.needs)
    lent = bench.trials[1].checkpoint.path
    bench.cancel()
    bench.job(0).checkpoints = [each for each in bench.job(0).checkpoints if each.path != lent]
    bench.restore().run(until=lambda: any("does not take it over" in text for text in bench.said))
    assert bench.trials[1].checkpoint.path.startswith(bench.trials[1].path)
    assert bench.replayed().state.trial_set.trials[1].checkpoint.path == bench.trials[1].checkpoint.path
    assert sorted(set(bench.run().reported[1])) == list(range(1, 9))


def test_an_exploit_does_not_happen_if_the_donors_checkpoint_is_gone():
    bench = population()
    bench.reserve = lambda path: None
    bench.run()
    assert bench.reported[1] == list(range(1, 9))
    assert not any("takes over" in text for text in bench.said)
    assert any("does not take it over" in text for text in bench.said)
