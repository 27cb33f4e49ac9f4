"""The private names of Lightning and torchmetrics that Fleet uses. `packages.package_of` refuses untested versions."""

import contextlib
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give one object another attribute or method for a while."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


def wrapped(owner: object, name: str, wrapper: Any) -> AbstractContextManager[None]:
    """For a while, call `wrapper(method, ...)` in place of one object's method."""
    return replaced(owner, name, functools.partial(wrapper, getattr(owner, name)))


def restore_wrapped(trainer: Any, wrapper: Any) -> AbstractContextManager[None]:
    """Wrap the method that loads a checkpoint's weights and callbacks."""
    return wrapped(trainer._checkpoint_connector, "_restore_modules_and_callbacks", wrapper)


def wrap_sampler_injection(trainer: Any, wrapper: Any) -> None:
    """Wrap the method that gives each loader a DistributedSampler."""
    connector = trainer._data_connector
    connector._prepare_dataloader = functools.partial(wrapper, connector._prepare_dataloader)


def synchronous_saves(strategy: Any, package: Any) -> AbstractContextManager[None]:
    if isinstance(strategy._checkpoint_io, package.plugins.AsyncCheckpointIO):
        return replaced(strategy, "_checkpoint_io", strategy.checkpoint_io.checkpoint_io)
    return contextlib.nullcontext()


def starts_processes(strategy: Any, package: Any) -> bool:
    return isinstance(strategy, package.strategies.DDPStrategy) and strategy._start_method != "popen"


def loaders_of(loop: Any) -> list[Any]:
    return list(loop._combined_loader.flattened)


def running_loop(trainer: Any) -> Any:
    return trainer._active_loop


def logged_values(loop: Any) -> Any:
    """A dict of the running totals behind `self.log`."""
    return loop._results


def training_data_has_length(trainer: Any) -> bool:
    return trainer.fit_loop._data_fetcher.length is not None


def stop_restarting(trainer: Any) -> None:
    """A restarting loop allows for a half-finished batch or epoch, and skips its validation and scheduler steps."""
    trainer.fit_loop._restarting = False
    trainer.fit_loop.epoch_loop.restarting = False


def reopen_training_data(trainer: Any) -> None:
    """Have Lightning open the loader again after `set_epoch`. It has opened it already, in epoch 0's order."""
    trainer.fit_loop._resuming_from_checkpoint = False


def metric_defaults(metric: Any) -> dict[str, Any]:
    """The values of a torchmetrics Metric's states before any update."""
    return dict(metric._defaults)


def metric_state(metric: Any) -> dict[str, Any]:
    return {name: getattr(metric, name) for name in (*metric._defaults, "_update_count")}
