"""How a prepared loader is shared out among ranks."""

import numpy
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    Sampler,
    WeightedRandomSampler,
)

from fleet.train import Session
from fleet.train.torch import (
    Accelerator,
    prepare_data_loader,
    set_accelerator,
)
from tests.train.helpers import rank


def epochs_of(make_loader, epochs=(None, None), world_size=2):
    """For each epoch, what each rank is given. The ranks' own random streams differ."""

    def loop():
        torch.manual_seed(rank())
        numpy.random.seed(rank())
        loader, seen = prepare_data_loader(make_loader()), []
        for epoch in epochs:
            if epoch is not None:
                loader.sampler.set_epoch(epoch)
            seen.append([int(item) for batch in loader for item in batch])
        return seen

    shares = []
    for number in range(world_size):
        with Session(loop, world_rank=number, world_size=world_size) as session:
            shares.append(session.run())
    return list(zip(*shares, strict=True))


def test_an_ordered_loader_is_dealt_out_evenly():
    assert epochs_of(lambda: DataLoader(range(5), 2)) == [([0, 2, 4], [1, 3])] * 2


def test_a_shuffling_loader_covers_the_data_once_in_a_new_order_each_epoch():
    first, second = epochs_of(lambda: DataLoader(range(20), 3, shuffle=True))
    assert sorted(first[0] + first[1]) == sorted(second[0] + second[1]) == list(range(20))
    assert first != second
    assert epochs_of(lambda: DataLoader(range(20), 3, shuffle=True), [1, 0]) == [second, first]


class Rotating(Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 10

    def __iter__(self):
        return iter(numpy.random.permutation(10) + 10 * self.epoch)


def test_a_users_own_sampler_is_shared_out_and_hears_the_epoch():
    for epoch, (left, right) in enumerate(epochs_of(lambda: DataLoader(range(20), 2, sampler=Rotating()))):
        assert sorted(left + right) == list(range(10 * epoch, 10 * epoch + 10))
    weighted = WeightedRandomSampler([1, 0] * 10, 10, replacement=False)
    for left, right in epochs_of(lambda: DataLoader(range(20), 2, sampler=weighted)):
        assert sorted(left + right) == list(range(0, 20, 2))


def test_code_written_for_several_ranks_runs_on_one():
    assert epochs_of(lambda: DataLoader(range(3), 2), [4], world_size=1) == [([0, 1, 2],)]
    assert epochs_of(lambda: DataLoader(range(9), 2, sampler=[7, 1]), [None], world_size=1) == [([7, 1],)]


def test_a_loader_that_cannot_be_shared_out_says_so():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(2))

    with pytest.warns(UserWarning, match="every rank gets all of it"):
        assert epochs_of(lambda: DataLoader(Stream()), [None]) == [([0, 1], [0, 1])]
    with pytest.raises(ValueError, match="add_dist_sampler=False"):
        epochs_of(lambda: DataLoader(range(4), batch_sampler=BatchSampler(range(4), 2, False)))


def test_a_prepared_loader_keeps_its_options_and_moves_nested_batches_to_the_device():
    def loop():
        set_accelerator(Accelerator("meta"))
        loader = DataLoader(range(10), 2, drop_last=True, collate_fn=lambda rows: {"x": [torch.tensor(rows), "tag"]})
        prepared = prepare_data_loader(loader)
        return len(prepared), prepared.batch_size, [(batch["x"][0].device.type, batch["x"][1]) for batch in prepared]

    with Session(loop, world_size=2) as session:
        assert session.run() == (2, 2, [("meta", "tag")] * 2)
