"""A DeepSpeedTrial's micro-batches. The Trial takes them itself, so they are counted as it does."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fleet.compat.determined.pytorch import data, samplers
from fleet.compat.determined.pytorch.deepspeed.context import DeepSpeedTrialContext, make_data_parallel_mpu
from fleet.compat.determined.pytorch.deepspeed.trial import DeepSpeedTrial
from fleet.model.errors import ExperimentError
from fleet.train.torch.samplers import length_of


class Counted(Iterator[Any]):
    def __init__(self, batches: Iterable[Any], length: Callable[[Any], int], taken: int = 0) -> None:
        self._batches, self._length, self.taken, self.records = iter(batches), length, taken, 0

    def __next__(self) -> Any:
        batch = next(self._batches)
        self.taken, self.records = self.taken + 1, self.records + self._length(batch)
        return batch


class Loaders:
    """Every rank makes as many steps as the one with the fewest batches, since each step may involve them all."""

    def __init__(self, trial: DeepSpeedTrial, context: DeepSpeedTrialContext) -> None:
        self._trial, self._context = trial, context
        self.mpu = context._mpu or make_data_parallel_mpu(context.distributed)
        reads, micro_batches = self.mpu.should_build_data_loader, context.get_num_micro_batches_per_slot()
        self._training = trial.build_training_data_loader() if reads else None
        self._validation = trial.build_validation_data_loader() if reads else None
        own = [length_of(self._share(loader)) for loader in (self._training, self._validation)]
        training, validation = (
            min((length for length in lengths if length is not None), default=None)
            for lengths in zip(*context.distributed.allgather(own), strict=True)
        )
        self.epoch_length = training and max(1, training // micro_batches)
        self.validation_steps = (validation or 0) // (micro_batches if context.use_pipeline_parallel else 1)
        if not self.validation_steps:
            raise ExperimentError("the validation loader needs a length, and a whole batch for every rank")

    def training(self, taken: int) -> Counted | None:
        """The micro-batches that follow the first `taken` of this rank's."""
        loader = self._training
        if loader is None:
            return None
        if isinstance(loader, data.DataLoader):
            batches: Iterable[Any] = self._share(loader, repeat=True, skip=taken)
        else:
            skips = any(isinstance(stage, samplers.SkipSampler) for stage in data.stages(loader))
            batches = data.endless(loader, 0 if skips or self._context._skips_by_itself else taken)
        return Counted(batches, self._trial.get_batch_length, taken)

    def validation(self) -> Counted | None:
        loader = self._share(self._validation)
        return None if loader is None else Counted(loader, self._trial.get_batch_length)

    def _share(self, loader: Any, **options: Any) -> Any:
        if not isinstance(loader, data.DataLoader):
            if not (loader is None or self._context._takes_any_loader):
                raise ExperimentError(
                    "a DeepSpeedTrial's loaders must be determined.pytorch.DataLoader, which is divided among the "
                    "ranks; to divide one yourself, call context.disable_dataset_reproducibility_checks()"
                )
            return loader
        mpu = self.mpu
        return loader.get_data_loader(num_replicas=mpu.data_parallel_world_size, rank=mpu.data_parallel_rank, **options)
