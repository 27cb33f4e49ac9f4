"""Dividing an IterableDataset that gives every rank the same samples.

It has no indices, so each rank reads all of it and keeps every n-th sample.
"""

import copy
import multiprocessing.queues
import queue
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, get_worker_info

from fleet.train.torch import parallel_models, rng
from fleet.train.torch.dataset_inspection import origin_of
from fleet.train.torch.samplers import keeps_state, length_of
from fleet.train.torch.shard_detection import Preview, Relation, ShardDetector

_QUEUES = (queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue)


class IterableSharder:
    """Decides whether an IterableDataset has to be divided among the ranks, and gives the dataset for each epoch."""

    def __init__(self, loader: DataLoader[Any], rank: int, world_size: int, seed: int) -> None:
        self._rank, self._world_size, self._seed = rank, world_size, seed
        self._name = type(loader.dataset).__name__
        self._begun: Iterator[Any] | None = None
        """The preview's samples and the rest of their iterator, since a stream may not be able to start again."""
        self._attributes: dict[str, Any] = {}
        self._divided: bool | None = None
        self._loader, origin = loader, origin_of(loader.dataset, rank)
        self._detector = ShardDetector(
            type(loader.dataset), rank, world_size, lambda: replace(self._preview(), origin=origin)
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_begun": None, "_attributes": {}}

    @staticmethod
    def applies_to(dataset: Any) -> bool:
        """torch divides a DataPipe, and Fleet its own datasets. What one rank takes from a queue, no other gets."""
        parts = vars(dataset).values()
        # By name, since importing fleet.data would load pyarrow.
        ours = any(kind.__module__ == "fleet.data.iterator" for part in parts for kind in type(part).__mro__)
        return not (ours or isinstance(dataset, IterDataPipe) or any(isinstance(part, _QUEUES) for part in parts))

    @property
    def is_decided(self) -> bool:
        return self._divided is not None

    def _relation(self) -> Relation:
        if (relation := self._detector.relation()) == "unexplained":
            relation = self._detector.agree(self._detector.explain(self._preview(), self._preview()))
            self._begun = None
        return relation

    @property
    def divided(self) -> bool:
        if self._divided is None:
            relation = self._detector.verdict(self._relation)
            if relation == "unexplained":
                raise ValueError(
                    f"the IterableDataset {self._name} gives other samples each time it is read, so there is no "
                    "telling whether the ranks have the same data; if they do, seed its random generator alike on all "
                    "ranks, and if each has its own, pass add_dist_sampler=False"
                )
            if relation == "reordered":
                raise ValueError(
                    f"the IterableDataset {self._name} gives the ranks the same samples in different orders, so it "
                    "cannot be divided among them; shuffle it with one seed on all ranks, or give each rank its own "
                    "part and pass add_dist_sampler=False"
                )
            self._divided = relation == "same"
            if self._rank == 0 and relation == "alone":
                warnings.warn("only rank 0 has prepared this loader; pass add_dist_sampler=False", stacklevel=2)
        return self._divided

    def batches(self, loader: DataLoader[Any], samples: int) -> int:
        """The largest number of batches that any rank gets. In training, every rank gets that many."""
        full, extra = divmod(samples, (loader.batch_size or 1) * self._world_size)
        return full + (extra > 0 and not loader.drop_last)

    def dataset_for(self, loader: DataLoader[Any], epoch: int) -> Any:
        dataset, divided = loader.dataset, self.divided
        begun, self._begun = self._begun, None
        # The script may have changed the dataset since the preview.
        changed = any(vars(dataset).get(name) is not value for name, value in self._attributes.items())
        if epoch > 0 or changed or hasattr(dataset, "set_epoch"):
            begun = None
        self._attributes = {}
        if begun is not None:
            dataset = _Continued(dataset, _samples=begun)
        if not divided:
            return dataset
        return _RankShare(
            dataset,
            _turn=(self._rank, self._world_size),
            _round=(loader.batch_size or 1) * self._world_size,
            _drop_last=loader.drop_last,
            _never_empty=not parallel_models.set_up_to_evaluate(),
            _seed=self._seed + epoch,
            _rng=None if begun is None else self._rng,
        )

    def _preview(self) -> Preview:
        # A dataset that shuffles must draw alike on every rank.
        loader, self._rng = self._loader, rng.seeded(self._seed)
        dataset: Any = loader.dataset
        if loader.num_workers:
            # In a worker, since the dataset may count on `worker_init_fn`, or open what must not be forked.
            previews = DataLoader(
                _Previewing(dataset, _seed=self._seed),
                batch_size=None,
                collate_fn=_unchanged,
                num_workers=loader.num_workers,
                worker_init_fn=loader.worker_init_fn,
                multiprocessing_context=loader.multiprocessing_context,
                generator=torch.Generator().manual_seed(self._seed),
            )
            (first,) = previews
            return Preview(first.fingerprints, length_of(dataset), first.fields)
        if keeps_state(dataset):
            before = copy.deepcopy(dataset.state_dict())
            with self._rng:
                preview = Preview.of(dataset, length_of(dataset))
            dataset.load_state_dict(before)
            return preview
        kept: list[Any] = []
        with self._rng:
            rest = iter(dataset)
            preview = Preview.of(_without_restart(rest), length_of(dataset), kept)
        self._begun, self._attributes = chain(kept, _without_restart(rest)), dict(vars(dataset))
        return preview


class _Wrapper(IterableDataset[Any]):
    """Forwards attributes to its dataset, since `worker_init_fn` may set them through `get_worker_info().dataset`."""

    def __init__(self, dataset: Any, **own: Any) -> None:
        vars(self).update(own, _wrapped=dataset)

    def __getattr__(self, name: str) -> Any:
        if name == "_wrapped" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._wrapped, name, value)

    def __len__(self) -> int:
        return len(self._wrapped)


class _Continued(_Wrapper):
    _samples: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self._samples


class _Previewing(_Wrapper):
    def __iter__(self) -> Iterator[Preview]:
        if (worker := get_worker_info()) and worker.id == 0:
            with rng.seeded(self._seed):
                preview = Preview.of(self._wrapped, None)
            yield preview


class _RankShare(_Wrapper):
    ended = False
    """The dataset has run out, though this rank may have yet to find that out from a short batch."""

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        rank, ranks = self._turn
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        streams = self._rng or rng.seeded(self._seed * workers + number)
        vars(self).update(_seed=self._seed + 1, ended=False)  # A persistent worker keeps its copy for the next epoch.
        turn = (rank - number) % ranks  # So that the samples left over by several workers go to different ranks.
        with streams:
            samples = iter(self._wrapped)
        empty = True
        while not self.ended:
            own, count, first = [], 0, None
            with streams:
                for count, sample in enumerate(islice(samples, self._round), 1):
                    first = sample if count == 1 else first
                    if (count - 1) % ranks == turn:
                        own.append(sample)
            vars(self)["ended"] = count < self._round
            if self.ended and self._drop_last:
                return
            yield from [first] if count and empty and not own and self._never_empty and number == 0 else own
            empty = False


def has_ended(dataset: Any) -> bool:
    return isinstance(dataset, _RankShare) and dataset.ended


def _without_restart(samples: Iterator[Any]) -> Iterator[Any]:
    """Reads an iterator without calling its `__iter__`, which in a dataset that is its own iterator starts again."""
    return iter(lambda: next(samples), object())


def _unchanged(preview: Any) -> Any:
    return preview
