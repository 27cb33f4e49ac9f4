"""What a DeepSpeedTrial is given, and how its ranks divide the data."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fleet.compat.determined import core
from fleet.compat.determined.pytorch.context import PyTorchTrialContext
from fleet.compat.determined.util import merge_dicts
from fleet.launch.place import Place
from fleet.model.errors import ExperimentError


@dataclass
class ModelParallelUnit:
    data_parallel_rank: int
    data_parallel_world_size: int
    should_report_metrics: bool
    should_build_data_loader: bool


def make_data_parallel_mpu(dist_context: Place) -> ModelParallelUnit:
    return ModelParallelUnit(dist_context.rank, dist_context.size, True, True)


def make_deepspeed_mpu(topology: Any) -> ModelParallelUnit:
    """In a pipeline, the first stage reads the inputs and the last the labels."""
    is_an_end = topology.get_pipe_parallel_rank() in (0, topology.get_pipe_parallel_world_size() - 1)
    reads = is_an_end and topology.get_slice_parallel_rank() == 0
    return ModelParallelUnit(topology.get_data_parallel_rank(), topology.get_data_parallel_world_size(), True, reads)


def overwrite_deepspeed_config(base_ds_config: str | Mapping[str, Any], source_ds_dict: Mapping[str, Any]) -> Any:
    base = json.loads(Path(base_ds_config).read_bytes()) if isinstance(base_ds_config, str) else base_ds_config
    return merge_dicts(base, source_ds_dict)


class DeepSpeedTrialContext(PyTorchTrialContext):
    _core: core.Context
    _mpu: ModelParallelUnit | None = None
    _accumulates_by_itself = False
    use_pipeline_parallel = False

    def wrap_model_engine(self, model: Any) -> Any:
        """Have the engine saved. The first one's settings say how many records and passes a batch has."""
        from deepspeed import PipelineEngine

        if isinstance(model, PipelineEngine):
            self.use_pipeline_parallel, self._mpu = True, self._mpu or make_deepspeed_mpu(model.mpu)
        self.models.append(model)
        return model

    def set_mpu(self, mpu: ModelParallelUnit) -> None:
        self._mpu = mpu

    def disable_auto_grad_accumulation(self) -> None:
        """Have `train_batch` called once for a batch, and not once for each of its micro-batches."""
        self._accumulates_by_itself = True

    def get_train_micro_batch_size_per_gpu(self) -> int:
        return int(self._first_engine().train_micro_batch_size_per_gpu())

    def get_num_micro_batches_per_slot(self) -> int:
        return int(self._first_engine().gradient_accumulation_steps())

    train_micro_batch_size_per_gpu = _train_micro_batch_size_per_gpu = property(get_train_micro_batch_size_per_gpu)
    num_micro_batches_per_slot = property(get_num_micro_batches_per_slot)

    def _first_engine(self) -> Any:
        if not self.models:
            raise ExperimentError("the Trial has no engine yet; pass it through context.wrap_model_engine")
        return self.models[0]
