"""Jobs are compared side by side, and their logs are searched."""

import json
import re

import pytest

import fleet
from fleet.model.errors import SpecError
from tests.harness import Gate, cli, script, start, until

PROGRAM = """
    import json, os
    from fleet import train
    lr = json.loads(os.environ["FLEET_PARAMS"])["lr"]
    train.report({"loss": 9})
    train.report({"loss": lr, **({"val": {"acc": float("nan")}} if lr > 0.1 else {})})
"""


def test_a_comparison_has_the_settings_that_differ_and_every_metrics_last_value(cluster):
    first = fleet.submit(script(PROGRAM), params={"lr": 0.1, "same": 1, "kind": "1"})
    second = fleet.rerun(first, ["a b"], params={"lr": 0.1000001, "same": 1.0, "kind": 1}, tags={"k": "\x1b[2Jv"})
    first.wait(100), second.wait(100)

    compared = json.loads(cli("compare", first.id, second.id, "--json").stdout)
    assert [job["id"] for job in compared["jobs"]] == [first.id, second.id]
    assert compared["settings"] == {
        "command": ["python train.py", "python train.py 'a b'"],
        "params.kind": ["1", 1],
        "params.lr": [0.1, 0.1000001],
        "tags.k": [None, "\x1b[2Jv"],
    }
    assert compared["metrics"] == {"loss": [0.1, 0.1000001], "val/acc": [None, "NaN"]}
    rows = [line.split() for line in cli("compare", first.id, second.id).stdout.splitlines()]
    for row in (["params.lr", "0.1", "0.1000001"], ["params.kind", '"1"', "1"], ["tags.k", "-", "v"]):
        assert row in rows
    with pytest.raises(SpecError, match="give 2 to 50 jobs"):
        fleet.compare(first)


def test_a_log_is_searched_for_plain_text_before_its_tail_is_taken_and_while_it_is_followed(cluster):
    job = start("""
        print("a.* 1", "abc", "\\x1b[31ma\\x1b[0m.* 2", "a.* 3", "other", sep="\\n", flush=True)
        wait_for("end")
        print("other", "a.* 4", sep="\\n")
    """)
    until(lambda: list(job.logs(grep="other")))
    followed = job.logs(follow=True, tail=2, grep="a.*")
    assert [next(followed), next(followed)] == ["[rank 0] a.* 2", "[rank 0] a.* 3"]
    Gate.open("end")
    assert list(followed) == ["[rank 0] a.* 4"]

    shown = cli("logs", job.id, "--grep", "a.*", "--timestamps", "--rank", 0).stdout
    assert re.findall(r"(?m)^\d{4}-\d\d-\d\dT[\d:]{8}\.\d{3}[-+]\d\d:\d\d \[rank 0\] a\.\* (\d)$", shown) == list(
        "1234"
    )
    assert list(job.logs(grep="a.*", tail=0)) == list(job.logs(grep="A.*")) == []
