"""The manual's programs, and the examples."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.usefixtures("cluster")


def test_each_program_in_the_manual_runs_and_finds_what_it_should():
    ran = []
    for source in re.findall(r"```python\n(.*?)```", (ROOT / "docs/tune.md").read_text(), re.DOTALL):
        exec(source, names := {"__name__": "__main__"})
        assert not names["results"].errors
        ran.append(names)
    function, descent, reused, trainer, bundles = ran
    assert function["best"].metrics["loss"] == min(result.metrics["loss"] for result in function["results"])
    assert descent["trained"].x == pytest.approx(10 * 0.8**9)
    assert [r.metrics["total"] / r.config["scale"] for r in reused["results"]] == pytest.approx([499_500] * 8)
    assert [r.metrics["rate"] / r.config["train_loop_config"]["lr"] for r in trainer["results"]] == [1, 2]
    assert bundles["results"][0].metrics["total"] == 285


def test_the_population_example_raises_its_learning_rate(capsys):
    runpy.run_path(str(ROOT / "examples/tune_population.py"), run_name="__main__")
    assert float(re.search(r"ending with lr=(\S+)", capsys.readouterr().out)[1]) > 3e-3
