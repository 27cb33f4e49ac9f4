"""Sending a trainer's datasets from the submitter to each rank's `get_dataset_shard`."""

import contextlib
import copy
import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fleet.client import connection
from fleet.data import DataContext, DataError, DataIterator, Dataset
from fleet.data.dataset import of_plan
from fleet.data.iterator import RankInfo
from fleet.data.shard import Shard, role_of
from fleet.model.errors import SpecError
from fleet.store import documents
from fleet.store.objects.storage import open_storage
from fleet.system.step_timer import STEP_TIMER
from fleet.train import session as sessions
from fleet.train import upgrades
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
        """A copy to send to the ranks: datasets are counted and checked, and data in memory is moved to storage."""
        ranks = scaling.num_workers if isinstance(scaling.num_workers, int) else scaling.num_workers[-1]
        for name, dataset in self._datasets.items():
            if not dataset._counted().rows:
                raise DataError(f"dataset {name!r} has no rows; check its files and filters")
        if type(self._config).configure is DataConfig.configure:
            self._config.configure(self._datasets, ranks, None, None)
        shipped, backend = copy.copy(self), connection.current()
        backend.connect()
        storage = open_storage(backend.storage_url())
        shipped._datasets = {
            name: of_plan(dataset._counted().stored(storage), dataset.context)
            for name, dataset in self._datasets.items()
        }
        self._config.set_train_total_resources(ranks * scaling.num_cpus_per_worker, ranks * scaling.num_gpus_per_worker)
        return shipped

    def attach(self, session: RankSession) -> None:
        """On a rank: build its shards, and restore the positions that the last checkpoint recorded."""
        upgrades.require_upgraded_peers("dividing a dataset")
        greeting, config = session.link.greeting, self._config
        rank, ranks = greeting["world_rank"], greeting["world_size"]
        DataContext._current = self._context
        all_shards = config.configure(self._datasets, ranks, None, greeting["nodes"])
        if not isinstance(all_shards, list | tuple) or len(all_shards) < ranks:
            raise DataError(
                f"{type(config).__name__}.configure must return a list with a dict for each of {ranks} ranks"
            )
        session.datasets = dict(all_shards[rank])
        cpus = greeting["node_cpus"] * ranks / greeting["local_world_size"]
        shards: dict[str, _RankShard] = {}
        for name, given in all_shards[rank].items():
            if not isinstance(given, DataIterator):
                continue
            shard = given if isinstance(given, Shard) else Shard(given, role_of(name), flexible=False)
            peers = [own[name] for own in all_shards[:ranks] if isinstance(own.get(name), DataIterator)]
            uneven = name not in config._unequal_split_datasets and len({peer._plan.rows for peer in peers}) > 1
            fewest = min(peer.count() for peer in peers) if uneven else None
            shard._rank_info = RankInfo(
                f"dataset {name!r}", ranks, cpus, _device, config._exact_resume, fewest, _message_counts, _apart
            )
            session.datasets[name], shards[name] = shard, _RankShard(shard, peers, peers.index(given))
        session.stamp = lambda staged: _save_positions(shards, staged, stopping=session.link.counters.stopped)
        if greeting["resuming"] and (saved := Path(greeting["checkpoint"], POSITIONS_FILE)).exists():
            positions = documents.parse(saved.read_bytes(), "the checkpoint's record of its datasets")["datasets"]
            for name in shards.keys() & positions.keys():
                shards[name].restore(positions[name], first_rank=rank == 0)


@dataclass
class _RankShard:
    """A rank's shard among those of the same name. `configure` may have given each rank other data."""

    shard: Shard
    peers: list[DataIterator]
    number: int
    """This shard's index in `peers`."""

    def bookmark(self, *, stopping: bool) -> dict[str, Any]:
        bookmark = self.shard._checkpoint_state(stopping=stopping)
        plans = [[peer._plan.fingerprint, peer._plan.seed, peer._plan.grouping] for peer in self.peers]
        return bookmark if plans.count(plans[0]) == len(plans) else {**bookmark, "plans": plans}

    def restore(self, bookmark: Mapping[str, Any], *, first_rank: bool) -> None:
        """All ranks restore their position or none does, since unequal numbers of batches would hang them."""
        common = [bookmark["data"], bookmark["seed"], bookmark.get("grouping")]
        plans = bookmark.get("plans") or [common] * len(self.peers)
        if [plan[0] for plan in plans] == [peer._plan.fingerprint for peer in self.peers]:
            data, seed, grouping = plans[self.number]
            self.shard._restore_checkpoint(
                {**bookmark, "data": data, "seed": seed, "grouping": grouping}, first_rank=first_rank
            )
        elif first_rank:
            print(
                f"fleet: {self.shard._rank_info.name} has other data or another shuffle than when its position was "
                "saved, so it starts from its first epoch",
                file=sys.stderr,
            )


def _save_positions(shards: Mapping[str, _RankShard], staged: Path, *, stopping: bool) -> None:
    if any(staged.iterdir()):
        positions = {name: shard.bookmark(stopping=stopping) for name, shard in shards.items()}
        (staged / POSITIONS_FILE).write_text(json.dumps({"version": 1, "datasets": positions}))


def _message_counts() -> tuple[int, int]:
    current = sessions.current()
    return (current.reports, current.collectives) if current else (0, 0)


@contextlib.contextmanager
def _apart(name: str, has_rows: bool) -> Iterator[None]:
    """Let an evaluation set with fewer rows than ranks be scored under DDP. What would hang is refused."""
    if "torch" not in sys.modules or not sys.modules["torch"].distributed.is_initialized():
        yield
        return
    from fleet.train.torch.epoch_end import evaluating_with_idle_ranks

    steps = STEP_TIMER.steps
    with evaluating_with_idle_ranks(has_batch=has_rows) as possible:
        if possible:
            yield
    if not possible or STEP_TIMER.steps != steps:
        raise DataError(
            f"{name} has fewer rows than there are ranks, but its loop needs every rank for each batch; use more rows, "
            "or leave it out of datasets_to_split, so that every rank gets all of it"
        )


def _device() -> Any:
    from fleet.train.torch.accelerator import get_device

    return get_device()
