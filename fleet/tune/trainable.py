"""A trial as a class, whose loop Fleet runs."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from fleet.client.checkpoint import Checkpoint
from fleet.system import pickles
from fleet.tune.functions import get_context
from fleet.tune.resources import PlacementGroupFactory

_COUNTERS_FILE = ".fleet-trainable.json"
_STATE_FILE = "state.pkl"


class Trainable:
    """Define `setup` and `step` and, for checkpoints, `save_checkpoint` and `load_checkpoint`.

    A result with `done` ends the trial, and one with `should_checkpoint` is saved.
    """

    def __init__(self, config: dict[str, Any] | None = None) -> None:
        self.config = config or {}
        self._iteration = 0
        self.setup(self.config)

    def setup(self, config: dict[str, Any]) -> None:
        pass

    def step(self) -> dict[str, Any]:
        """One iteration. Returns its metrics."""
        raise NotImplementedError(f"{type(self).__name__} must define step()")

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, Any] | str | None:
        """Write files into the folder, or return a dict."""
        raise NotImplementedError(f"{type(self).__name__} must define save_checkpoint(checkpoint_dir) to be saved")

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Gets the dict that `save_checkpoint` returned, or else the folder."""
        raise NotImplementedError(f"{type(self).__name__} must define load_checkpoint(checkpoint) to be resumed")

    def cleanup(self) -> None:
        """Called when the trial ends, fails or is paused. An instance that is reset gets it after its last trial."""

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Under `reuse_actors`, make this instance ready for another trial in place of `setup`, and return True.

        After False, the instance is cleaned up and the trial gets a new one.
        """
        return False

    def _reset(self, config: dict[str, Any]) -> bool:
        former, self.config = self.config, config
        if is_reset := bool(self.reset_config(config)):
            self._iteration = 0
        else:
            self.config = former  # For `cleanup`.
        return is_reset

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> object:
        """What a trial with this config needs, as `with_resources` takes it. None is one CPU."""
        return None

    @property
    def iteration(self) -> int:
        """How many steps have been completed."""
        return self._iteration

    @property
    def training_iteration(self) -> int:
        return self._iteration

    @property
    def trial_id(self) -> str:
        return get_context().get_trial_id()

    @property
    def trial_name(self) -> str:
        return get_context().get_trial_name()

    @property
    def logdir(self) -> str:
        return get_context().get_trial_dir()

    @property
    def trial_resources(self) -> PlacementGroupFactory | None:
        return get_context().get_trial_resources()

    def get_config(self) -> dict[str, Any]:
        return self.config

    def train(self) -> dict[str, Any]:
        """Take a step, and count it."""
        result = self.step()
        if not isinstance(result, dict):
            raise TypeError(f"{type(self).__name__}.step() must return a dict of metrics, not {type(result).__name__}")
        self._iteration += 1
        return {"training_iteration": self._iteration, **result}

    def save(self, checkpoint_dir: str | os.PathLike[str] | None = None) -> Checkpoint:
        folder = Path(checkpoint_dir or tempfile.mkdtemp(prefix="checkpoint-"))
        folder.mkdir(parents=True, exist_ok=True)
        state = self.save_checkpoint(str(folder))
        if isinstance(state, dict):
            import cloudpickle

            (folder / _STATE_FILE).write_bytes(cloudpickle.dumps(state))
        elif state is not None and not (isinstance(state, str | os.PathLike) and Path(state) == folder):
            raise TypeError(
                f"save_checkpoint must write into its folder and return None, or return a dict; not {state!r}"
            )
        counters = {"version": 1, "iteration": self._iteration, "dict": isinstance(state, dict)}
        (folder / _COUNTERS_FILE).write_text(json.dumps(counters))
        return Checkpoint(folder)

    def restore(self, checkpoint_path: Checkpoint | str | os.PathLike[str]) -> None:
        checkpoint = checkpoint_path if isinstance(checkpoint_path, Checkpoint) else Checkpoint(checkpoint_path)
        with checkpoint.as_directory() as folder:
            own = Path(folder, _COUNTERS_FILE)
            counters = json.loads(own.read_text()) if own.exists() else {"iteration": 0, "dict": False}
            self._iteration = counters["iteration"]
            self.load_checkpoint(pickles.loads(Path(folder, _STATE_FILE).read_bytes()) if counters["dict"] else folder)

    def stop(self) -> None:
        self.cleanup()


def defines(kind: type[Trainable], name: str) -> bool:
    return any(name in vars(base) for base in kind.__mro__ if base is not Trainable)
