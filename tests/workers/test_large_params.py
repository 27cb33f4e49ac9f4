"""Params of any size that a spec may have reach a job. What Linux could not pass to a program is refused."""

import json

import pytest

import fleet
from fleet.model import features, limits
from fleet.model.errors import SpecError
from fleet.model.spec import parse_spec
from fleet.tune import script
from tests.harness.jobs import log_of, reported, run

LARGEST = limits.ARGUMENT_BYTES - len('FLEET_PARAMS={"text": ""}')
"""The longest text that fits in the variable."""
READ = """
import subprocess
from fleet.launch import get_experiment

given = json.loads(Path(os.environ["FLEET_PARAMS_FILE"]).read_text())
assert get_experiment().hparams == given
subprocess.run(["true"], check=True)
train.report({"length": len(given["text"]), "in_variable": os.environ["FLEET_PARAMS"] == json.dumps(given)})
"""


@pytest.mark.parametrize(("length", "fork"), [(1, "1"), (LARGEST, "0"), (LARGEST + 1, "0"), (500_000, "1")])
def test_params_are_in_a_file_and_in_the_variable_whenever_they_fit(cluster, length, fork):
    job = run(READ, params={"text": "x" * length}, env={"FLEET_FORK": fork})
    assert reported(job) == [{"length": length, "in_variable": length <= LARGEST}]
    assert ("FLEET_PARAMS cannot hold" in log_of(job)) == (length > LARGEST)


def test_a_script_that_reads_only_the_variable_fails_with_the_cause(cluster):
    job = run('json.loads(os.environ.get("FLEET_PARAMS") or "{}")', "failed", params={"text": "x" * 200_000})
    assert "read them from the file that FLEET_PARAMS_FILE names" in job.status()["error"]["message"]


def test_a_program_that_is_not_python_starts_with_large_params(cluster):
    given = {"classes": [f"class número {n}" for n in range(10_000)]}
    job = fleet.submit(["sh", "-c", 'wc -c < "$FLEET_PARAMS_FILE"'], params=given)
    assert job.wait(90) == "succeeded"
    assert str(len(json.dumps(given))) in log_of(job)


def test_only_params_that_do_not_fit_need_an_upgraded_node():
    needs = [features.required(parse_spec({"command": "a", "params": {"text": "x" * n}})) for n in (LARGEST, 200_000)]
    assert needs == [set(), {features.PARAMS_FILE}]


def test_a_variable_or_an_argument_that_linux_would_refuse_is_refused_by_name():
    large = "é" * 70_000
    for name, keys in {
        "env.TEXT": {"env": {"TEXT": large}},
        "command.1": {"command": ["echo", large]},
        "resume_args.0": {"resume_args": [large]},
    }.items():
        with pytest.raises(SpecError, match=f"{name} is over Linux's limit of 128 KiB"):
            parse_spec({"command": "a", **keys})
    with pytest.raises(SpecError, match="longer than Linux's 128 KiB"):
        script.fill(["echo", "{text},{text}"], {"text": "x" * 70_000})
