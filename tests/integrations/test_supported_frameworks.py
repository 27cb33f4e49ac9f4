"""A framework outside its range is refused, with the range, before it can train or resume wrongly."""

import subprocess
import sys

import pytest

FIT = """
from fleet import train
from tests.integrations.test_lightning import QUIET, build, lightning
def fit(pl):
    pl.Trainer(max_steps=1, callbacks=[lightning.FleetTrainReportCallback()], **QUIET).fit(*build(pl))
for name in ("lightning.pytorch", "pytorch_lightning"):
    with train.Session(lambda: fit(sys.modules[name])) as session:
        session.run()
    print("trained with", name)
"""


def run_with(versions, code, pytestconfig):
    claims = "".join(f"import {name}; {name}.__version__ = {version!r}\n" for name, version in versions.items())
    source = f"import sys; sys.path.append({str(pytestconfig.rootpath)!r})\n{claims}{code}"
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("versions", "module", "words"),
    [
        ({"transformers": "4.46.3"}, "huggingface.transformers", "has transformers 4.46.3"),
        ({"lightning.pytorch": "2.99.0", "pytorch_lightning": "2.99.0"}, "lightning", "has lightning 2.99.0"),
    ],
)
def test_the_integration_does_not_import(versions, module, words, pytestconfig):
    done = run_with(versions, f"import fleet.train.{module}", pytestconfig)
    assert done.returncode == 1
    assert words in done.stderr


def test_of_lightnings_two_packages_only_the_one_that_trains_must_be_in_range(pytestconfig):
    done = run_with({"pytorch_lightning": "2.3.3"}, FIT, pytestconfig)
    assert done.stdout.splitlines() == ["trained with lightning.pytorch"], done.stderr
    assert "has pytorch-lightning 2.3.3" in done.stderr
