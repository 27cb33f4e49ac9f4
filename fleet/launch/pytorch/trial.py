"""The classes that users derive from."""

from typing import Any, ClassVar, Self

from torch.utils.data import DataLoader

from fleet.launch.pytorch.context import PyTorchTrialContext
from fleet.launch.pytorch.reducers import Reducer
from fleet.system.torch_internals import tree_leaves


class PyTorchCallback:
    """Hooks run on every rank, unless they say otherwise. Each rank's `state_dict` is saved with each checkpoint."""

    _other_hooks: ClassVar[tuple[str, ...]] = ()
    """Further names that are not misspellings, because a base class calls them."""

    def on_trial_startup(self, first_batch_idx: int, checkpoint_uuid: str | None) -> None:
        """In each attempt, once its checkpoint, if any, has been loaded. The second argument is that one's path."""

    def on_training_start(self) -> None:
        pass

    def on_training_epoch_start(self, epoch_idx: int) -> None:
        pass

    def on_training_epoch_end(self, epoch_idx: int) -> None:
        pass

    def on_training_workload_end(self, avg_metrics: dict[str, Any], batch_metrics: list[dict[str, Any]]) -> None:
        """Before each result, with the metrics since the last: over all ranks, and of this rank's batches."""

    def on_validation_start(self) -> None:
        pass

    def on_validation_epoch_start(self) -> None:
        pass

    def on_validation_epoch_end(self, outputs: list[Any]) -> None:
        """With what `evaluate_batch` returned on this rank."""

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        pass

    def on_checkpoint_save_start(self, checkpoint: dict[str, Any]) -> None:
        """What is put into the dict comes back to `on_checkpoint_load_start`."""

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None:
        pass

    def on_checkpoint_write_end(self, checkpoint_dir: str) -> None:
        """On rank 0. Files that are added to the folder become part of the checkpoint."""

    def on_checkpoint_upload_end(self, uuid: str) -> None:
        """With the checkpoint's name, once this rank's files are in storage, which training then waits for."""

    def on_trial_shutdown(self) -> None:
        """When the trial closes: it has finished, or is paused, or its scheduler has stopped it. Not after an error."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


class PyTorchTrial:
    """In `__init__`, pass each model through `context.wrap_model` and each optimizer through `wrap_optimizer`."""

    _context_class: ClassVar[type[PyTorchTrialContext]] = PyTorchTrialContext
    _built_with: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        trial = super().__new__(cls)
        trial._built_with = args, kwargs  # So that a checkpoint can say how to build it again.
        return trial

    def __init__(self, context: PyTorchTrialContext) -> None:
        self.context = context

    @classmethod
    def _entry_points(cls) -> tuple[Any, Any]:
        """The `init` and the `Trainer` that run this class when an entrypoint names it."""
        from fleet.launch.pytorch.trainer import Trainer, init

        return init, Trainer

    def build_training_data_loader(self) -> DataLoader[Any]:
        """Over the whole dataset, with `context.get_per_slot_batch_size()`. Fleet shares it out."""
        raise NotImplementedError(f"{type(self).__name__} must define build_training_data_loader()")

    def build_validation_data_loader(self) -> DataLoader[Any]:
        raise NotImplementedError(f"{type(self).__name__} must define build_validation_data_loader()")

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Any:
        """Call `context.backward` and `context.step_optimizer`. Returns the loss, or a dict of metrics."""
        raise NotImplementedError(f"{type(self).__name__} must define train_batch(batch, epoch_idx, batch_idx)")

    def evaluate_batch(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """This batch's metrics."""
        raise NotImplementedError(f"{type(self).__name__} must define evaluate_batch(batch, batch_idx)")

    def evaluate_full_dataset(self, data_loader: DataLoader[Any]) -> dict[str, Any]:
        """Instead of `evaluate_batch`. It runs on rank 0 alone."""
        raise NotImplementedError(f"{type(self).__name__} must define evaluate_full_dataset(data_loader)")

    def evaluation_reducer(self) -> Reducer | dict[str, Reducer]:
        """How batches' metrics become one: the same for all, or by name."""
        return Reducer.AVG

    def get_batch_length(self, batch: Any) -> int:
        """How many records a batch from an `IterableDataset` holds. By default, the length of its first array."""

        leaves = tree_leaves(dict(batch) if hasattr(batch, "keys") else batch)
        return next((len(leaf) for leaf in leaves if getattr(leaf, "ndim", 0)), 1)

    def build_callbacks(self) -> dict[str, PyTorchCallback]:
        return {}


def overrides(thing: object, base: type, name: str) -> bool:
    return getattr(type(thing), name) is not getattr(base, name)


class Hooks:
    """A trial's callbacks, by name."""

    def __init__(self, trial: PyTorchTrial) -> None:
        self.callbacks = trial.build_callbacks()
        if not (
            isinstance(self.callbacks, dict) and all(isinstance(c, PyTorchCallback) for c in self.callbacks.values())
        ):
            raise TypeError(f"build_callbacks() must return a dict of PyTorchCallbacks, not {self.callbacks!r}")
        for callback in self.callbacks.values():
            for name in dir(type(callback)):
                if name.startswith("on_") and not hasattr(PyTorchCallback, name) and name not in callback._other_hooks:
                    from fleet.model.fields import unknown_key

                    problem = unknown_key((name,), dir(PyTorchCallback)).replace("key", "hook", 1)
                    raise TypeError(f"{type(callback).__name__} has an {problem}, which would never be called")

    def call(self, name: str, *arguments: Any) -> None:
        for callback in self.callbacks.values():
            getattr(callback, name)(*arguments)

    def load(self, checkpoint: dict[str, Any], states: dict[str, Any]) -> None:
        self.call("on_checkpoint_load_start", checkpoint)
        for name, callback in self.callbacks.items():
            if name in states:
                callback.load_state_dict(states[name])

    def listen_to(self, name: str) -> bool:
        return any(overrides(callback, PyTorchCallback, name) for callback in self.callbacks.values())
