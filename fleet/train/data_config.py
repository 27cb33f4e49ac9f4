"""How a trainer's datasets are divided among its ranks."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from fleet.data import DataContext, DataError, DataIterator, Dataset, ExecutionOptions, ExecutionResources
from fleet.data.shard import Shard, role_of


class DataConfig:
    """Subclass it and override `configure` to divide them another way."""

    # For subclasses that never call our __init__.
    _datasets_to_split: Literal["all"] | Sequence[str] = "all"
    _execution_options: ExecutionOptions | Mapping[str, ExecutionOptions] | None = None
    _enable_shard_locality = True
    _unequal_split_datasets: Sequence[str] = ()
    _exact_resume: bool | None = None
    _train_resources = ExecutionResources()

    def __init__(
        self,
        datasets_to_split: Literal["all"] | Sequence[str] = "all",
        execution_options: ExecutionOptions | Mapping[str, ExecutionOptions] | None = None,
        enable_shard_locality: bool = True,
        *,
        unequal_split_datasets: Sequence[str] = (),
        exact_resume: bool | None = None,
    ) -> None:
        if datasets_to_split != "all" and not isinstance(datasets_to_split, list | tuple):
            raise TypeError(f"datasets_to_split must be 'all' or a list of names, not {datasets_to_split!r}")
        if not isinstance(unequal_split_datasets, list | tuple):
            raise TypeError(f"unequal_split_datasets must be a list of names, not {unequal_split_datasets!r}")
        if datasets_to_split != "all" and (whole := set(unequal_split_datasets) - set(datasets_to_split)):
            raise ValueError(f"{sorted(whole)} are in unequal_split_datasets, but not in datasets_to_split")
        self._datasets_to_split, self._unequal_split_datasets = datasets_to_split, unequal_split_datasets
        self._execution_options, self._enable_shard_locality = execution_options, enable_shard_locality
        self._exact_resume = exact_resume

    @staticmethod
    def default_ingest_options() -> ExecutionOptions:
        """A copy of the current `DataContext`'s execution options."""
        return copy.deepcopy(DataContext.get_current().execution_options)

    def set_train_total_resources(self, num_train_cpus: float, num_train_gpus: float) -> None:
        """Called by the trainer with its ranks' resources, which readers then leave alone."""
        self._train_resources = ExecutionResources(num_train_cpus, num_train_gpus)

    def configure(
        self,
        datasets: Mapping[str, Dataset],
        world_size: int,
        worker_handles: None,
        worker_node_ids: Sequence[str] | None,
        **kwargs: Any,
    ) -> list[dict[str, DataIterator]]:
        """Return each rank's iterators, by name. Every rank calls this. `worker_handles` is always None."""
        shards: list[dict[str, DataIterator]] = [{} for _ in range(world_size)]
        hints = worker_node_ids if self._enable_shard_locality else None
        for name, given in datasets.items():
            dataset = copy.copy(given)
            dataset.context = DataContext(self._options(name))
            if self._datasets_to_split == "all" or name in self._datasets_to_split:
                iterators = self._split(name, dataset, world_size, hints)
            else:
                iterators = [dataset.iterator() for _ in shards]
            for shard, iterator in zip(shards, iterators, strict=True):
                shard[name] = iterator
        return shards

    def _split(self, name: str, dataset: Dataset, ranks: int, hints: Sequence[str] | None) -> list[DataIterator]:
        role, flexible = role_of(name), name not in self._unequal_split_datasets
        try:
            too_few = dataset._counted().rows < ranks
            equal = flexible and not (too_few and role == "evaluation")
            iterators = dataset.streaming_split(ranks, equal=equal, locality_hints=hints)
        except DataError as error:
            raise DataError(f"dataset {name!r}: {error}") from None
        return [Shard(iterator, role, flexible=flexible) for iterator in iterators]

    def _names(self) -> set[str]:
        split = () if self._datasets_to_split == "all" else self._datasets_to_split
        optioned = self._execution_options if isinstance(self._execution_options, Mapping) else ()
        return {*split, *optioned, *self._unequal_split_datasets}

    def _options(self, name: str) -> ExecutionOptions:
        given = self._execution_options
        chosen = given.get(name) if isinstance(given, Mapping) else given
        options = copy.deepcopy(chosen) if chosen else self.default_ingest_options()
        if options.is_resource_limits_default():
            options.exclude_resources = options.exclude_resources.add(self._train_resources)
        return options
