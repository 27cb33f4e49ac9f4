"""Jobs go only to nodes that have what their environments need, and keep the image that they began with."""

from dataclasses import replace

import pytest

from fleet.model import commands, events, nodes
from fleet.model.spec import Sweep, Trial
from tests.core.harness import nodes_of

FIRST, SECOND = (f"sha256:{digit * 64}" for digit in "12")


@pytest.mark.parametrize(
    ("spec", "unfit", "reason"),
    [
        ({"image": "torch"}, {"lacks": [nodes.APPTAINER]}, "lacks apptainer"),
        ({"image": "torch"}, {"lacks": [nodes.NAMESPACES]}, "lacks user namespaces"),
        ({"uv": True}, {"lacks": [nodes.UV]}, "lacks uv"),
        ({"conda": "env.yml"}, {"lacks": [nodes.MICROMAMBA]}, "lacks micromamba"),
        ({"mount": "/data/x:x"}, {"mount_roots": {"/dat": True}}, "does not allow mounts of /data/x"),
        ({"mount": "/data/x:x"}, {"mount_roots": {"/": True, "/data": False}}, "allows only read-only mounts"),
        ({"mount": "/data/x:x"}, {"missing_paths": ["/data"]}, "lacks the path /data/x"),
        ({"mount": "/data/x:/x"}, {"lacks": [nodes.NAMESPACES]}, "lacks user namespaces"),
    ],
)
def test_a_job_waits_for_a_node_that_has_what_it_needs_and_holds_up_no_other(core, spec, unfit, reason):
    core.node("a", **unfit)
    job = core.submit(**spec)
    assert f"but node a {reason}" in job.reason
    assert nodes_of(core.submit()) == ["a"]
    core.node("b", mount_roots={"/data": True})
    assert nodes_of(job) == ["b"]


@pytest.mark.parametrize(("if_unplaceable", "state"), [(None, "queued"), ("fail", "failed")])
def test_a_node_that_finds_a_path_missing_is_not_blamed_and_not_asked_again(core, if_unplaceable, state):
    node = core.node("a")
    job = core.submit(mount="/data/x:x", if_unplaceable=if_unplaceable)
    core.tell(events.NodeJoined(replace(node.info, missing_paths=["/data/x"])))
    core.crash(job, kind="setup", local=True)
    core.wait(60)
    assert (job.state, len(job.attempts), job.failures, node.trouble) == (state, 1, 0, "")


def test_later_attempts_get_the_digest_that_the_first_found(core):
    core.node("a")
    job = core.submit(image="torch", max_failures=1)
    first = job.attempt
    core.rank(job, events.ImageResolved, 0, FIRST)
    core.crash(job)
    core.rank(job, events.ImageResolved, 0, SECOND, attempt=first)
    assert [each.plan.image_digest for each in core.seen(commands.OpenAttempt)] == [None, FIRST]
    assert (job.image_digest, job.attempt.failures) == (FIRST, [])


def test_a_trial_that_finds_another_digest_than_its_sweep_starts_again_at_no_charge(core):
    core.node("a")
    sweep = core.submit(image="torch", sweep=Sweep(python="3", blob="0" * 64))
    trial = core.submit(image="torch", trial=Trial(sweep=sweep.id, id="0", name="0"))
    core.rank(sweep, events.ImageResolved, 0, FIRST, attempt=sweep.driver)
    core.rank(trial, events.ImageResolved, 0, SECOND)
    core.obey(trial)
    assert (trial.attempt.number, trial.failures) == (2, 0)
    assert core.seen(commands.OpenAttempt)[-1].plan.image_digest == FIRST
