"""Turning a training function into a job."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from fleet.client.checkpoint import Checkpoint
from fleet.client.result import Result
from fleet.model.errors import SpecError
from fleet.train import callbacks, log_setup, pickling, session
from fleet.train.config import RunConfig, ScalingConfig, refuse

if TYPE_CHECKING:
    from fleet.client.job import Job
    from fleet.train.data_config import DataConfig


class BackendConfig(Protocol):
    def _running(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the training function on each rank."""


class DataParallelTrainer:
    """Runs one function on every rank of a gang."""

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: Mapping[str, Any] | None = None,
        backend_config: BackendConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        datasets: Mapping[str, Any] | None = None,
        dataset_config: "DataConfig | None" = None,
        resume_from_checkpoint: Checkpoint | None = None,
    ) -> None:
        session.takes_config(train_loop_per_worker)
        if not isinstance(datasets, Mapping | None):
            raise TypeError(f"datasets must be a dict such as {{'train': dataset}}, not {type(datasets).__name__}")
        self.datasets = dict(datasets or {})
        self._dataset_config = dataset_config
        self._ingest = None
        if datasets or dataset_config:
            from fleet.train.ingest import Ingest

            self._ingest = Ingest(self.datasets, self.get_dataset_config())
        self.train_loop_per_worker = train_loop_per_worker
        self.train_loop_config = train_loop_config
        self.backend_config = backend_config
        self.scaling_config = scaling_config or ScalingConfig()
        self.run_config = run_config or RunConfig()
        self.resume_from_checkpoint = resume_from_checkpoint
        for callback in self.run_config.callbacks or ():
            callbacks.check(callback)

    def get_dataset_config(self) -> "DataConfig":
        from fleet.train.data_config import DataConfig

        self._dataset_config = self._dataset_config or DataConfig()
        return self._dataset_config

    def submit(self) -> "Job":
        """Queue the run and return at once. The job goes on if this process ends."""
        if own := self._callers_callbacks():
            raise refuse(f"{type(own[0]).__name__} with submit()", "call fit(), in whose process it runs")
        return self._submit()

    def _callers_callbacks(self) -> list[callbacks.CallersCallback]:
        return [hook for hook in self.run_config.callbacks or () if isinstance(hook, callbacks.CallersCallback)]

    def _submit(self, *, ends_with_caller: bool = False) -> "Job":
        from fleet.client.submission import parent_job, submitting

        if names := self.run_config._for_sweeps_only():
            raise refuse(f"{names[0]} outside a sweep", "give the trainer to a fleet.tune.Tuner, or leave it out")
        pickling.refuse_credentials(train_loop_config=self.train_loop_config)
        function = self._pickled(self.train_loop_per_worker, self.train_loop_config)
        hooks = [hook for hook in self.run_config.callbacks or () if not isinstance(hook, callbacks.CallersCallback)]
        driver = hooks and pickling.dumps(
            run_config=self.run_config,
            scaling_config=self.scaling_config,
            train_loop_config=pickling.dumps(train_loop_config=self.train_loop_config),
        )
        fresh = any(isinstance(hook, callbacks.WorkerGroupCallback) for hook in hooks)
        gated = fresh or any(isinstance(hook, callbacks.ControllerCallback) for hook in hooks)
        fields = {**self.scaling_config._fields(), **self.run_config._fields(), "start_from": self._start_from()}
        packed = submitting.pack_function(fields, function, driver or None, gated=gated, fresh=fresh)
        if submitting.is_named_run(packed.spec):
            from fleet.train import function_inputs

            inputs = function_inputs.of_trainer(self.train_loop_per_worker, self.train_loop_config, self.datasets)
            packed = dataclasses.replace(packed, inputs=inputs)
        if ends_with_caller and (parent := parent_job.own_attempt()):
            packed = dataclasses.replace(packed, provenance=dataclasses.replace(packed.provenance, parent=parent))
        return submitting.submit(packed)

    def fit(self) -> Result:
        """Run to the end, showing progress. Raises `TrainingFailedError` if the job does not succeed.

        Ctrl-C cancels the job. So does the end of the trial or the rank that has called this.
        """
        from fleet.client.display import console

        if (current := session.current()) and current.progress:
            console.say(
                "this trial keeps its resources while its trainer waits for more, so set max_concurrent_trials to "
                "leave room for the trainers; or pass the trainer itself to the Tuner"
            )
        elif current and not current.simulated:
            console.say(
                "fit() is being called inside a job, whose resources stay reserved while it waits for more; "
                "start a program that calls fit() with `python`, not with `fleet run`"
            )
        in_rank = current is not None and not current.simulated
        is_named_run = self.run_config.name and self.run_config.storage_path
        if current and in_rank and current.link.greeting["attempt"] > 1 and not (is_named_run or self._start_from()):
            console.say("the trainer starts over after this restart; with a name and a storage_path, it would resume")
        job = self._submit(ends_with_caller=in_rank)
        if own := self._callers_callbacks():
            from fleet.train import reports

            reports.relay(job, own)
        else:
            console.watch(job, quiet=not self.run_config.verbose, totals=self.train_loop_config)
        return job.result()

    def _start_from(self) -> Any:
        if self.resume_from_checkpoint and self.run_config.start_from:
            raise SpecError("give resume_from_checkpoint or RunConfig's start_from, but not both")
        return self.resume_from_checkpoint or self.run_config.start_from

    def _pickled(self, function: Callable[..., Any], config: Mapping[str, Any] | None) -> bytes:
        """The pickle that each rank loads."""
        parts = pickling.dumps(
            train_loop_per_worker=function,
            train_loop_config=config,
            backend_config=self.backend_config,
            datasets=self._ingest and self._ingest.for_shipping(self.scaling_config),
        )
        return parts + log_setup.dumps()
