"""What the leader's metrics say, with the core driven by hand so that every figure is exact."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fleet.coordinator.metrics import counters
from fleet.coordinator.metrics.gauges import StateGauges
from fleet.model import events
from fleet.model.attempts import Stack
from tests.core.harness import Core


class Watched(Core):
    def __init__(self):
        super().__init__()
        self.storage_answers = False  # Its answers are passed on here, after the decision that asked has been counted.
        self.take_over()

    def take_over(self):
        self.counters = counters.Counters()
        self.gauges = StateGauges(self.state, self.counters, lambda: self.now)

    def tell(self, *batch, drained=True):
        decision = super().tell(*batch, drained=drained)
        self.counters.record(list(batch), decision)
        self.gauges.record(decision)
        if answers := list(filter(None, map(self._store, decision.sends))):
            self.tell(*answers)
        return decision

    def samples(self, name):
        families = (*self.gauges.metrics(), *self.counters.metrics())
        return [sample for family in families for sample in family.samples if sample.name == name]

    def value(self, name, **labels):
        found = [sample.value for sample in self.samples(name) if labels.items() <= sample.labels.items()]
        assert found, f"{name} has no series with {labels}"
        return sum(found)

    def by(self, name, label):
        return {sample.labels[label]: sample.value for sample in self.samples(name) if sample.value}


@pytest.fixture
def core():
    return Watched()


def test_goodput_keeps_time_up_to_a_commit_or_a_success_and_counts_none_twice(core):
    def spent():
        return [core.value("fleet_reserved_seconds_total", resource="GPU", work=work) for work in ("kept", "lost")]

    core.node("a", gpus=2)
    job = core.submit(workers=2, gpus_per_worker=1, max_failures=1)
    core.wait(100)
    assert (spent(), core.by("fleet_checkpoint_age_seconds", "has_checkpoint")) == ([0, 0], {"false": 100})
    core.checkpoint(job)
    core.wait(30)
    assert (spent(), core.by("fleet_checkpoint_age_seconds", "has_checkpoint")) == ([200, 0], {"true": 30})
    core.save(job, 0, 2, complete=True, error="the bucket is full")
    assert core.by("fleet_checkpoints_total", "outcome") == {"committed": 1, "failed": 1}
    assert core.by("fleet_storage_errors_total", "operation") == {"upload": 1}

    core.take_over()
    core.crash(job)
    assert spent() == [0, 60]
    core.wait(50)
    core.exit(job)
    assert spent() == [100, 60]

    job = core.submit(gpus_per_worker=1)
    core.wait(7)
    core.ask(job, "cancel")
    core.obey(job)
    assert spent() == [100, 67]
    assert core.by("fleet_jobs_ended_total", "outcome") == {"succeeded": 1, "cancelled": 1}
    assert core.value("fleet_jobs") == core.value("fleet_checkpoint_age_seconds") == 0


def test_restarts_are_counted_by_what_ended_the_attempt_before(core):
    core.node("a", cpus=1)
    job = core.submit(max_failures=5, preemptible=True)
    core.crash(job)
    core.wait(100)
    core.rank(job, events.RankStalled, 0, 30.0, False)
    core.rank(job, events.RankInspected, 0, Stack("here", 30.0, False))
    assert core.value("fleet_stalled_jobs") == 1
    core.rank(job, events.RankStalled, 0, 60.0, True)
    core.wait(10)
    core.obey(job)
    core.wait(100)
    assert core.value("fleet_stalled_jobs") == 0
    core.lose("a")
    core.node("b", cpus=1)
    urgent = core.submit(priority=9)
    core.obey(job)
    core.exit(urgent)
    core.ask(job, "pause")
    core.obey(job)
    core.ask(job, "resume")
    core.node("c", cpus=1)
    core.tell(events.Drained("b"))
    core.obey(job)
    causes = ("failure", "hang", "node", "preempted", "paused", "drained")
    assert core.by("fleet_restarts_total", "cause") == dict.fromkeys(causes, 1)

    core.node("d", ailment="its disk is full")
    core.lose("b")
    assert core.by("fleet_nodes", "state") == {"lost": 1, "drained": 1, "ready": 1, "quarantined": 1}
    assert (
        core.by("fleet_resources_offered", "resource") == core.by("fleet_resources_reserved", "resource") == {"CPU": 1}
    )


def test_a_wait_is_for_room_alone_and_outlasts_a_leader(core):
    core.node("a")
    first = core.submit(workers=2)
    later, paused = core.submit(workers=2, after=[first.id]), core.submit(workers=2)
    core.ask(paused, "pause")
    core.wait(5000)
    assert core.value("fleet_queue_jobs") == core.value("fleet_queue_oldest_wait_seconds") == 0

    core.ask(paused, "resume")
    core.wait(20)
    core.submit(workers=3, gpus_per_worker=2, if_unplaceable="wait")
    assert core.by("fleet_demand_jobs", "status") == {"blocked": 1, "unplaceable": 1}
    assert core.value("fleet_demand_resources", resource="GPU") == 6
    core.take_over()
    assert (core.value("fleet_queue_jobs"), core.value("fleet_queue_oldest_wait_seconds")) == (2, 20)
    core.exit(first)
    core.wait(10)
    core.exit(later if later.attempt else paused)
    assert core.value("fleet_queue_wait_seconds_count") == 2
    assert core.value("fleet_queue_wait_seconds_sum") == 30


def test_labels_are_bounded_and_scrapes_during_commits_lose_no_job(core):
    def submit():
        for number in range(80):
            needs = {"resources_per_worker": {f"made-up-{number}": 1}, "if_unplaceable": "wait"}
            core.submit(name=f"private-{number}", pool=f"pool{number % 40}", project=f"team{number}", **needs)

    with ThreadPoolExecutor(1) as loop:
        submitting = loop.submit(submit)
        while not submitting.done():
            scrape = {family.name: sum(each.value for each in family.samples) for family in core.gauges.metrics()}
            assert scrape["fleet_jobs"] == scrape["fleet_queue_jobs"]
        submitting.result()

    core.state.jobs.clear()  # A scrape has no use for the core's state.
    assert core.value("fleet_jobs") == core.value("fleet_demand_jobs") == 80
    assert len(core.samples("fleet_queue_jobs")) == counters.POOLS + 1
    assert len({sample.labels["project"] for sample in core.samples("fleet_jobs")}) == counters.PROJECTS
    assert core.value("fleet_jobs", project="other") == 80 - (counters.PROJECTS - 1)
    everything = str([family.samples for family in (*core.gauges.metrics(), *core.counters.metrics())])
    assert not any(word in everything for word in ("private", "made-up", "job1"))
