"""Whatever the jobs, terms and nodes, the scheduler comes to rest, and a new leader would have done the same."""

import random

import pytest

from fleet.model import commands, events
from tests.core.harness import Core, running, stopping


def play(seed, *, forgetful=False):
    """Jobs that never end come one by one. Between them, ranks stop and save in any order."""
    core, chance = Core(), random.Random(seed)

    def one(*values):
        return chance.choice(values)

    def rest():
        for _ in range(60):
            if forgetful:
                core.state.index = None
            if not (asked := stopping(jobs)):
                return
            core.obey(chance.choice(asked))
        raise AssertionError("jobs keep stopping each other")

    for name in "abc"[: one(1, 2, 3)]:
        core.node(name, one(2, 4, 8), one(0, 2, 4))
    for name in "xyz":
        quota = one({}, {}, {"CPU": one(1, 2, 4)}, {"GPU": one(1, 2)}, {"CPU": 2, "GPU": 1})
        core.project(name, one(1, 1, 3), quota, one({}, {}, {}, {"CPU": 4}))
    jobs = []
    for _ in range(12):
        shape = {"cpus_per_worker": one(1, 1, 0.5, 2), "gpus_per_worker": one(0, 0, 0, 1, 1, 0.3, 0.6)}
        shape |= {"workers": one(1, 1, 2, 3, 4, "1:4", "2:8"), "placement": one("PACK", "SPREAD", "STRICT_PACK")}
        jobs.append(core.submit(**shape, project=one(*"xyz"), priority=one(0, 0, 1, 2), preemptible=one(*range(9)) > 0))
        if one(True, False):
            rest()
        if one(True, False, False):
            core.tell(events.Requested(one(*jobs).id, "cancel"))
    for _ in range(8):
        rest()
        before = len(core.seen(commands.OpenAttempt))
        core.wait(700)
        for job in jobs:
            if running([job]) and job.wanted.min_workers:
                core.checkpoint(job)
    rest()
    assert len(core.seen(commands.OpenAttempt)) == before, "elastic jobs keep restarting"
    return [[[rank.node for rank in attempt.ranks] for attempt in job.attempts] for job in jobs]


@pytest.mark.parametrize("seed", range(15, 31))
def test_the_scheduler_comes_to_the_same_rest_under_any_leader(seed):
    assert play(seed) == play(seed, forgetful=True)
