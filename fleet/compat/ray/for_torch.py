"""Where `ray.train.torch` differs from `fleet.train.torch`."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from fleet.client.result import Result
from fleet.model import layout
from fleet.system.settings import absolute
from fleet.train import torch as fleet_torch
from fleet.train.config import RunConfig, refuse

if TYPE_CHECKING:
    from fleet.tune import Tuner

__all__ = ["TorchTrainer"]


class TorchTrainer(fleet_torch.TorchTrainer):
    """In earlier releases a trainer was a sweep of one trial, and so took Tune's callbacks and `stop`.

    With those, it is such a sweep here too.
    """

    def __init__(
        self, train_loop_per_worker: Callable[..., Any], *, run_config: RunConfig | None = None, **options: Any
    ) -> None:
        self._sweeps_config = None
        if run_config and (run_config._for_sweeps_only() or any(map(_is_for_sweeps, run_config.callbacks or ()))):
            self._sweeps_config, run_config = run_config, dataclasses.replace(run_config, callbacks=None)
        super().__init__(train_loop_per_worker, run_config=run_config, **options)

    def fit(self) -> Result:
        if self._sweeps_config is None:
            return super().fit()
        from fleet.tune import Tuner

        config, space = self._sweeps_config, {"train_loop_config": dict(self.train_loop_config or {})}
        (result,) = (self._unfinished(config, space) or Tuner(self, param_space=space, run_config=config)).fit()
        if result.error:
            raise result.error
        return result

    def _unfinished(self, config: RunConfig, space: dict[str, Any]) -> "Tuner | None":
        """The earlier sweep of this name, if it was cut short and has a checkpoint to go on from."""
        from fleet.tune import Tuner

        if not (config.name and config.storage_path):
            return None
        if not Tuner.can_restore(path := layout.run_folder(absolute(config.storage_path), config.name)):
            return None
        results = Tuner.restore(path).get_results()
        if len(results) != 1 or results[0].state == "succeeded" or results[0].checkpoint is None:
            return None
        tuner = Tuner.restore(path, self, resume_errored=results[0].state == "failed", param_space=space)
        tuner._require_same({"stop": config.stop} if isinstance(config.stop, Mapping) else {}, constants=True)
        return tuner

    @classmethod
    def can_restore(cls, path: object, storage_filesystem: None = None) -> bool:
        """Never, so that the program makes its trainer again. With the same name and storage_path, that resumes."""
        return False

    @classmethod
    def restore(cls, *_: object, **__: object) -> NoReturn:
        raise refuse("TorchTrainer.restore", "make the trainer again with the same name and storage_path, to resume it")


def _is_for_sweeps(callback: object) -> bool:
    module = sys.modules.get("fleet.tune.callback")
    return module is not None and isinstance(callback, module.Callback)
