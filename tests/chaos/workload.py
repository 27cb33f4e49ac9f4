"""The jobs that run through the faults, and what must be true of them at the end."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

import cloudpickle

import fleet
from fleet import tune
from fleet.model.errors import SpecError
from tests.chaos.audit import Audit
from tests.harness import log_of, reported, until

PATIENCE_S = 180
_TRIAL_STEPS = 4

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # The nodes do not have the tests.


class _UntilEnd(tune.Stopper):
    def __init__(self, end):
        self._end = end

    def __call__(self, trial_id, result):
        return False

    def stop_all(self):
        return os.path.exists(self._end)


class Workload:
    """Only the two training jobs may retry, since only their ranks are killed. Any other fails if charged."""

    def __init__(self, folder, shared_folder):
        (folder / "code").mkdir()
        for name in ("train.py", "recoverable.py", "count.py"):
            shutil.copy(Path(__file__).with_name(name), folder / "code")
        os.chdir(folder / "code")
        self._end = folder / "end"
        endless = {"env": {"END": str(self._end)}, "keep_checkpoints": 2}
        by_loss = {"checkpoint_score": "loss", "checkpoint_order": "min"}
        snapshots = {**endless, "env": {**endless["env"], "SAVE_EVERY": "5"}}
        self.training = Audit(fleet.submit("train.py", workers=2, max_failures=-1, **by_loss, **snapshots), 2, "loss")
        spread = {"workers": 3, "cpus_per_worker": 0, "placement": "SPREAD"}
        self.recoverable = Audit(fleet.submit("recoverable.py", max_failures=-1, **spread, **endless), 2)
        self.bystander = Audit(fleet.submit("count.py", cpus_per_worker=0, **endless), 2)
        self.mounted = Audit(fleet.submit("count.py", cpus_per_worker=0, storage_path=shared_folder, **endless), 2)
        self.audits = [self.training, self.recoverable, self.bystander, self.mounted]
        self.sweep = tune.Tuner(
            tune.Script("count.py", cpus_per_worker=0, env={"STEPS": str(_TRIAL_STEPS)}),
            param_space={"x": tune.uniform(0, 1)},
            tune_config=tune.TuneConfig(
                "max",
                "score",
                scheduler=tune.schedulers.ASHAScheduler("step", max_t=_TRIAL_STEPS, grace_period=2, reduction_factor=2),
                num_samples=-1,
                max_concurrent_trials=1,
            ),
            run_config=tune.RunConfig(stop=_UntilEnd(self._end), checkpoint_config=tune.CheckpointConfig(1)),
        ).submit()
        self.small_jobs = []
        """The ids of those that were accepted along the way."""
        self.rank_faults = 0

    def add_small_job(self):
        self.small_jobs.append(fleet.submit(["true"], cpus_per_worker=0).id)

    def add_waiting_job(self):
        """It starts from a checkpoint of the bystander's, once that has ended. Retention must keep it until then."""

        def accepted():
            with contextlib.suppress(SpecError):  # Retention was quicker.
                latest = self.bystander.kept()[-1]["path"]
                options = {"start_from": latest, "after": [self.bystander.job.id], "env": {"STEPS": "0"}}
                return fleet.submit("count.py", cpus_per_worker=0, **options)
            return None

        self.small_jobs.append(until(accepted, "a job to start from the bystander's checkpoint").id)

    def finish(self):
        """Returns a line about the training job."""
        trials = len(self.sweep.trials())
        until(lambda: len(self.sweep.trials()) > trials, "the sweep to make another trial", PATIENCE_S)
        self._end.touch()
        for audit in self.audits:
            steps = [row["step"] for row in audit.job.result(PATIENCE_S).metrics_history]
            assert steps == list(range(1, len(steps) + 1)), f"a step of {audit.job.id} is missing or repeated"
            audit.newest_step()
            audit.verify_files()
        for job in map(fleet.get_job, self.small_jobs):
            assert job.wait(PATIENCE_S) == "succeeded", log_of(job)
        self._check_sweep()
        status = self.training.job.status()
        # A rank that is frozen for 5 s has failed, as one that is killed has. Nothing else may spend a retry.
        causes = [each["error"]["type"] for each in status["attempts"] if each["error"]]
        charged = causes.count("SIGKILL") + causes.count("Stopped")
        assert status["failures"] <= min(charged, self.rank_faults), f"{status['failures']} retries spent on {causes}"
        live = self.recoverable.job.status()
        replaced = sum(bool(each["recovered_at"]) for attempt in live["attempts"] for each in attempt["replacements"])
        assert live["failures"] <= self.rank_faults, f"{live['failures']} retries spent on {self.rank_faults} faults"
        assert replaced or not self.rank_faults, "no rank was replaced while its peers lived"
        for line in self.recoverable.job.logs():
            if "cannot go on by replacing ranks" in line:
                print(line)
        return (
            f"{len(reported(self.training.job))} steps in {status['attempts'][-1]['number']} attempts, and "
            f"{len(reported(self.recoverable.job))} with {replaced} replacements in {live['attempts'][-1]['number']}"
        )

    def compare_with_undisturbed(self):
        for job, script in ((self.training.job, "train.py"), (self.recoverable.job, "recoverable.py")):
            steps, ranks = len(job.result().metrics_history), job.status()["workers"]
            reference = fleet.submit(script, workers=ranks, cpus_per_worker=0, env={"STEPS": str(steps)})
            assert len(reference.result().metrics_history) == steps
            for rank in range(ranks):
                problem = f"the losses or final weights of rank {rank} of {script} differ"
                assert reported(job, rank) == reported(reference, rank), problem

    def describe(self):
        jobs = [*(audit.job for audit in self.audits), self.sweep]
        return "\n".join(f"--- {job.id}: {job.status()['reason']}\n{log_of(job)[-5000:]}" for job in jobs)

    def _check_sweep(self):
        results = self.sweep.result(PATIENCE_S)
        assert not results.errors, results.errors
        for result in list(results)[:-1]:  # The last one was cut short.
            steps = [row["step"] for row in result.metrics_history]
            assert steps in ([1, 2], [1, 2, 3, 4]), f"the trial at {result.path} ran the steps {steps}"
            if fleet.get_job(result.path.rpartition("/")[2]).status()["attempts"][-1]["error"]:
                continue  # Its sweep had stopped it, and its node was lost during the last upload.
            with result.checkpoint.as_directory() as folder:
                assert Path(folder, "step").read_text() == str(steps[-1]), f"{result.path} lacks its last checkpoint"
