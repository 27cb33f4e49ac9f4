"""Starting a Trial: from a script, with `init` and `Trainer`, or by its name."""

import contextlib
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist

from fleet.launch.info import get_experiment
from fleet.launch.pytorch import trial_source
from fleet.launch.pytorch.context import PyTorchTrialContext
from fleet.launch.pytorch.lengths import KINDS, Batch, Length, as_length
from fleet.launch.pytorch.loop import Loop, Schedule
from fleet.launch.pytorch.peers import Peers
from fleet.launch.pytorch.saving import Source
from fleet.launch.pytorch.trial import PyTorchTrial
from fleet.model.errors import ExperimentError
from fleet.train import session
from fleet.train.torch import rng
from fleet.train.torch.accelerator import get_device
from fleet.train.torch.trainer import TorchConfig

Context = TypeVar("Context", bound=PyTorchTrialContext)

_REPORT_EVERY = Batch(100)


@contextlib.contextmanager
def init(
    *,
    hparams: Mapping[str, Any] | None = None,
    exp_conf: Mapping[str, Any] | None = None,
    aggregation_frequency: int | None = None,
) -> Iterator[PyTorchTrialContext]:
    """Join the other ranks, seed the random streams, and give a context to build a Trial with.

    `hparams` and `exp_conf` stand in for what the job does not give: its own win, key by key.
    """
    with new_context(PyTorchTrialContext, hparams, exp_conf, aggregation_frequency, joined()) as context:
        yield context


@contextlib.contextmanager
def new_context(
    kind: type[Context],
    hparams: Mapping[str, Any] | None,
    exp_conf: Mapping[str, Any] | None,
    aggregation_frequency: int | None,
    process_group: contextlib.AbstractContextManager[object],
) -> Iterator[Context]:
    if trial_source.importing:
        raise RuntimeError(
            "the checkpoint's script trains when it is imported; pass trial_class, and in the script put the training "
            "under `if __name__ == '__main__':`"
        )
    info = get_experiment()
    config = {**(exp_conf or {}), **info.config}
    seed = None if info.config else config.get("reproducibility", {}).get("experiment_seed")
    info = info._replace(
        config=config,
        hparams={**(hparams or {}), **info.hparams},
        user_data=config.get("data", {}),
        trial_seed=info.trial_seed if seed is None else seed,
    )
    with process_group:
        if (device := get_device()).type == "cuda":
            torch.cuda.set_device(device)
        context = kind(info, Peers(alone=not dist.is_initialized()), device, aggregation_frequency)
        rng.seed_all(info.trial_seed)
        try:
            yield context
        finally:
            if writer := vars(context).get("_tensorboard"):
                writer.close()


class Trainer:
    def __init__(self, trial: PyTorchTrial, context: PyTorchTrialContext) -> None:
        if not isinstance(trial, PyTorchTrial):
            raise TypeError(f"Trainer takes an instance of fleet.launch.pytorch.PyTorchTrial, not {trial!r}")
        self._trial, self._context = trial, context

    def fit(
        self,
        checkpoint_period: Length | None = None,
        validation_period: Length | None = None,
        max_length: Length | None = None,
        reporting_period: Length | None = None,
        checkpoint_policy: Literal["best", "all", "none"] | None = None,
        latest_checkpoint: Source | None = None,
        step_zero_validation: bool | None = None,
        test_mode: bool = False,
        profiling_enabled: bool = False,
    ) -> None:
        """Train to the end. What is not given comes from the experiment file, whose `max_length` wins in any case.

        `latest_checkpoint` is one to go on from, unless the job has one of its own. `test_mode` trains and validates
        one batch. `profiling_enabled` has no meaning here: every job has a profile.
        """
        context, config = self._context, self._context.get_experiment_config()
        if not context.models:
            raise ValueError(f"{type(self._trial).__name__} has no model; pass it through context.wrap_model")
        searcher = config.get("searcher", {})

        def period(given: object, name: str, key: str, default: object = None) -> Length | None:
            return as_length(config.get(key, default) if given is None else given, name)

        policy = checkpoint_policy or config.get("checkpoint_policy", "best")
        if policy not in ("best", "all", "none"):
            raise ValueError(f"checkpoint_policy must be 'best', 'all' or 'none', not {policy!r}")
        first = config.get("perform_initial_validation") if step_zero_validation is None else step_zero_validation
        schedule = Schedule(
            length=Batch(1) if test_mode else self._length(as_length(max_length, "max_length"), searcher),
            reporting=period(reporting_period, "reporting_period", "scheduling_unit", _REPORT_EVERY),
            validation=period(validation_period, "validation_period", "min_validation_period"),
            checkpoint=period(checkpoint_period, "checkpoint_period", "min_checkpoint_period"),
            policy=policy,
            validate_first=bool(first),
            validation_batches=1 if test_mode else None,
            metric=searcher.get("metric"),
            smaller_is_better=searcher.get("smaller_is_better", True),
        )
        self._run(schedule, latest_checkpoint)

    def _run(self, schedule: Schedule, latest_checkpoint: Source | None) -> None:
        Loop(self._trial, self._context, schedule).run(latest_checkpoint)

    def _length(self, given: Length | None, searcher: Mapping[str, Any]) -> Length:
        if in_file := as_length(searcher.get("max_length"), "searcher.max_length"):
            if given and given != in_file:
                self._context._log(f"warning: max_length={given} gives way to the experiment's, {in_file}")
            return in_file
        if given:
            return given
        if searcher.get("max_time") and searcher.get("time_metric") in KINDS:
            return KINDS[searcher["time_metric"]](int(searcher["max_time"]))
        if searcher.get("max_time"):
            raise ExperimentError(
                f"searcher.time_metric is {searcher.get('time_metric')!r}, so max_time gives the trial no length; "
                f"use one of {', '.join(KINDS)}, or pass max_length to fit"
            )
        raise ExperimentError(
            "the trial has no length; set searcher.max_length in its experiment file, or pass max_length"
        )


def run_trial(name: str) -> None:
    """Train the class `module:Class` as its experiment file says. This is what a launch layer's `--trial` does."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    kind = trial_source.find_class(name)
    initialize, trainer = kind._entry_points()
    with initialize() as context:
        wants_hparams = "hparams" in inspect.signature(kind.__init__).parameters
        trainer(kind(context, **{"hparams": context.get_hparams()} if wants_hparams else {}), context).fit()


@contextlib.contextmanager
def joined() -> Iterator[None]:
    current = session.current()
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
    elif current and not current.simulated:
        with TorchConfig()._running():
            yield
    else:  # Under torchrun.
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        dist.init_process_group()
        yield
        dist.destroy_process_group()
