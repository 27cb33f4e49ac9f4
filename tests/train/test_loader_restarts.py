"""Loaders that the script does not save: after a restart, each sample is still trained on once."""

import itertools
import os
import random
import shutil
import sys

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from fleet import train
from fleet.system.step_timer import STEP_TIMER
from fleet.train import session
from fleet.train.torch import TorchTrainer, load_state, prepare_data_loader, prepare_model, save_state
from fleet.train.torch.auto_resume import AutoResume
from fleet.train.torch.loader import prepare
from tests.train.helpers import finished, rank, trainer


class Stream(IterableDataset):
    def __init__(self, samples=range(8), start=0):
        self.samples, self.start = samples, start

    def __iter__(self):
        return iter(random.Random(0).sample(self.samples, len(self.samples))[self.start :])


class From(Sampler):
    def __init__(self, start=0):
        self.start = start

    def __iter__(self):
        return iter(range(self.start, 8))


LOADERS = {
    "shuffled": lambda: DataLoader(range(8), 2, shuffle=True),
    "stream": lambda: DataLoader(Stream(), 2),
    "sampler": lambda: DataLoader(range(8), 2, sampler=From()),
}


def restarted(loop, saves, tmp_path):
    """What the loop returns undisturbed, and after a restart from that one of its saves."""
    with train.Session(loop) as first:
        calm = first.run()
        shutil.copytree([*iter(first.poll, None)][saves - 1].checkpoint.path, tmp_path / "saved")
    with train.Session(loop, checkpoint=train.Checkpoint(tmp_path / "saved")) as second:
        return calm, second.run()


@pytest.mark.parametrize("saves", [1, 4, 6])
@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize(
    ("kind", "with_model"), [("shuffled", True), ("shuffled", False), ("stream", True), ("sampler", False)]
)
def test_a_restart_repeats_no_sample_whether_or_not_the_script_skips(kind, with_model, skips, saves, tmp_path):
    def loop():
        torch.manual_seed(0)
        loader, weight = prepare_data_loader(LOADERS[kind]()), torch.ones(1, requires_grad=True)
        state = load_state(epoch=0, done=0, seen=[])
        next(iter(prepare_data_loader(LOADERS[kind]())))  # A look at the data must not use the place up.
        for epoch in range(state["epoch"], 3):
            for index, batch in enumerate(loader):
                if skips and epoch == state["epoch"] and index < state["done"]:
                    continue
                if with_model:
                    (weight * batch).sum().backward()
                state["seen"] += batch.tolist()
                save_state({}, epoch=epoch, done=index + 1, seen=state["seen"])
        return state["seen"]

    calm, resumed = restarted(loop, saves, tmp_path)
    assert resumed == calm


@pytest.mark.parametrize(
    "make",
    [lambda start: DataLoader(Stream(start=start), 2), lambda start: DataLoader(range(8), 2, sampler=From(start))],
)
def test_a_script_that_starts_its_data_later_is_not_skipped_twice(make, tmp_path):
    def loop():
        seen = load_state(seen=[])["seen"]
        for batch in prepare_data_loader(make(len(seen))):
            seen += batch.tolist()
            save_state({}, seen=seen)
        return seen

    calm, resumed = restarted(loop, 1, tmp_path)
    assert resumed == calm


def test_a_script_without_gradients_may_read_the_batches_that_it_skips(tmp_path):
    def loop():
        seen = load_state(seen=[])["seen"]
        for index, batch in enumerate(prepare_data_loader(DataLoader(range(5)))):
            sample = batch.item()
            if index < len(seen):
                continue
            seen.append(sample)
            save_state({}, seen=seen)
        return seen

    assert restarted(loop, 2, tmp_path) == ([*range(5)],) * 2
    before = sys.gettrace()
    sys.settrace(lambda *_: None)  # As a debugger does.
    try:
        with pytest.raises(RuntimeError, match="cannot tell whether the loop skips"):
            restarted(loop, 2, tmp_path / "traced")
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("steps", [3, 4])
def test_a_script_that_counts_only_steps_loses_no_epoch(steps, tmp_path):
    def loop():
        loader, seen = prepare_data_loader(DataLoader(range(4))), load_state(seen=[])["seen"]
        done, skip = divmod(len(seen), 4)
        for _ in range(done, 2):
            for batch in itertools.islice(loader, skip, None):
                seen += batch.tolist()
                save_state({}, seen=seen)
            skip = 0
        return seen

    assert restarted(loop, steps, tmp_path) == ([0, 1, 2, 3] * 2,) * 2


def one_ahead(loader):
    """As timm's PrefetchLoader once did, it fails if the loader gives nothing."""
    waiting = []
    for batch in loader:
        if waiting:
            yield waiting.pop()
        waiting.append(batch.clone())
    yield waiting.pop()


def in_pairs(loader):
    pair = []
    for batch in loader:
        pair.append(batch)
        if len(pair) == 2:
            yield torch.cat(pair)
            pair = []
    if pair:
        yield pair[0]


def without_first(loader):
    for batch in loader:
        if batch.item():
            yield batch


@pytest.mark.parametrize(
    ("wrap", "saves"),
    [*((one_ahead, saves) for saves in range(1, 10)), (in_pairs, 1), (in_pairs, 2), (in_pairs, 4), (without_first, 3)],
)
def test_a_saved_loader_gives_again_only_the_batch_that_a_prefetcher_held(wrap, saves, tmp_path):
    def loop():
        loader, weight = prepare_data_loader(DataLoader(range(5))), torch.ones(1, requires_grad=True)
        state = load_state(loader=loader, epoch=0, seen=[])
        for epoch in range(state["epoch"], 2):
            for batch in wrap(loader):
                (weight * batch).sum().backward()
                state["seen"] += batch.tolist()
                save_state({}, loader=loader, epoch=epoch + (4 in batch), seen=state["seen"])
        return state["seen"]

    calm, resumed = restarted(loop, saves, tmp_path)
    assert resumed == calm


@pytest.mark.parametrize("saves", [1, 3])
def test_a_prefetcher_loses_no_batch_and_gets_no_empty_epoch(saves, tmp_path, capsys):
    def loop():
        load_state()
        return [(batch.item(), save_state({}))[0] for batch in one_ahead(prepare_data_loader(DataLoader(range(4))))]

    assert restarted(loop, saves, tmp_path) == ([0, 1, 2, 3],) * 2
    assert "goes back to a safe place in epoch 0" in capsys.readouterr().err


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("saves_loader", [False, True])
@pytest.mark.parametrize("when", ["before loading", "after loading", "with its own loader"])
def test_a_pass_for_statistics_is_not_padded_after_restarts(when, saves_loader, batch_size, tmp_path, monkeypatch):
    def loop():
        def make():
            loader = prepare(DataLoader(range(9), batch_size, shuffle=True), 1, 2, True, "auto")
            loader._fleet_auto_resume = AutoResume(loader._fleet_runner, session.current())
            return loader

        def count(loader):
            return sum(len(batch) for batch in loader)

        STEP_TIMER.steps, loader = 0, make()
        objects = {"loader": loader} if saves_loader else {}
        samples = count(loader) if when == "before loading" else None
        load_state(**objects)
        samples = samples or count(loader if when == "after loading" else make())
        for _ in itertools.islice(loader, 1):
            STEP_TIMER.steps += 1
            save_state({}, **objects, samples=samples)
        return samples

    monkeypatch.setattr("fleet.train.torch.parallel_models.outermost", lambda: [torch.nn.Identity()])
    monkeypatch.setattr(STEP_TIMER, "steps", 0)
    checkpoint = None
    for attempt in "abc":
        with train.Session(loop, checkpoint=checkpoint) as own:
            assert own.run() == 4, attempt
            checkpoint = train.Checkpoint(shutil.copytree(own.poll().checkpoint.path, tmp_path / attempt))


def test_an_epoch_that_went_unpadded_behind_a_prefetcher_resumes_unpadded(monkeypatch):
    def train_on(loader):
        for batch in one_ahead(loader):
            STEP_TIMER.steps += 1
            yield batch.tolist(), loader.state_dict()

    monkeypatch.setattr(STEP_TIMER, "steps", 0)
    calm, resumed = (prepare(DataLoader(range(7), 2), 1, 2, True, "auto") for _ in range(2))
    (first, state), (last, _) = train_on(calm)
    resumed.load_state_dict(state)
    assert (first, last) == ([1, 3], [5])
    assert [batch for batch, _ in train_on(resumed)] == [last]


def test_a_script_that_ignores_its_checkpoint_gets_the_whole_epoch(tmp_path):
    def loop():
        return [(batch.item(), save_state({}))[0] for batch in prepare_data_loader(DataLoader(range(3)))]

    assert restarted(loop, 2, tmp_path) == ([0, 1, 2], [0, 1, 2])


def test_ranks_go_on_from_rank_zeros_place_in_shared_and_own_data(cluster):
    def loop(config):
        own = range(100 * rank(), 100 * rank() + 7 - 3 * rank())
        loaders = [
            prepare_data_loader(DataLoader(data, 2, shuffle=data == range(13)))
            for data in (range(13), Stream(range(16)), Stream(own))
        ]
        model = prepare_model(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        state = load_state(model=model, epoch=0, seen=[])
        seen, first = state["seen"], len(state["seen"])
        for epoch in range(state["epoch"], 3):
            for batches in zip(*loaders, strict=True):
                model(torch.cat(batches).float()[:, None]).mean().backward()
                optimizer.step()
                seen.append([batch.tolist() for batch in batches])
                if len(seen) == 3:
                    save_state({}, checkpoint_upload_mode=sync, model=model, epoch=epoch, seen=seen)
                if config["die"] and (len(seen), os.environ["FLEET_ATTEMPT"]) in ((4, "1"), (9, "2")):
                    torch.distributed.barrier()
                    raise RuntimeError("a passing fault")
            if epoch:
                save_state({}, checkpoint_upload_mode=sync, model=model, epoch=epoch + 1, seen=seen)
        everyones = [None, None]
        torch.distributed.all_gather_object(everyones, seen)
        return first, everyones

    sync, twice = train.CheckpointUploadMode.SYNC, train.FailureConfig(max_failures=2)
    jobs = [trainer(loop, 2, kind=TorchTrainer, config={"die": die}, failure_config=twice).submit() for die in (0, 1)]
    calm, resumed = (finished(job).result().return_value for job in jobs)
    assert (calm[0], resumed[0]) == (0, 8)
    assert resumed[1] == calm[1]


@pytest.mark.parametrize("saves_loader", [False, True])
def test_real_ranks_behind_a_prefetcher_resume_to_the_same_batches(cluster, saves_loader):
    def loop(config):
        loader = prepare_data_loader(DataLoader(range(23), 2, shuffle=True))
        model = prepare_model(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        objects = {"model": model, **({"loader": loader} if saves_loader else {})}
        state = load_state(**objects, epoch=0, seen=[])
        seen = state["seen"]
        next(iter(loader))
        for epoch in range(state["epoch"], 3):
            for batch in one_ahead(loader):
                model(batch.float()[:, None]).mean().backward()
                optimizer.step()
                seen.append(batch.tolist())
                save_state({}, checkpoint_upload_mode=sync, **objects, epoch=epoch, seen=seen)
                if config["die"] and len(seen) in (1, 5, 9):
                    torch.distributed.barrier()
                    raise RuntimeError("a passing fault")
        everyones = [None, None]
        torch.distributed.all_gather_object(everyones, seen)
        return everyones

    sync, thrice = train.CheckpointUploadMode.SYNC, train.FailureConfig(max_failures=3)
    jobs = [trainer(loop, 2, kind=TorchTrainer, config={"die": die}, failure_config=thrice).submit() for die in (0, 1)]
    calm, resumed = (finished(job).result().return_value for job in jobs)
    assert resumed == calm
