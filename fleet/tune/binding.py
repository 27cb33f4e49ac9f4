"""`with_parameters` and `with_resources`, which bind large objects and resources to a trainable."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from fleet.train.trainer import DataParallelTrainer
from fleet.tune.engine.trial_spec import bundle_fields
from fleet.tune.script import Script
from fleet.tune.trainable import Trainable, defines


@dataclass(frozen=True)
class Bound:
    trainable: Any
    parameters: dict[str, Any] = field(default_factory=dict)
    resources: object = None

    def __call__(self, config: dict[str, Any]) -> Any:
        """Call the trainable as a trial would, so that it can be tried outside a sweep."""
        return self.whole()(config)

    def whole(self) -> Callable[..., Any]:
        """The function or the class, with its parameters in place."""
        inner, parameters = self.trainable, self.parameters
        if not parameters:
            return inner  # type: ignore[no-any-return]
        if is_class(inner):
            return type(
                inner.__name__, (inner,), {"setup": lambda self, config: inner.setup(self, config, **parameters)}
            )
        return functools.partial(inner, **parameters)


def with_parameters(trainable: Any, **kwargs: Any) -> Bound:
    """Pass these to each trial's function, or to its class's `setup`. They are stored once for all trials."""
    bound = as_bound(trainable)
    inner, parameters = bound.trainable, {**bound.parameters, **kwargs}
    if not callable(inner):
        raise TypeError(f"with_parameters is for functions and Trainable classes, not a {type(inner).__name__}")
    target, leading = (inner.setup, (None, None)) if is_class(inner) else (inner, (None,))
    try:
        inspect.signature(target).bind_partial(*leading, **parameters)
    except TypeError as error:
        raise TypeError(
            f"{getattr(target, '__qualname__', target)} cannot take a config and {sorted(parameters)}: {error}"
        ) from None
    return replace(bound, parameters=parameters)


def with_resources(trainable: Any, resources: object) -> Bound:
    """What each trial reserves: a dict, a `PlacementGroupFactory`, or a function that makes one from the config."""
    bound = as_bound(trainable)
    if isinstance(bound.trainable, DataParallelTrainer):
        raise TypeError(
            "a trainer's resources are in its ScalingConfig; search them with param_space['scaling_config']"
        )
    if not callable(resources):
        bundle_fields(resources)
    return replace(bound, resources=resources)


def as_bound(trainable: Any) -> Bound:
    if isinstance(trainable, Bound):
        return trainable
    if isinstance(trainable, str | list):
        raise TypeError(f"to run a script or a command in each trial, pass tune.Script({trainable!r})")
    known = isinstance(trainable, Script | DataParallelTrainer) or is_class(trainable)
    if not known and (isinstance(trainable, type | Trainable) or not callable(trainable)):
        raise TypeError(f"a trainable is a function, a subclass of Trainable, a trainer or a Script; not {trainable!r}")
    return Bound(trainable)


def can_save(trainable: Any) -> bool:
    return is_class(trainable) and defines(trainable, "save_checkpoint")


def is_class(trainable: object) -> bool:
    return isinstance(trainable, type) and issubclass(trainable, Trainable)
