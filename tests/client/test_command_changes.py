"""How a named run's refusal describes a change of command."""

import pytest

from fleet.model.run_inputs import RunInputs, Submission, setting_changes


def submission(arguments):
    return Submission({"command": ["python", "train.py", *arguments.split()], "params": {}, "env": {}}, RunInputs())


@pytest.mark.parametrize(
    ("arguments", "change"),
    [
        ("--lr 2 --steps=9 --amp", "had `--lr 1`, and now has `--lr 2`"),
        ("--lr 1 --steps=90 --amp", "had `--steps=9`, and now has `--steps=90`"),
        ("--lr 1 --steps=9 --amp --seed 3", "now has `--seed 3`"),
        ("--steps=9 --amp", "no longer has `--lr 1`"),
    ],
)
def test_only_the_words_that_differ_are_shown(arguments, change):
    assert setting_changes(submission("--lr 1 --steps=9 --amp"), submission(arguments)) == [f"the command {change}"]
