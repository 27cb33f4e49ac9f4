"""Data that does not divide evenly: evaluation sees each sample once, and training never hangs."""

import collections
import contextlib
import itertools
import os
import pickle
import queue
import random
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Sampler,
    SubsetRandomSampler,
    get_worker_info,
)

from fleet import train
from fleet.system.step_timer import STEP_TIMER
from fleet.train.torch import TorchTrainer, prepare_data_loader, prepare_model, shard_detection
from fleet.train.torch.loader import prepare
from tests.harness import log_of
from tests.train.helpers import finished, rank, trainer

SIZES = st.integers(1, 70), st.integers(1, 9) | st.none(), st.integers(1, 8), st.booleans()


def gang(samples, batch_size, world_size, shuffle, **options):
    plain = DataLoader(range(samples), batch_size, shuffle, collate_fn=torch.tensor, **options)
    return [prepare(plain, number, world_size, True, "auto") for number in range(world_size)]


def stepped_on(batch):
    STEP_TIMER.steps += 1
    return batch


def flat(batches):
    return [item for batch in batches for item in batch.flatten().tolist()]


@settings(deadline=None, derandomize=True, max_examples=200)
@given(*SIZES)
def test_evaluation_gives_each_sample_once_at_any_size(samples, batch_size, world_size, shuffle):
    loaders = gang(samples, batch_size, world_size, shuffle)
    with torch.no_grad():
        shares = [list(loader) for loader in loaders]
    assert sorted(flat(itertools.chain(*shares))) == [*range(samples)]
    assert [len(loader) for loader in loaders] == [len(share) for share in shares]
    assert [len(loader.sampler) for loader in loaders] == [len(flat(share)) for share in shares]
    if (batch_size or 1) > 1 and samples >= world_size:
        assert len({len(share) for share in shares}) == 1


@settings(deadline=None, derandomize=True, max_examples=200)
@given(*SIZES, st.booleans())
def test_training_gives_every_rank_as_many_batches_as_its_length(samples, batch_size, world_size, shuffle, drop_last):
    drop_last &= batch_size is not None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fleet.train.torch.parallel_models.outermost", lambda: [nn.Identity()])
        loaders = gang(samples, batch_size, world_size, shuffle, drop_last=drop_last)
        (length,) = {len(loader) for loader in loaders}
        patch.setattr(STEP_TIMER, "steps", 0)
        shares = [[stepped_on(batch) for batch in loader] for loader in loaders]
    assert [len(share) for share in shares] == [length] * world_size
    seen = flat(itertools.chain(*shares))
    assert len(seen) - len(set(seen)) < world_size
    assert drop_last or set(seen) == {*range(samples)}


@pytest.mark.parametrize(("resumed", "steps", "batches"), [(False, 0, 2), (True, 0, 3), (True, 1, 2)])
def test_a_loop_that_runs_no_parallel_model_is_padded_only_while_it_may_be_skipping(
    monkeypatch, tmp_path, resumed, steps, batches
):
    def loop():
        return len(list(prepare_data_loader(DataLoader(range(5)))))

    monkeypatch.setattr("fleet.train.torch.parallel_models.outermost", lambda: [nn.Identity()])
    monkeypatch.setattr(STEP_TIMER, "steps", steps)
    checkpoint = train.Checkpoint(tmp_path) if resumed else None
    with train.Session(loop, world_rank=1, world_size=2, checkpoint=checkpoint) as session:
        assert session.run() == batches


@settings(deadline=None, derandomize=True, max_examples=100)
@given(*SIZES, st.integers(0, 12), st.integers(1, 8))
def test_an_unpadded_pass_resumes_at_any_batch_and_world_size(samples, batch_size, world_size, shuffle, done, later):
    loaders = gang(samples, batch_size, world_size, shuffle)
    done = min(done, max(len(loaders[0]) - 1, 0))
    with torch.no_grad():
        passes = [iter(loader) for loader in loaders]
        before = [item for batches in passes for item in flat(itertools.islice(batches, done))]
        state, rests = loaders[0].state_dict(), []
        for size in (world_size, later):
            resumed = gang(samples, batch_size, size, shuffle)
            for loader in resumed:
                loader.load_state_dict(state)
            rests.append([flat(loader) for loader in resumed])
        assert rests[0] == [flat(batches) for batches in passes]
    assert sorted(itertools.chain(before, *rests[1])) == [*range(samples)]


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def with_buffers():
    return nn.Sequential(nn.Unflatten(1, (1, 2)), nn.BatchNorm1d(1), nn.Linear(2, 1))


def inputs(batch):
    return batch.float().view(-1, 1) * torch.tensor([1.0, 2.0])


def fit(model, loader):
    """What each rank trained on."""
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.001), []
    model.train()
    for batch in loader:
        optimizer.zero_grad()
        model(inputs(batch)).sum().backward()
        optimizer.step()
        seen.append(batch.tolist())
    return everyones(seen)


def score(model, loader, style="no_grad"):
    """The samples that were scored, on any rank."""
    seen = []
    model.train(style == "no_grad_only")
    with torch.set_grad_enabled(style != "no_grad"):
        for batch in loader:
            with torch.set_grad_enabled(style == "eval_only"):
                model(inputs(batch))
            seen += batch.tolist()
    return sorted(itertools.chain(*everyones(seen)))


def joined(shares):
    return sorted(item for share in shares for batch in share for item in batch)


def run(function, workers):
    scaling = train.ScalingConfig(workers, resources_per_worker={"CPU": 0.5})
    return finished(TorchTrainer(function, scaling_config=scaling).submit()).result().return_value


def test_real_ranks_train_and_evaluate_in_turn_at_any_size(cluster):
    def loop():
        model, checked = DistributedDataParallel(with_buffers()), 0
        for samples, batch_size, style in itertools.product(range(1, 11), (1, 2, 3), ("no_grad", "eval_only")):
            loader = prepare_data_loader(DataLoader(range(samples), batch_size, shuffle=samples % 2))
            shares = fit(model, loader)
            assert {*joined(shares)} == {*range(samples)}
            assert score(model, loader, style) == [*range(samples)], (samples, batch_size, style)
            checked += 1
        for make in (
            lambda: DataLoader(range(7), 2, sampler=DistributedSampler(range(7))),
            lambda: DataLoader(range(7), batch_sampler=BatchSampler(DistributedSampler(range(7)), 2, False)),
            lambda: DataLoader(range(7), num_workers=1),
        ):
            loader = prepare_data_loader(make())
            assert len(joined(fit(model, loader))) == 9
            assert score(model, loader) == [*range(7)]
        assert score(model, prepare_data_loader(DataLoader(range(7))), "no_grad_only") == [*range(7)]
        for unwrapped, style in itertools.product((with_buffers(), model.module), ("no_grad_only", "eval_only")):
            model.train()
            assert score(unwrapped, prepare_data_loader(DataLoader(range(7))), style) == [*range(7)]

        sharded = fully_shard(nn.Linear(2, 1))
        for samples in (4, 7):
            assert score(sharded, prepare_data_loader(DataLoader(range(samples)))) == [*range(samples)]
        own = prepare_data_loader(DataLoader(range(10 * rank(), 11 * rank() + 1)), add_dist_sampler=False)
        assert score(sharded, own) == [0, 10, 11, 20, 21, 22]

        total = 0
        with torch.no_grad():
            for batch in prepare_data_loader(DataLoader(range(7), 2)):
                dist.all_reduce(summed := batch.sum())
                total += summed.item()
        return checked, total

    assert run(loop, 3) == (60, 21)


def gathered(tensor):
    """All ranks' rows in turn, which is the dataset's order with any padding at the end."""
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return torch.stack(parts, 1).flatten().tolist()


def gathered_by_batch(loader):
    seen = []
    for batch in loader:
        seen += gathered(batch)
    return seen


def counted_by_batch(loader, then_gather=False):
    total = 0
    for batch in loader:
        dist.all_reduce(count := torch.tensor(len(batch)))
        total += count.item()
    return gathered(count) if then_gather else total


def gathered_at_end(loader):
    own = torch.cat(list(loader))
    dist.all_gather_into_tensor(whole := own.new_empty(dist.get_world_size() * len(own)), own)
    return whole.view(dist.get_world_size(), -1).T.flatten().tolist()


def gathered_on_rank_zero(tensor):
    parts = [tensor.new_empty(3) for _ in range(3)]
    dist.gather(tensor + 1, None if dist.get_rank() else parts)


def scored_with(judge, loader):
    """Nothing but the model that it runs shows that this loop is an evaluation."""
    batches = []
    for batch in loader:
        with torch.no_grad():
            judge(inputs(batch))
        batches.append(batch)
    return sorted(itertools.chain(*everyones(flat(batches))))


def test_loops_that_collect_gather_or_run_another_model_get_what_they_need(cluster):
    def loop():
        def loader(samples, batch_size=1, **options):
            return prepare_data_loader(DataLoader(range(samples), batch_size, **options))

        unwrapped = dict(vars(dist.ProcessGroup))
        early = list(loader(7))
        model, average = prepare_model(with_buffers()), with_buffers().eval()
        assert {*joined(fit(model, early))} == {*range(7)}
        for samples in (1, 4, 7, 10):
            assert {*joined(fit(model, list(loader(samples))))} == {*range(samples)}
            assert {*joined(fit(model, [batch for batch in loader(samples)]))} == {*range(samples)}  # noqa: C416
            for shuffle in (False, True):
                assert scored_with(average, loader(samples, shuffle=shuffle)) == [*range(samples)]
        assert scored_with(average, loader(20, 2, shuffle=True)) == [*range(20)]

        with torch.no_grad():
            for samples, batch_size in itertools.product(range(1, 15), (1, 2, 3)):
                assert gathered_by_batch(loader(samples, batch_size))[:samples] == [*range(samples)]
                if samples > 3:
                    assert gathered_at_end(loader(samples, batch_size))[:samples] == [*range(samples)]

            assert counted_by_batch(loader(13, 4)) == 13

            graphs = []
            compiled = torch.compile(gathered_on_rank_zero, backend=lambda graph, _: graphs.append(graph) or graph)
            compiled(torch.cat(list(loader(7, 2))))
            assert len(graphs) == 1

        fit(model, loader(7, 2))
        assert vars(dist.ProcessGroup) == unwrapped

        collected = list(loader(7))
        model.eval()
        with pytest.raises(RuntimeError, match="count a sample twice") if rank() else contextlib.nullcontext():
            torch.cat(collected)

    run(loop, 3)


def parts_of(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return parts


def in_one(tensor):
    dist.all_gather_into_tensor(whole := tensor.new_empty(dist.get_world_size() * len(tensor), 2), tensor)
    return whole


def test_a_gathered_evaluation_counts_each_sample_once_whether_or_not_it_trims(cluster):
    def loop():
        def by_batch(join):
            joined = []
            for batch in loader:
                joined.append(join(inputs(batch)))
            return torch.cat(joined)

        def at_end(join):
            return join(inputs(torch.cat(list(loader))))

        concatenating = [lambda own: torch.cat(parts_of(own)), in_one, lambda own: in_one(own).cpu().double()]
        interleaving = [
            lambda own: torch.stack(parts_of(own), 1).flatten(0, 1),
            lambda own: in_one(own).view(3, -1, 2).transpose(0, 1).contiguous().view(-1, 2),
        ]
        with torch.no_grad():
            for samples, batch_size, gather in itertools.product((2, 4, 7, 8, 9, 13), (1, 2, 3), (by_batch, at_end)):
                loader, wanted = prepare_data_loader(DataLoader(range(samples), batch_size)), [*range(samples)]
                for join in (concatenating + interleaving) * (samples > 3 or gather is by_batch):
                    rows = gather(join)
                    assert sorted(rows[:, 0].tolist()) == sorted(rows[:samples].numpy()[:, 0]) == wanted
                    assert (len(rows), rows.shape[0], rows.sum().item()) == (samples, samples, 3 * sum(wanted))
                    assert type(pickle.loads(pickle.dumps(rows))) is torch.Tensor
                    if join in interleaving:
                        assert rows[:samples, 0].tolist() == rows[: -(-samples % 3) or None, 0].tolist() == wanted

            loader = prepare_data_loader(DataLoader(range(7), 2))
            parts = at_end(parts_of)
            with pytest.warns(UserWarning, match="includes samples that were repeated"):
                in_turn = [row[0] for rows in zip(*(part.tolist() for part in parts), strict=True) for row in rows]
            assert in_turn[:7] == [*range(7)]
            dist.all_gather(parts, torch.ones(3, 2))
            assert len(torch.cat(parts)) == 9

    run(loop, 3)


def one_ahead(loader):
    batches = iter(loader)
    held = next(batches)
    for batch in batches:
        yield held
        held = batch.clone()
    yield held


def in_a_thread(loader, room=2):
    """Without a limit on its `room`, the thread has ended the pass before the loop starts."""
    waiting = queue.Queue(room)

    def fetch():
        try:
            for batch in loader:
                waiting.put(batch)
        except RuntimeError as error:
            waiting.put(error)
        waiting.put(None)

    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    if not room:
        thread.join()
    while (batch := waiting.get()) is not None:
        if isinstance(batch, RuntimeError):
            raise batch
        yield batch


class FetchesInAThread(DataLoader):
    def __iter__(self):
        return in_a_thread(super().__iter__())


def concatenated(tensor):
    return torch.cat(parts_of(tensor))


def test_a_loop_behind_a_prefetcher_gathers_each_sample_once(cluster):
    def loop():
        def check(prefetch, samples, batch_size, repeats=1, kind=DataLoader):
            seen, ones = [], 0
            for batch in prefetch(prepare_data_loader(kind(range(samples), batch_size))):
                seen += [concatenated(batch) for _ in range(repeats)]
                ones += concatenated(torch.ones(len(batch))).sum().item()
            case = prefetch.__name__, samples, batch_size
            assert sorted(torch.cat(seen).tolist()) == sorted([*range(samples)] * repeats), case
            assert ones == samples, case
            assert concatenated(torch.tensor([rank()])).tolist() == [0, 1, 2], case

        with torch.no_grad():
            for samples in (23, 49):
                check(iter, samples, 4, kind=FetchesInAThread)
            for prefetch in (iter, one_ahead, in_a_thread):
                for samples, batch_size in (*itertools.product((25, 26, 27), (1, 2, 4)), (13, 4), (10, 3), (7, 2)):
                    check(prefetch, samples, batch_size)
                check(prefetch, 49, 4, repeats=2)
            check(one_ahead, 25, 1, repeats=2)
            check(lambda loader: in_a_thread(loader, room=0), 25, 4)
            check(iter, 2, 4)
        check(iter, 7, 1)

    run(loop, 3)


@pytest.mark.parametrize(("samples", "room", "repeats"), [(1, 2, 1), (7, 0, 1), (21, 2, 2)])
def test_a_gather_whose_batch_a_prefetcher_hides_is_refused(cluster, samples, room, repeats):
    def loop():
        with torch.no_grad():
            for batch in in_a_thread(prepare_data_loader(DataLoader(range(samples))), room):
                for _ in range(repeats):
                    concatenated(batch)
        dist.barrier()

    job = trainer(loop, 2, kind=TorchTrainer).submit()
    assert job.wait(100) == "failed"
    assert "a prefetcher hides which batch the loop is at; pass uneven='pad'" in log_of(job)


def test_gathering_into_views_and_trimming_give_each_sample_once(cluster):
    def loop():
        def last_batch(samples, batch_size):
            for batch in prepare_data_loader(DataLoader(range(samples), batch_size)):
                last = batch
            return last

        with torch.no_grad():
            own, wanted = last_batch(23, 3), [18, 21, 19, 22, 20]
            stacked, flattened = own.new_empty(3, len(own)), own.new_empty(3 * len(own))
            for whole, parts in ((stacked, stacked.unbind()), (flattened, flattened.chunk(3))):
                dist.all_gather(list(parts), own, async_op=True).wait()
                assert torch.cat(parts).tolist() == whole.flatten().tolist() == wanted
            whole = own.new_empty(3, len(own))
            dist.all_gather_into_tensor(whole.view(-1), own)
            assert whole.flatten().tolist() == wanted
            assert concatenated(inputs(own).flatten()).view(-1, 2)[:, 0].tolist() == wanted

            rows = concatenated(last_batch(13, 4))
            assert rows.tolist() == rows[:-2].tolist() == rows[:4].tolist() == [9, 12, 10, 11]
            with pytest.raises(RuntimeError, match="trims the last gathered batch to 1 of its 4 samples"):
                rows[: 13 % 12]
            dist.barrier()
            print("the views were right")
            dist.all_gather_into_tensor(own.new_empty(99)[: 3 * len(own)], own)

    scaling = train.ScalingConfig(3, resources_per_worker={"CPU": 0.5})
    job = TorchTrainer(loop, scaling_config=scaling).submit()
    assert job.wait(100) == "failed"
    assert "the views were right" in log_of(job), log_of(job)
    assert "into part of another tensor, which has no room for more rows; pass uneven='pad'" in log_of(job)


@pytest.mark.parametrize(("samples", "prefetch"), [(1, iter), (3, iter), (41, in_a_thread)])
def test_an_evaluation_that_needs_a_rank_with_no_samples_is_refused(cluster, samples, prefetch):
    def loop():
        with torch.no_grad():
            for batch in prefetch(prepare_data_loader(DataLoader(range(samples)))):
                dist.all_reduce(batch)

    job = trainer(loop, 2, kind=TorchTrainer).submit()
    assert job.wait(100) == "failed"
    assert "rank 1 has run out of samples, and the evaluation loop needs every rank" in log_of(job)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class Counting(Stream):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return (100 * self.passes + sample for sample in self.samples)


def test_ranks_with_7_and_10_batches_train_on_all_and_evaluate_each_once(cluster):
    def loop():
        model, own = prepare_model(with_buffers()), (range(10), range(10, 17))[rank()]
        for data in (own, Stream(own)):
            loader = prepare_data_loader(DataLoader(data), add_dist_sampler=False)
            for _ in range(2):
                assert [joined([share]) for share in fit(model, loader)] == [
                    [*range(10)],
                    sorted([*range(10, 17), 10, 11, 12]),
                ]
                assert score(model, loader) == [*range(17)]
            fit(model, itertools.islice(loader, 8))
            loader.load_state_dict(loader.state_dict())
            assert fit(model, loader) == [[[8], [9]], [[11], [12]]]
            if rank() == 0:  # Nobody waits for a loader that one rank uses alone.
                assert len(list(loader)) == 10
        for options in ({}, {"num_workers": 1, "persistent_workers": True}):
            loader = prepare_data_loader(DataLoader(Counting(own), **options), add_dist_sampler=False)
            assert [fit(model, loader)[1][0] for _ in range(2)] == [[110], [210]]
        assert score(model, prepare_data_loader(DataLoader(range(3 * rank())), add_dist_sampler=False)) == [0, 1, 2]
        fit(model, loader)

        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(torch.optim.SGD(model.parameters()), 2 * len(own))
        for batch in loader:
            model(inputs(batch)).sum().backward()
            schedule.optimizer.step()
            schedule.step()

    job = trainer(loop, 2, kind=TorchTrainer).submit()
    assert job.wait(100) == "failed"
    assert "the ranks' learning rates have drifted apart" in log_of(job), log_of(job)


class Shuffled(Stream):
    def __iter__(self):
        return iter(random.sample(self.samples, len(self.samples)))

    def __len__(self):
        return len(self.samples)


class ByRank(Stream):
    def __iter__(self):
        return iter(self.samples[dist.get_rank() :: dist.get_world_size()])


class ByWorker(Stream):
    def __iter__(self):
        return iter(self.samples[self.worker :: get_worker_info().num_workers])


class Stateful(Stream):
    at = 0

    def __iter__(self):
        while self.at < len(self.samples):
            self.at += 1
            yield self.samples[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Noisy(Stream):
    """Gives a counter, a constant and a sample with unseeded noise."""

    def own(self):
        return self.samples

    def __iter__(self):
        noise = random.Random()
        return ((at, "text", sample + noise.random() / 2) for at, sample in enumerate(self.own()))


class NoisyByRank(Noisy):
    def own(self):
        return self.samples[dist.get_rank() :: 2]


class NoisyAndLogs(Noisy):
    def own(self):
        if dist.get_rank() == 0:
            print("reading")
        print(f"this is rank {dist.get_rank()}")
        return self.samples


class SeededByRank(Stream):
    def __iter__(self):
        rank = dist.get_rank()
        noise = random.Random(rank)
        return ((at, sample + noise.random() / 2) for at, sample in enumerate(self.samples))


class GivenASeed(Stream):
    def __init__(self, samples, seed):
        self.samples, self.seed = samples, seed

    def __iter__(self):
        noise = random.Random(self.seed)
        return ((noise.randrange(99), str(sample)) for sample in self.samples)


class ByProcess(Stream):
    """Nothing in it shows that it differs by rank, as with files on each node's own disk."""

    def __iter__(self):
        return enumerate(range(int(os.environ["FIRST_SAMPLE"]), 9, 2))


class Drawn(Stream):
    def __iter__(self):
        return enumerate(random.Random().sample(self.samples, 20))


class Endless(Stream):
    def __iter__(self):
        return iter(random.Random().random, None)


def last_fields(samples):
    return torch.tensor([int(sample[-1]) for sample in samples])


class Strided(Sampler):
    """Nothing on it says that it gives a share."""

    def __iter__(self):
        return iter(torch.randperm(9)[dist.get_rank() :: 2].tolist())


def test_every_kind_of_stream_and_sampler_gives_each_sample_once(cluster):
    def loop():
        model = prepare_model(with_buffers())
        random.seed(rank())
        torch.manual_seed(rank())
        os.environ["FIRST_SAMPLE"] = str(rank())

        def number_worker(number):
            get_worker_info().dataset.worker = number

        loaders = {
            "whole": DataLoader(Stream(range(300)), 64),
            "shuffled": DataLoader(Shuffled(range(10)), 4),
            "once only": DataLoader(Stream(iter(range(300))), 64),
            "own, once only": DataLoader(Stream(iter(range(rank(), 600, 2))), 64),
            "asks for its rank": DataLoader(ByRank(range(9)), 2),
            "workers": DataLoader(ByWorker(range(9)), 2, num_workers=2, worker_init_fn=number_worker),
            "stateful": DataLoader(Stateful(range(9)), 2),
            "noisy": DataLoader(Noisy(range(9)), 2, collate_fn=last_fields),
            "noisy, in a worker": DataLoader(Noisy(range(9)), 2, collate_fn=last_fields, num_workers=1),
            "noisy, given its share": DataLoader(Noisy(range(rank(), 9, 2)), 2, collate_fn=last_fields),
            "noisy, asks for its rank": DataLoader(NoisyByRank(range(9)), 2, collate_fn=last_fields),
            "noisy, logs its rank": DataLoader(NoisyAndLogs(range(9)), 2, collate_fn=last_fields),
            "seeds with its rank": DataLoader(SeededByRank(range(9)), 2, collate_fn=last_fields),
            "given its rank as a seed": DataLoader(GivenASeed(range(9), rank()), 2, collate_fn=last_fields),
            "own, with a seed": DataLoader(SeededByRank(range(rank(), 9, 2)), 2, collate_fn=last_fields),
            "own, with a counter": DataLoader(ByProcess(None), 2, collate_fn=last_fields),
            "one sample": DataLoader(Stream(range(1)), 2),
            "strided sampler": DataLoader(range(9), 2, sampler=Strided()),
            "own indices": DataLoader(range(9), 2, sampler=SubsetRandomSampler(range(rank(), 9, 2))),
            "common indices": DataLoader(range(20), 2, sampler=SubsetRandomSampler(range(9))),
        }
        counts = {}
        for name, plain in loaders.items():
            seen = score(model, loader := prepare_data_loader(plain))
            counts[name] = len(seen), max(collections.Counter(seen).values())
            if "once only" not in name:
                assert {*joined(fit(model, loader))} == {*seen}, name

        for kind in (Shuffled, Stateful):
            calm, resumed = (prepare_data_loader(DataLoader(kind(range(10)), 2)) for _ in range(2))
            first, batches = flat(calm), iter(calm)
            second = flat(itertools.islice(batches, 1))
            resumed.load_state_dict(calm.state_dict())
            rest = flat(resumed)
            assert rest == flat(batches)
            assert (second + rest != first) == (kind is Shuffled)
        assert len(prepare_data_loader(DataLoader(Shuffled(range(10)), 2))) == 3

        with pytest.raises(ValueError, match="Stream gives the ranks the same samples in different orders"):
            list(prepare_data_loader(DataLoader(Stream(random.sample(range(20), 20)))))
        with pytest.raises(ValueError, match="Drawn gives other samples each time it is read"):
            list(prepare_data_loader(DataLoader(Drawn(range(1000)))))
        assert len(next(iter(prepare_data_loader(DataLoader(Endless(None), 4))))) == 4
        if rank() == 0:
            in_turn = prepare_data_loader(DataLoader(Stream(range(4))))
            dist.barrier()
        else:
            dist.barrier()
            in_turn = prepare_data_loader(DataLoader(Stream(range(4))))
        assert everyones(flat(in_turn)) == [[0, 2], [1, 3]]
        if rank() == 0:
            shard_detection._ALONE_AFTER_S = 0
            with warnings.catch_warnings(record=True) as caught:
                assert flat(prepare_data_loader(DataLoader(Stream(range(4))))) == [0, 1, 2, 3]
            assert "only rank 0 has prepared this loader" in str(caught[0].message)
        return counts

    sizes = {"whole": 300, "shuffled": 10, "once only": 300, "own, once only": 600, "one sample": 1}
    counts = run(loop, 2)
    assert counts == {name: (sizes.get(name, 9), 1) for name in counts}


def test_a_stream_is_divided_among_ranks_that_have_no_process_group(cluster):
    def loop():
        return [flat(prepare_data_loader(DataLoader(Stream(each)))) for each in (range(5), [rank(), 7])]

    assert finished(trainer(loop, 2).submit()).result().return_value == [[0, 2, 4], [0, 7]]
