"""A trainer's datasets, on their way from the submitter to each rank's `get_dataset_shard`."""

import copy
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fleet.client import connection
from fleet.data import DataContext, DataError, DataIterator, Dataset
from fleet.data.dataset import of_plan
from fleet.data.iterator import Seat
from fleet.model.errors import SpecError
from fleet.store import documents
from fleet.train.config import ScalingConfig
from fleet.train.data_config import DataConfig
from fleet.train.session import RankSession

POSITIONS_FILE = ".fleet-data.json"


class Ingest:
    def __init__(self, datasets: Mapping[str, Dataset], config: DataConfig) -> None:
        if not isinstance(config, DataConfig):
            raise TypeError(f"dataset_config must be a DataConfig, not {type(config).__name__}")
        for name, dataset in datasets.items():
            if not isinstance(dataset, Dataset):
                raise TypeError(
                    f"dataset {name!r} is a {type(dataset).__name__}; make it a fleet.data.Dataset, as with "
                    "fleet.data.from_torch, from_pandas or from_huggingface"
                )
        if unknown := sorted(config._names() - datasets.keys()):
            raise SpecError(f"dataset_config names {unknown}, but the datasets are {list(datasets)}")
        self._datasets, self._config = datasets, config
        self._context = copy.deepcopy(DataContext.get_current())

    def for_shipping(self, scaling: ScalingConfig) -> "Ingest":
        """Counted, checked, and with what was in memory put in storage."""
        ranks = scaling.num_workers if isinstance(scaling.num_workers, int) else scaling.num_workers[-1]
        for name, dataset in self._datasets.items():
            if not dataset._counted().rows:
                raise DataError(f"dataset {name!r} has no rows; check its files and filters")
        if type(self._config).configure is DataConfig.configure:
            self._config.configure(self._datasets, ranks, None, None)
        shipped, fleet = copy.copy(self), connection.current()
        with fleet.using():
            shipped._datasets = {
                name: of_plan(dataset._counted().stored(fleet.storage()), dataset.context)
                for name, dataset in self._datasets.items()
            }
        self._config.set_train_total_resources(ranks * scaling.num_cpus_per_worker, ranks * scaling.num_gpus_per_worker)
        return shipped

    def attach(self, session: RankSession) -> None:
        """On a rank: take its shards, and put them where the run's last checkpoint left them."""
        greeting, config = session.link.greeting, self._config
        rank, ranks = greeting["world_rank"], greeting["world_size"]
        DataContext._current = self._context
        everyones = config.configure(self._datasets, ranks, None, greeting["nodes"])
        if not isinstance(everyones, list | tuple) or len(everyones) < ranks:
            raise DataError(
                f"{type(config).__name__}.configure must return a list with a dict for each of {ranks} ranks"
            )
        session.datasets = dict(everyones[rank])
        shards = {name: shard for name, shard in session.datasets.items() if isinstance(shard, DataIterator)}
        cpus = greeting["node_cpus"] * ranks / greeting["local_world_size"]
        for name, shard in shards.items():
            peers = [own[name] for own in everyones[:ranks] if isinstance(own.get(name), DataIterator)]
            uneven = name not in config._unequal_split_datasets and len({peer._plan.rows for peer in peers}) > 1
            fewest = min(peer.count() for peer in peers) if uneven else None
            shard._seat = Seat(f"dataset {name!r}", ranks, cpus, _device, config._exact_resume, fewest)
        session.stamp = lambda staged: _record(shards, staged)
        if greeting["resuming"] and (saved := Path(greeting["checkpoint"], POSITIONS_FILE)).exists():
            positions = documents.parse(saved.read_bytes(), "the checkpoint's record of its datasets")["datasets"]
            for name in shards.keys() & positions.keys():
                _restore(shards[name], positions[name], say=rank == 0)


def _record(shards: Mapping[str, DataIterator], staged: Path) -> None:
    if any(staged.iterdir()):
        positions = {name: shard._bookmark() for name, shard in shards.items()}
        (staged / POSITIONS_FILE).write_text(json.dumps({"version": 1, "datasets": positions}))


def _restore(shard: DataIterator, bookmark: Mapping[str, Any], *, say: bool) -> None:
    try:
        shard._open_at(bookmark)
    except DataError as error:
        if say:
            print(f"fleet: {error}, so it starts from its first epoch", file=sys.stderr)


def _device() -> Any:
    from fleet.train.torch import get_device

    return get_device()
