"""Prepared loaders that resume, and ranks that hold different amounts."""

import io
import itertools
import os
import pickle
import random
import signal
import warnings
import weakref

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    WeightedRandomSampler,
)

from fleet import train
from fleet.model.errors import FormatError
from fleet.train import Session
from fleet.train.torch import (
    TorchTrainer,
    load_state,
    prepare_data_loader,
    prepare_model,
    save_state,
)
from tests.train.helpers import by_rank, finished, rank, trainer
from tests.train.test_loader_shares import Rotating


def prepared(make_loader, number=0, world_size=1, **options):
    """As that rank would have it."""
    with Session(
        lambda: prepare_data_loader(make_loader(), **options), world_rank=number, world_size=world_size
    ) as own:
        return own.run()


def gang(make_loader, world_size, state=None, **options):
    loaders = [prepared(make_loader, number, world_size, **options) for number in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    return loaders


def take(loader, batches=None):
    return [item for batch in itertools.islice(loader, batches) for item in batch.tolist()]


def stored(loader):
    file = io.BytesIO()
    torch.save(loader.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def distributed_sampler(rows, **options):
    return DistributedSampler(rows, train.get_context().get_world_size(), rank(), **options)


class Recorded(Dataset):
    def __init__(self):
        self.read = []

    def __len__(self):
        return 23

    def __getitem__(self, index):
        self.read.append(index)
        return index


SAMPLING = {
    "in order": lambda rows: {},
    "shuffled": lambda rows: {"shuffle": True},
    "own generator": lambda rows: {"sampler": RandomSampler(rows, True, 600, torch.Generator().manual_seed(rank()))},
    "weighted": lambda rows: {"sampler": WeightedRandomSampler([1] * 23, 23, replacement=False)},
    "own class": lambda rows: {"sampler": Rotating()},
    "distributed": lambda rows: {"sampler": distributed_sampler(rows, seed=5)},
}


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("sampling", SAMPLING)
def test_one_ranks_state_gives_every_rank_the_rest_unread_and_the_same_later_epochs(sampling, world_size, sets_epoch):
    def make():
        return DataLoader(rows := Recorded(), 2, **SAMPLING[sampling](rows))

    def begin(loader, epoch):
        if sets_epoch:
            loader.sampler.set_epoch(epoch % 2)
        return iter(loader)

    calm = gang(make, world_size)
    for loader in calm:
        take(begin(loader, 0))
    passes = [begin(loader, 1) for loader in calm]
    for batches in passes:
        take(batches, 2)
    state = stored(calm[-1])
    assert len(pickle.dumps(state)) < 500
    for resumed, loader, batches in zip(gang(make, world_size, state), calm, passes, strict=True):
        assert take(begin(resumed, 1)) == take(batches) == resumed.dataset.read != []
        assert take(begin(resumed, 2)) == take(begin(loader, 2))


@pytest.mark.parametrize("sampling", ["shuffled", "weighted", "distributed"])
@pytest.mark.parametrize("sizes", [(1, 3, 2), (2, 1, 4), (4, 3, 3)], ids=str)
def test_the_rest_of_an_epoch_is_divided_afresh_at_other_world_and_batch_sizes(sampling, sizes):
    state, seen = None, []
    for world_size, batch_size, steps in zip(sizes, (2, 3, 4), (1, 1, None), strict=True):
        loaders = gang(
            lambda n=batch_size: DataLoader(range(23), n, **SAMPLING[sampling](range(23))), world_size, state
        )
        shares = [take(loader, steps) for loader in loaders]
        assert len(set(map(len, shares))) == 1
        seen += itertools.chain(*shares)
        state = stored(loaders[0])
    assert set(seen) == set(range(23))
    assert len(seen) - 23 < sizes[-1]


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"shuffle": False}], ids=str)
@pytest.mark.parametrize("rows", [range(1), range(11)], ids=str)
def test_a_users_distributed_sampler_gives_what_it_would_unprepared_when_padded(rows, options):
    for number in range(3):
        sampler = DistributedSampler(rows, 3, number, seed=7, **options)
        plain = DataLoader(rows, 2, sampler=sampler)
        loader = prepared(lambda plain=plain: plain, number, 3, uneven="pad")
        for epoch in (4, 4, 0):
            sampler.set_epoch(epoch)
            assert (take(loader), len(loader), loader.sampler) == (take(plain), len(plain), sampler)


def test_a_pass_after_a_break_is_whole_and_a_state_after_it_is_the_place():
    def resumed(state, epoch=None):
        (loader,) = gang(lambda: DataLoader(range(6), 2), 1, state)
        if epoch is not None:
            loader.sampler.set_epoch(epoch)
        return take(loader), take(loader)

    loader, whole = prepared(lambda: DataLoader(range(6), 2)), [*range(6)]
    take(loader, 1)
    assert resumed(stored(loader)) == resumed(stored(loader), 0) == (whole[2:], whole)
    assert resumed(stored(loader), 1) == (whole, whole)
    assert take(loader, 3) == whole
    assert resumed(stored(loader)) == ([], whole)
    assert take(loader) == whole
    assert resumed(stored(loader)) == (whole, whole)


def test_a_batch_that_raised_is_not_given_again():
    def make():
        return DataLoader(range(4), collate_fn=lambda rows: torch.tensor([6 // rows[0]]))

    batches = iter(loader := prepared(make))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert take(batches, 1) == [6]
    assert take(*gang(make, 1, stored(loader))) == [3, 2]


def test_a_batch_sampler_and_an_endless_sampler_resume_too():
    class Endless(Sampler):
        def __iter__(self):
            return (random.randrange(23) for _ in itertools.count())

    for options in ({"batch_sampler": BatchSampler(RandomSampler(range(23)), 2, False)}, {"sampler": Endless()}):
        batches = iter(loader := prepared(lambda options=options: DataLoader(Recorded(), **options)))
        take(batches, 3)
        (resumed,) = gang(lambda options=options: DataLoader(Recorded(), **options), 1, stored(loader))
        assert take(resumed, 300) == take(batches, 300) == resumed.dataset.read


class Augmented(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.rand(3) + numpy.random.rand() * random.random() + index / 24


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_repeat_their_augmentations_and_what_they_fetched_ahead_does_not_count(persistent):
    def make():
        return DataLoader(Augmented(), 2, shuffle=True, num_workers=2, persistent_workers=persistent)

    first = take(calm := prepared(make, 1, 2))
    batches = iter(calm)
    take(batches, 3)
    state, streams = stored(calm), torch.get_rng_state()
    expected = take(batches), take(calm)
    resumed = prepared(make, 1, 2)
    resumed.load_state_dict(state)
    torch.set_rng_state(streams)
    assert (take(resumed), take(resumed)) == expected
    assert len({row[0] for row in itertools.chain(first, *expected)}) == 12 + 6 + 12


def test_a_state_that_does_not_fit_is_refused():
    loader = prepared(lambda: DataLoader(range(6)))
    with pytest.raises(FormatError, match="format version 2, and this Fleet reads version 1"):
        loader.load_state_dict({"version": 2})
    with pytest.raises(FormatError, match="not the state_dict"):
        loader.load_state_dict({"epoch": 2})
    with pytest.raises(ValueError, match="dataset of 6 samples, and this one has 7"):
        gang(lambda: DataLoader(range(7)), 2, stored(loader))
    take(unordered := prepared(lambda: DataLoader(range(6), num_workers=1, in_order=False)), 1)
    with pytest.raises(ValueError, match="in_order=False"):
        unordered.state_dict()


class Shuffling(IterableDataset):
    def __init__(self, length=9):
        self.length = length

    def __iter__(self):
        yield from random.sample(range(self.length), self.length)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_is_read_again_up_to_its_place_without_disturbing_the_random_streams(workers):
    batches = iter(loader := prepared(lambda: DataLoader(Shuffling(), 2, num_workers=workers)))
    take(batches, 2)
    state, before = stored(loader), random.getstate()
    assert take(*gang(lambda: DataLoader(Shuffling(), 2, num_workers=workers), 1, state)) == take(batches)
    assert random.getstate() == before
    with pytest.warns(UserWarning, match="epoch 0 starts again"):
        assert len(take(*gang(lambda: DataLoader(Shuffling(), 3), 1, state))) == 9


class Rewinding(IterableDataset):
    """Its state at an epoch's end is the start of the next."""

    at = reads = 0

    def __iter__(self):
        while self.at < 5:
            self.at, self.reads = self.at + 1, self.reads + 1
            yield self.at
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Staying(Rewinding):
    """Its state at an epoch's end is that end."""

    start = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        yield from super().__iter__()
        self.at = 5

    def load_state_dict(self, state):
        self.start = state["at"]


@pytest.mark.parametrize("kind", [Rewinding, Staying])
@pytest.mark.parametrize(("batches", "rest"), [(1, [3, 4, 5]), (3, []), (None, [1, 2, 3, 4, 5])])
def test_a_stream_with_a_state_of_its_own_resumes_by_it(kind, batches, rest):
    take(loader := prepared(lambda: DataLoader(kind(), 2)), batches)
    (resumed,) = gang(lambda: DataLoader(kind(), 2), 1, stored(loader))
    assert (take(resumed), resumed.dataset.reads) == (rest, len(rest))
    assert take(resumed) == [1, 2, 3, 4, 5]


class Picky(DataLoader):
    def __init__(self, unwanted):
        super().__init__(range(12), shuffle=True)
        self.unwanted = unwanted

    def __iter__(self):
        return (batch for batch in super().__iter__() if batch.item() % self.unwanted)


def test_a_subclass_keeps_its_class_and_its_ways():
    loaders = gang(lambda: Picky(2), 2)
    seen = [item for loader in loaders for item in take(loader, 1)]
    for loader, resumed in zip(loaders, gang(lambda: Picky(2), 2), strict=True):
        assert (isinstance(resumed, Picky), len(resumed), len(resumed.sampler), resumed.batch_size) == (True, 6, 6, 1)
        resumed.load_state_dict(stored(loader))
        seen += take(resumed)
    assert sorted(seen) == [1, 3, 5, 7, 9, 11]
    assert type(type(resumed)(3)) is Picky


def test_a_loader_with_a_state_of_its_own_resumes_by_it():
    class Counting(DataLoader):
        given = skip = 0

        def __iter__(self):
            self.given, self.skip = self.skip, 0
            for batch in itertools.islice(super().__iter__(), self.given, None):
                self.given += 1
                yield batch

        def state_dict(self):
            return {"given": self.given}

        def load_state_dict(self, state):
            self.skip = state["given"]

    take(loader := prepared(lambda: Counting(range(8)), 0, 2), 1)
    for state in (stored(loader), {"given": 1}):
        assert [take(each) for each in gang(lambda: Counting(range(8)), 2, state)] == [[2, 4, 6], [3, 5, 7]]


def test_a_prepared_loader_can_be_pickled_and_is_freed_when_dropped():
    take(loader := prepared(lambda: DataLoader(range(9), shuffle=True)), 1)
    assert take(pickle.loads(pickle.dumps(loader))) == take(loader)
    reference = weakref.ref(loader)
    del loader
    assert reference() is None


@pytest.mark.parametrize("sampling", ["shuffled", "weighted", "distributed"])
def test_unpadded_shares_give_every_sample_exactly_once(sampling):
    loaders = gang(lambda: DataLoader(range(23), 5, **SAMPLING[sampling](range(23))), 4, uneven="keep")
    assert sorted(item for loader in loaders for item in take(loader)) == [*range(23)]
    assert [len(loader) for loader in loaders] == [2, 2, 2, 1]


def noisy_training(config):
    torch.manual_seed(rank())
    numpy.random.seed(rank())
    random.seed(rank())
    loaders = {f"loader{n}": prepare_data_loader(DataLoader(Augmented(), 3, True, num_workers=n)) for n in (0, 1)}
    model = prepare_model(nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 1)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    state = {"model": model, "optimizer": optimizer, **loaders}
    start, step = load_state(**state, place=(0, 0))["place"]
    first_step = step
    for epoch in range(start, 3):
        for loader in loaders.values():
            loader.sampler.set_epoch(epoch)
        for inputs, targets in zip(*loaders.values(), strict=True):
            optimizer.zero_grad()
            (model(inputs) - targets).square().mean().backward()
            optimizer.step()
            step += 1
            if step == 6:
                sync = train.CheckpointUploadMode.SYNC
                save_state({}, checkpoint_upload_mode=sync, **state, place=(epoch, step))
            if config["die"] and (step, rank(), os.environ["FLEET_ATTEMPT"]) == (7, 1, "1"):
                os.kill(os.getpid(), signal.SIGKILL)
    return first_step, step, [parameter.tolist() for parameter in model.parameters()]


def test_a_kill_in_mid_epoch_resumes_to_the_very_weights_of_an_undisturbed_run(cluster):
    once = train.FailureConfig(max_failures=1)
    jobs = [
        trainer(noisy_training, 2, kind=TorchTrainer, config={"die": die}, failure_config=once).submit()
        for die in (False, True)
    ]
    calm, killed = (finished(job).result().return_value for job in jobs)
    assert (calm[:2], killed[:2]) == ((0, 12), (6, 12))
    assert killed[2] == calm[2]


def test_ranks_with_7_and_10_batches_all_stop_after_7(cluster):
    def loop():
        model, held = prepare_model(nn.Linear(1, 1)), (10, 7)[rank()]

        def steps(loader, most=None):
            return len([model(batch.float()).sum().backward() for batch in itertools.islice(loader, most)])

        for rows in (Shuffling(held), range(held)):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                loader = prepare_data_loader(DataLoader(rows), add_dist_sampler=False, uneven="stop")
                counts = [steps(loader), steps(loader, 3)]
                loader.load_state_dict(loader.state_dict())
                counts += [steps(loader), steps(loader)]
            train.report({"steps": counts, "warnings": [str(each.message) for each in caught]})
        assert len(loader) == 7
        if rank() == 0:  # Nobody waits for a loader that only one rank has, or whose shares are equal.
            assert len(take(prepare_data_loader(DataLoader(Shuffling()), add_dist_sampler=False))) == 9
            assert len(take(prepare_data_loader(DataLoader(range(8)), uneven="stop"))) == 4

    first, second = by_rank(finished(trainer(loop, 2, kind=TorchTrainer, spread=True).submit()))
    assert [report["steps"] for report in first + second] == [[7, 3, 4, 7]] * 4
    (streamed,), (sized,) = (report["warnings"] for report in first)
    assert "compare before each batch" in streamed
    assert "from 7 to 10 batches" in sized
