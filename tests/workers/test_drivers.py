"""Drivers run users' code, so they have no Redis login, and their worker acts for them."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import cloudpickle
import pytest

import fleet
from fleet import train, tune
from fleet.client import driver_backend
from fleet.model import effects, events
from fleet.model.errors import JobNotFoundError
from fleet.model.spec import JobSpec, Trial
from fleet.system import worker_calls
from tests.harness import attempt, log_of, start, until
from tests.tune.helpers import Desk, finished, tuner

cloudpickle.register_pickle_by_value(sys.modules[__name__])

pytestmark = pytest.mark.usefixtures("cluster")


def what_the_process_was_given():
    return repr([dict(os.environ), Path("/proc/self/environ").read_bytes(), Path("/proc/self/cmdline").read_bytes()])


def submit_and_cancel():
    job = fleet.submit(["sleep", "1000"], cpus_per_worker=0)
    fleet.get_job(job.id).cancel()
    return job.wait(100)


def test_a_trainers_callback_has_no_login_and_can_submit_steer_and_fit():
    desk = Desk()

    class Steering(train.UserCallback):
        def after_report(self, *_):
            desk.note("given", what_the_process_was_given())
            desk.note("did", submit_and_cancel())
            scaling = train.ScalingConfig(num_workers=1, resources_per_worker={"CPU": 0})
            desk.note("did", train.DataParallelTrainer(lambda: 7, scaling_config=scaling).fit().return_value)
            status = [sys.executable, "-m", "fleet", "status", os.environ["FLEET_JOB_ID"], "--json"]
            desk.note("did", json.loads(subprocess.check_output(status))["id"] == os.environ["FLEET_JOB_ID"])
            with pytest.raises(JobNotFoundError, match="absent"):
                fleet.get_job("absent")

    train.DataParallelTrainer(lambda: train.report({}), run_config=train.RunConfig(callbacks=[Steering()])).fit()
    assert desk.notes("did") == ["cancelled", 7, True]
    (given,) = desk.notes("given")
    assert "FLEET_JOB_ID" in given
    assert os.environ["FLEET_REDIS_URL"] not in given


def test_a_sweeps_callback_has_no_login_and_its_waiting_call_holds_up_no_other():
    desk, other = Desk(), start("wait_for('never')")
    other_id = other.id

    class Steering(tune.Callback):
        def setup(self, **_):
            self.waiting = threading.Thread(target=lambda: desk.note("did", fleet.get_job(other_id).wait()))
            self.waiting.start()

        def on_trial_result(self, **_):
            desk.note("given", what_the_process_was_given())
            Path(os.environ[worker_calls.SOCKET_VARIABLE]).unlink()  # As a cleaner of temporary files might.
            until(Path(os.environ[worker_calls.SOCKET_VARIABLE]).exists)
            desk.note("did", submit_and_cancel())

        def on_experiment_end(self, **_):
            fleet.get_job(other_id).cancel()
            self.waiting.join()

    job = tuner(lambda _: 1, callbacks=[Steering()]).submit()
    finished(job)
    assert desk.notes("did") == ["cancelled", "cancelled"]
    (given,) = desk.notes("given")
    assert "FLEET_JOB_ID" in given
    assert os.environ["FLEET_REDIS_URL"] not in given


def test_a_driver_is_refused_what_belongs_to_another_job_and_its_sweep_goes_on():
    desk, other = Desk(), start("wait_for('never')")
    attempt(other)
    other_id, token = other.id, other._record()["attempts"][0]["token"]

    class Mistaken(tune.Callback):
        def setup(self, **_):
            backend, own = driver_backend.current(), os.environ["FLEET_JOB_ID"]
            plain = JobSpec(command=["true"])
            trial = plain.model_copy(update={"trial": Trial(sweep=own, id="t", name="t")})
            wrong_effects = [
                effects.Launch(other_id, trial, f"{own}-0", False),
                effects.Launch(f"{own}-0", trial, other_id, False),
                effects.Launch(f"{own}-0", plain, f"{own}-0", False),
                effects.Verdict(token, 1, {}),
                events.Halted(other_id, True),
                events.Amended(f"{own}-0", plain),
                events.Lent(other_id, []),
                events.Requested(other_id, "cancel"),
            ]
            calls = [("commit_step", "id", 0, {}, [effect]) for effect in wrong_effects]
            calls += [("seek_journal", other_id, 0), ("call_ranks", token, 0, ""), ("rank_answers", token, 0, 1)]
            for call in [*calls, ("redis",), ("warn", ["no", "text"]), ("warn",)]:
                with pytest.raises(fleet.FleetError) as refusal:
                    backend._worker.call(*call)
                desk.note("refusals", "may not" if "may not" in str(refusal.value) else str(refusal.value)[:37])

    job = tuner(lambda _: 1, callbacks=[Mistaken()]).submit()
    assert len(finished(job)) == 1
    unknown = "the driver's worker cannot understand"
    assert desk.notes("refusals") == ["may not"] * 7 + [unknown] + ["may not"] * 3 + [unknown] * 3, log_of(job)
    assert other.status()["state"] == "running"
    other.cancel()
