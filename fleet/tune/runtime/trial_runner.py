"""What runs in a trial's process: the user's function with the trial's config, or the loop around their class."""

import inspect
import json
import signal
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from fleet import train
from fleet.model.metrics import as_number
from fleet.system import pickles
from fleet.train import session, staging
from fleet.train.trial_progress import Halt, TrialProgress
from fleet.tune.binding import Bound, is_class
from fleet.tune.engine.params import SpaceObjects
from fleet.tune.trainable import Trainable, defines

DEFAULT_METRIC = "_metric"
"""The name of a bare number that a function returns."""


@dataclass
class FunctionRunner:
    objects: SpaceObjects
    function: Callable[..., Any]

    def __call__(self) -> None:
        _, progress = _session()
        value = session.call(self.function, _config(self.objects))
        if inspect.isgenerator(value):
            for each in value:
                train.report(_as_metrics(each))
        elif value is not None:
            progress.leaving = True
            train.report({**_as_metrics(value), "done": True})


@dataclass
class LoopRunner:
    """Runs a trainer's function on each rank of a trial."""

    objects: SpaceObjects
    function: Callable[..., Any]
    defaults: Mapping[str, Any] | None

    def __call__(self) -> Any:
        chosen = _config(self.objects).get("train_loop_config", {})
        return session.call(self.function, _merged(self.defaults or {}, chosen))


@dataclass
class ClassRunner:
    objects: SpaceObjects
    kind: type[Trainable]
    frequency: int
    at_end: bool

    def __call__(self) -> None:
        instance = self.kind(_config(self.objects))
        try:
            self.run(instance)
        finally:
            instance.cleanup()
        _die_if_terminated()

    def run(self, instance: Trainable) -> None:
        _, progress = _session()
        if checkpoint := train.get_checkpoint():
            instance.restore(checkpoint)
        if defines(self.kind, "save_checkpoint") and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, progress.terminate)
        self._loop(instance, progress)

    def _loop(self, instance: Trainable, progress: TrialProgress) -> None:
        saved = True
        try:
            while not (progress.leaving or progress.terminated or train.should_checkpoint_and_stop()):
                result = instance.train()
                progress.leaving = bool(result.get("done"))
                due = self.frequency and instance.iteration % self.frequency == 0
                saved = bool(due or result.get("should_checkpoint") or (progress.leaving and self.at_end))
                with tempfile.TemporaryDirectory() as folder:
                    train.report({**result, "done": progress.leaving}, instance.save(folder) if saved else None)
                if progress.save_wanted and not saved:
                    saved = self._save_last(instance, progress)
            wanted = not progress.leaving
        except Halt as halt:
            wanted = self.at_end or not halt.final
        if wanted and not saved:
            self._save_last(instance, progress)

    def _save_last(self, instance: Trainable, progress: TrialProgress) -> bool:
        """Add a checkpoint to the result that has just been reported."""
        if defines(self.kind, "save_checkpoint"):
            with tempfile.TemporaryDirectory() as folder:
                draft = staging.copy_of(Path(instance.save(folder).path), may_be_empty=False)
                _session()[0].emit(progress.last, draft, report=False, name=f"checkpoint_{progress.iteration:06d}")
        return True


@dataclass
class ReusedRunner:
    """Runs trial after trial of a function or a class in one process, whose globals therefore carry over.

    Parameters and the space's objects are unpickled for each trial, since one that trains a model from there in place
    would otherwise hand it to the next.
    """

    objects: bytes
    trainable: Any
    parameters: bytes
    """A `Bound` that lacks the trainable."""
    frequency: int
    at_end: bool
    _instance: Trainable | None = None

    reuses_process: ClassVar[bool] = True
    """This has `workers.child.rank` offer the process for another trial."""

    def __call__(self) -> None:
        (objects,) = pickles.loads(self.objects)
        if not is_class(self.trainable):
            FunctionRunner(objects, self._whole())()
        elif not defines(self.trainable, "reset_config"):
            ClassRunner(objects, self._whole(), self.frequency, self.at_end)()
        else:
            if self._instance is None or not self._instance._reset(_config(objects)):
                self.release()
                self._instance = self._whole()(_config(objects))
            ClassRunner(objects, self.trainable, self.frequency, self.at_end).run(self._instance)
            if _session()[1].terminated:
                self.release()
                _die_if_terminated()

    def release(self) -> bool:
        instance, self._instance = self._instance, None
        if instance is not None:
            instance.cleanup()
        return instance is not None

    def _whole(self) -> Any:
        (bound,) = pickles.loads(self.parameters)
        return Bound(self.trainable, bound.parameters).whole()


def _die_if_terminated() -> None:
    """A clean exit would pass for the end of the trial's work."""
    if _session()[1].terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _session() -> tuple[session.RankSession, TrialProgress]:
    current = session.current()
    assert current
    assert current.progress
    return current, current.progress


def _config(objects: SpaceObjects) -> dict[str, Any]:
    _, progress = _session()
    return objects.decode(json.loads(progress.trial["params"]), progress.trial["pickled"])


def _as_metrics(value: Any) -> Mapping[str, Any]:
    if isinstance(value, Mapping):
        return value
    if (number := as_number(value)) is not None:
        return {DEFAULT_METRIC: number}
    raise TypeError(f"a trial's function may return or yield a dict of metrics or a number, not {type(value).__name__}")


def _merged(defaults: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(defaults)
    for key, value in chosen.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both else value
    return merged
