"""A worker of the first release reads today's plans, and takes them to mean the same."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from fleet.model import codec, commands, features
from fleet.model.attempts import Attempt, Rank, RankStatus
from fleet.model.jobs import Plan
from fleet.model.spec import Function, JobSpec, Submitter, Sweep, Trial
from fleet.store.redis import leader_state

WHEEL = Path(__file__).parent / "v1/fleet_train-0.1.0-py3-none-any.whl"
READ = """
import sys
from fleet.model import codec, state, version
assert version.VERSION == "0.1.0"
print(codec.decode(state.Plan, sys.stdin.buffer.read()).spec.model_dump_json())
"""
REWRITE = """
import sys
from fleet.model import codec, state
sys.stdout.buffer.write(codec.encode(codec.decode(state.Attempt, sys.stdin.buffer.read())))
"""


def run_release(program, stored):
    environment = {**os.environ, "PYTHONPATH": str(WHEEL)}
    return subprocess.check_output([sys.executable, "-P", "-c", program], input=stored, env=environment)


def as_the_release_reads(spec):
    plan = Plan("job", spec, "/s", "/s", "/s/job", Attempt(1, "token", "gang", [Rank("a", {}, [])], 0.0), {"a": "a"})
    stored = leader_state._writes(commands.Decision(0.0, "", writes=[commands.OpenAttempt(plan)]))[0][-1]
    return json.loads(run_release(READ, stored))


def test_every_key_and_default_that_the_release_lacks_is_listed_as_a_feature():
    digest = "0" * 64
    spec = JobSpec(
        function=Function(blob=digest, python="3"),
        submitter=Submitter(python="python", environment_file="file"),
        sweep=Sweep(blob=digest, python="3"),
        trial=Trial(sweep="s", id="t", name="t"),
    )
    newer = {
        **dict.fromkeys(features.NEWER_KEYS, True),
        "sweep": {"section"},
        "tags": True,
    }  # Admission moves the tags.
    assert as_the_release_reads(spec) == spec.model_dump(mode="json", exclude=newer)


def test_each_status_of_a_rank_means_the_same_after_the_release_has_read_and_written_it():
    ranks = [Rank("a", {}, []) for _ in RankStatus]
    for rank, status in zip(ranks, RankStatus, strict=True):
        rank.move_to(status)
    stored = codec.encode(Attempt(1, "token", "gang", ranks, 0.0))
    rewritten = run_release(REWRITE, stored)
    assert json.loads(rewritten)["ranks"] == json.loads(stored)["ranks"]
    assert [rank.status for rank in codec.decode(Attempt, rewritten).ranks] == list(RankStatus)


def test_a_newer_key_that_is_at_its_default_does_not_reach_the_release(monkeypatch):
    class Newer(JobSpec):
        image: str | None = None

    @dataclass
    class NewerPlan(Plan):
        spec: Newer

    adapter = codec._adapter(NewerPlan)
    monkeypatch.setattr(codec, "_adapter", lambda _: adapter)
    monkeypatch.setitem(globals(), "Plan", NewerPlan)
    assert as_the_release_reads(Newer(command=["train"], workers=3))["workers"] == 3
