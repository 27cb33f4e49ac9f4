"""How a run is sized, stored and retried."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal

from fleet.client.submission import job_environment
from fleet.client.submission import start_from as start_points
from fleet.client.submission.runtime_env import runtime_fields
from fleet.model.errors import SpecError

_INHERITED = ("image", "uv", "conda", "mount", "startup_hook")
"""Unless a RunConfig sets these, they come from `fleet.init`, or from the job whose rank submits it."""


def refuse(what: str, instead: str) -> SpecError:
    return SpecError(f"{what} is not supported; {instead}")


def refuse_filesystem(storage_filesystem: object) -> None:
    if storage_filesystem is not None:
        raise refuse("storage_filesystem", "give a folder or an s3:// address as the path, and set the AWS_* variables")


def _check(**fields: object) -> None:
    """Validate these spec fields now, so that the traceback points at the line that set them."""
    from fleet.model.spec import parse_spec

    # A missing checkpoint order is checked at submission, since a sweep may supply it.
    parse_spec({"command": ["-"], "checkpoint_order": "max", **fields})


def _is_searched(value: object) -> bool:
    return hasattr(value, "sample") or (isinstance(value, dict) and "grid_search" in value)


@dataclass
class ScalingConfig:
    """The ranks and their resources. By default each reserves one CPU or, with `use_gpu`, one GPU."""

    num_workers: int | tuple[int, int] = 1
    """For an elastic job, a pair: the minimum and the maximum."""
    use_gpu: bool = False
    resources_per_worker: Mapping[str, float] | None = None
    placement_strategy: str = "PACK"
    label_selector: Mapping[str, str] | None = None
    accelerator_type: str | None = None
    """Such as "A100". It selects nodes by their label `gpu`."""
    trainer_resources: Mapping[str, float] | None = None
    """Has no effect, since no trainer process holds resources."""
    workers_per_node: int | None = None

    def __post_init__(self) -> None:
        if any(map(_is_searched, (*vars(self).values(), *(self.resources_per_worker or {}).values()))):
            return  # This is part of a search space. Each trial's resolved config is checked instead.
        if self.use_gpu != (self.num_gpus_per_worker > 0):
            raise SpecError(f"use_gpu={self.use_gpu} contradicts resources_per_worker={self.resources_per_worker}")
        _check(**self._fields())

    @property
    def num_cpus_per_worker(self) -> float:
        return (self.resources_per_worker or {}).get("CPU", 0 if self.use_gpu else 1)

    @property
    def num_gpus_per_worker(self) -> float:
        return (self.resources_per_worker or {}).get("GPU", 1 if self.use_gpu else 0)

    def _fields(self) -> dict[str, Any]:
        asked = self.resources_per_worker or {}
        return {
            "workers": self.num_workers,
            "workers_per_node": self.workers_per_node,
            "cpus_per_worker": self.num_cpus_per_worker,
            "gpus_per_worker": self.num_gpus_per_worker,
            "memory_per_worker": asked.get("memory", 0),
            "resources_per_worker": {name: asked[name] for name in asked if name not in ("CPU", "GPU", "memory")},
            "placement": self.placement_strategy,
            "label_selector": {
                **(self.label_selector or {}),
                **({"gpu": self.accelerator_type} if self.accelerator_type else {}),
            },
        }


@dataclass
class FailureConfig:
    """`max_failures` counts failures of the job's own processes; -1 is no limit. A lost node does not count."""

    max_failures: int = 0
    hang_timeout_s: float | None = None
    controller_failure_limit: int = -1
    """Has no effect, since a coordinator's failure does not affect a job."""
    fail_fast: bool | Literal["raise"] = False
    """For sweeps: end at the first trial that fails. With "raise", `fit()` then raises."""

    def __post_init__(self) -> None:
        if self.fail_fast not in (True, False, "raise", "RAISE"):
            raise SpecError(f"fail_fast should be True, False or 'raise' (got {self.fail_fast!r})")
        _check(**self._fields())

    def _fields(self) -> dict[str, Any]:
        return {"max_failures": self.max_failures, "hang_timeout_s": self.hang_timeout_s}


@dataclass
class CheckpointConfig:
    """Keep the `num_to_keep` best checkpoints by a metric, or else the newest. The latest is always kept."""

    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: Literal["min", "max"] | None = None
    """By default "max", or a sweep's mode for its own metric. A loss must be given one."""
    checkpoint_frequency: int = 0
    """For a sweep's `Trainable` class: save every this many iterations."""
    checkpoint_at_end: bool | None = None
    """For a sweep's `Trainable` class: save when it stops. By default it saves if it defines how to."""

    def __post_init__(self) -> None:
        if not (isinstance(self.checkpoint_frequency, int) and self.checkpoint_frequency >= 0):
            raise SpecError(
                f"checkpoint_frequency should be a whole number, 0 or more (got {self.checkpoint_frequency!r})"
            )
        _check(**self._fields())

    def _fields(self) -> dict[str, Any]:
        fields = {"keep_checkpoints": self.num_to_keep, "checkpoint_score": self.checkpoint_score_attribute}
        if self.checkpoint_score_order is not None:
            fields["checkpoint_order"] = self.checkpoint_score_order
        return fields


@dataclass
class RunConfig:
    """With both `name` and `storage_path`, a run continues from the latest checkpoint stored there."""

    name: str | None = None
    storage_path: str | os.PathLike[str] | None = None
    storage_filesystem: None = None
    failure_config: FailureConfig | None = field(default_factory=FailureConfig)
    checkpoint_config: CheckpointConfig | None = field(default_factory=CheckpointConfig)
    callbacks: Sequence[Any] | None = None
    worker_runtime_env: Mapping[str, Any] | None = None
    priority: int = 0
    verbose: int = 1
    """0 makes `fit()` print nothing."""
    stop: Mapping[str, float] | Callable[[str, dict[str, Any]], bool] | None = None
    """For sweeps: thresholds by metric, a function of a trial's id and its result, or a `Stopper`."""
    progress_reporter: Any = None
    """For sweeps: a `CLIReporter`, which says what the table of trials shows."""
    log_to_file: bool | str | tuple[str, str] = False
    """Has no effect, since every rank's output is always stored."""
    _: KW_ONLY  # Each field from here on is passed to the spec under its own name.
    tags: Mapping[str, str] | None = None
    preemptible: bool = True
    pool: str = "default"
    project: str = "default"
    time_limit_s: float | str | None = None
    after: Sequence[str] = ()
    after_any: Sequence[str] = ()
    after_failure: Sequence[str] = ()
    input: Sequence[str] = ()
    """Each is JOB:PATH. That job's outputs appear at PATH in the working folder."""
    if_unplaceable: Literal["wait", "fail"] | None = None
    trace_steps: str | None = None
    resume: bool = False
    """Continue the named run although its config has changed."""
    start_from: Any = None
    """A `Checkpoint`, a `Job`, or a job's id or name or a run's folder, which `:best` may follow."""
    checkpoint_dir: str | None = None
    """For code that saves into a folder of its own and never reports a checkpoint. See FLEET_CHECKPOINT_DIR."""
    memory_limit: int | str | None = None
    """Bytes, or a size such as "16GiB". A rank that uses more, together with its children, is ended."""
    image: str | os.PathLike[str] | None = None
    uv: bool = False
    conda: str | os.PathLike[str] | None = None
    mount: Sequence[str] = ()
    """Each is HOST_PATH:PATH, or HOST_PATH:PATH:ro."""
    startup_hook: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        refuse_filesystem(self.storage_filesystem)
        self.start_from = start_points.normalize(self.start_from, Path.cwd())
        _check(**self._fields())

    def _for_sweeps_only(self) -> list[str]:
        failures, checkpoints = self.failure_config or FailureConfig(), self.checkpoint_config or CheckpointConfig()
        given = {
            "stop": self.stop,
            "progress_reporter": self.progress_reporter,
            "fail_fast": failures.fail_fast,
            "checkpoint_frequency": checkpoints.checkpoint_frequency,
            "checkpoint_at_end": checkpoints.checkpoint_at_end,
        }
        return [name for name, value in given.items() if value]

    def _fields(self) -> dict[str, Any]:
        own = {each.name: getattr(self, each.name) for each in dataclasses.fields(RunConfig) if each.kw_only}
        own |= job_environment.with_absolute_paths(own, Path.cwd())
        return {
            "name": self.name,
            "storage_path": self.storage_path and os.fspath(self.storage_path),
            "priority": self.priority,
            **{name: value for name, value in own.items() if value or name not in _INHERITED},
            "tags": self.tags or {},
            **runtime_fields(self.worker_runtime_env or {}, "worker_runtime_env"),
            **(self.failure_config or FailureConfig())._fields(),
            **(self.checkpoint_config or CheckpointConfig())._fields(),
        }
