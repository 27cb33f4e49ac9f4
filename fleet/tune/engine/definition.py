"""A sweep's definition: the space and settings that its driver loads, and that a restore starts from."""

import contextlib
import copy
import dataclasses
import json
import os
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from fleet.model.errors import SpecError
from fleet.system import pickles
from fleet.train import pickling
from fleet.train.config import FailureConfig, RunConfig
from fleet.tune import callback
from fleet.tune.checks import number_setting
from fleet.tune.engine.params import SpaceObjects
from fleet.tune.engine.trial_spec import TrialResources
from fleet.tune.schedulers.trial_scheduler import FIFOScheduler, TrialScheduler
from fleet.tune.search import space as spaces
from fleet.tune.search.basic_variant import BasicVariantGenerator
from fleet.tune.search.searcher import Searcher, configure
from fleet.tune.search.text import short
from fleet.tune.stopper import FunctionStopper, Stopper
from fleet.tune.tune_config import TuneConfig


@dataclass
class Algorithms:
    """The searcher, scheduler and stopper. Each has state of its own, and may be a user's class."""

    searcher: Searcher
    scheduler: TrialScheduler
    stopper: Stopper | None


@dataclass
class Definition(pickles.RenamedAttributes):
    space: dict[str, Any]
    tune_config: TuneConfig
    """Without its searcher and scheduler, which are in `algorithms`."""
    run_config: RunConfig
    """Without its stopper, which is in `algorithms`."""
    algorithms: bytes
    """The pickled `Algorithms`, as they were before the first trial."""
    resources: TrialResources
    strict: bool
    """Whether a result that lacks the metric ends the sweep, if no earlier result has had the metric."""
    seed: int = field(default_factory=lambda: random.SystemRandom().getrandbits(32))
    corrections: dict[spaces.Path, Any] = field(default_factory=dict)
    """Constants of the space that a restore has changed."""
    resume_unfinished: bool = True
    errored: Literal["resume", "restart"] | None = None
    renewed_after: int = 0
    """How many runs the sweep had when a restore replaced its algorithms. Those runs' snapshots cannot be used."""
    needs_success: bool = True
    """The sweep fails if its trials all do."""
    saves_on_request: bool = False
    """Whether the trainable is a class with `save_checkpoint`, so that Fleet decides when it saves."""
    trainable_name: str = "trial"

    @property
    def callbacks(self) -> Sequence[callback.Callback]:
        return self.run_config.callbacks or ()

    def has_hook(self, *names: str) -> bool:
        """Whether any callback defines one of these hooks."""
        return any(callback.defines(each, name) for each in self.callbacks for name in names)

    @property
    def thresholds(self) -> Mapping[str, float]:
        return self.run_config.stop if isinstance(self.run_config.stop, Mapping) else {}

    @property
    def fail_fast(self) -> bool | str:
        return (self.run_config.failure_config or FailureConfig()).fail_fast


def define(space: dict[str, Any], tuning: TuneConfig, run: RunConfig, resources: TrialResources) -> Definition:
    for hook in run.callbacks or ():
        callback.check(hook)
    return Definition(
        space,
        dataclasses.replace(tuning, search_alg=None, scheduler=None),
        dataclasses.replace(run, stop=run.stop if isinstance(run.stop, Mapping) else None, progress_reporter=None),
        prepare_algorithms(space, tuning, _stopper(run.stop)),
        resources,
        strict=os.environ.get("TUNE_DISABLE_STRICT_METRIC_CHECKING", "0") != "1",
    )


def revise(
    old: Definition, space: dict[str, Any] | None, tuning: TuneConfig | None, resources: TrialResources, runs: int
) -> Definition:
    """Return the definition for a restore of a sweep that has had `runs` runs."""
    new = dataclasses.replace(old, resources=resources)
    if space is not None:
        before, after = spaces.constants(old.space), spaces.constants(space)
        searched = [_shown_dimensions(each) for each in (old.space, space)]
        if differing := {path for path, _ in searched[0].items() ^ searched[1].items()} | (
            before.keys() - after.keys()
        ):
            names = ", ".join(sorted(repr("/".join(map(str, path))) for path in differing))
            raise SpecError(
                f"a restore can correct or add constants, but not remove one or change what is searched: {names}"
            )
        changed = {path: value for path, value in after.items() if not _is_same_plain(before.get(path, ...), value)}
        new.space, new.corrections = space, {path: after[path] for path in (*old.corrections, *changed)}
    if tuning is not None:
        stopper = SpaceObjects(new.space).loads(old.algorithms).stopper
        new.algorithms, new.renewed_after = prepare_algorithms(new.space, tuning, stopper), runs
        new.tune_config = dataclasses.replace(tuning, search_alg=None, scheduler=None)
    return new


def changed_constants(old: Definition, space: dict[str, Any]) -> list[str]:
    """Describe each constant that is new or has changed. Values that JSON cannot hold are not compared."""
    before, changes = spaces.constants(old.space), []
    for path, value in spaces.constants(space).items():
        with contextlib.suppress(TypeError, ValueError):
            was = json.dumps(before[path]) if path in before else "absent"
            if (now := json.dumps(value)) != was:
                changes.append(f"{'/'.join(map(str, path))} was {was[:80]} and is now {now[:80]}")
    return changes


def prepare_algorithms(space: dict[str, Any], tuning: TuneConfig, stopper: Stopper | None) -> bytes:
    """Configure and pickle copies of the user's algorithms, so that the originals can be used again."""
    objects = SpaceObjects(space)
    given = Algorithms(tuning.search_alg or BasicVariantGenerator(), tuning.scheduler or FIFOScheduler(), stopper)
    algorithms: Algorithms = objects.loads(_pickled(objects, given))
    for algorithm in (algorithms.searcher, algorithms.scheduler):
        for name in ("metric", "mode"):
            own, common = getattr(algorithm, name, None), getattr(tuning, name)
            if isinstance(own, str) and common and own != common:
                raise SpecError(
                    f"TuneConfig has {name}={common!r}, but {type(algorithm).__name__} has {own!r}; give one"
                )
    other = "min" if tuning.mode == "max" else "max"
    if stopper and tuning.mode and (tuning.metric, other) in stopper._modes():
        raise SpecError(
            f"TuneConfig has mode={tuning.mode!r} for {tuning.metric!r}, but the stopper has {other!r}, and would "
            f"watch the worst values; give it mode={tuning.mode!r}"
        )
    configure(algorithms.searcher, tuning.metric, tuning.mode, copy.copy(space), num_samples=tuning.num_samples)
    algorithms.scheduler.set_search_properties(tuning.metric, tuning.mode)
    return _pickled(objects, algorithms)


def _pickled(objects: SpaceObjects, algorithms: Algorithms) -> bytes:
    try:
        return objects.dumps(algorithms)
    except Exception as error:
        trail, obstacle = pickling.culprit(vars(algorithms))
        raise pickling.PicklingError(
            f"cannot send the {trail} to the sweep's driver: a {type(obstacle).__name__} cannot be pickled "
            f"({error}). Create it on first use instead."
        ) from None


def _shown_dimensions(space: dict[str, Any]) -> dict[spaces.Path, str]:
    """Describe each dimension in text that is the same in every process, which a function's `repr` is not."""
    return {path: short(how, exact=True) for path, how in spaces.dimensions(space).items()}


def _is_same_plain(before: object, after: object) -> bool:
    try:
        return json.dumps(before) == json.dumps(after)
    except (TypeError, ValueError):
        return False


def _stopper(stop: object) -> Stopper | None:
    if isinstance(stop, Mapping):
        for name, value in stop.items():
            if not isinstance(name, str) or number_setting(value) is None:
                raise SpecError(
                    f"stop takes a number for each metric, as {{'val/accuracy': 0.9}} (got {name!r}: {value!r})"
                )
        return None
    if stop is None or isinstance(stop, Stopper):
        return stop
    if callable(stop) and not isinstance(stop, type):
        return FunctionStopper(stop)
    raise SpecError(f"stop should be a dict of thresholds, a function or a Stopper (got {stop!r})")
