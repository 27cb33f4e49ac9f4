"""Restarts lose no sample to whatever reads ahead of the loop, and no order to an extra pass over the data."""

import collections
import contextlib
import copy
import itertools
import json
import queue
import threading

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from fleet import data, train
from fleet.data.iterator import RankInfo
from fleet.system.step_timer import STEP_TIMER
from fleet.train import DataConfig, session
from fleet.train.torch import prepare_data_loader

BATCHES = 8


class Preloader:
    """It fetches the next batch as it hands one over, as a prefetcher with a CUDA stream does."""

    def __init__(self, batches, prepare):
        self.batches, self.prepare = iter(batches), prepare
        self.preload()

    def preload(self):
        try:
            self.waiting = self.prepare(next(self.batches))
        except StopIteration:
            self.waiting = None

    def next(self):
        batch = self.waiting
        self.preload()
        return batch


def preloaded(batches, prepare):
    return iter(Preloader(batches, prepare).next, None)


def three_ahead(batches, prepare):
    waiting = collections.deque()
    for batch in batches:
        waiting.append(prepare(batch))
        if len(waiting) > 3:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()


def one_ahead(batches, prepare):
    """It copes with an empty epoch, as timm's PrefetchLoader now does."""
    waiting = None
    for batch in batches:
        batch = prepare(batch)
        if waiting is not None:
            yield waiting
        waiting = batch
    if waiting is not None:
        yield waiting


def never_empty(batches, prepare):
    """It fails on an empty epoch, as timm's once did."""
    waiting = []
    for batch in batches:
        waiting.append(prepare(batch))
        if len(waiting) > 1:
            yield waiting.pop(0)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    yield waiting.pop()


def teed(batches, prepare):
    current, following = itertools.tee(map(prepare, batches))
    next(following, None)
    return (batch for batch, _ in itertools.zip_longest(current, following))


def paired(batches, prepare):
    return (batch for batch, _ in itertools.pairwise(itertools.chain(map(prepare, batches), [None])))


def threaded(batches, prepare):
    """The thread is as far ahead as it can be whenever the loop has a batch."""
    ready, requests = queue.Queue(), queue.Queue()

    def fetch():
        source = iter(batches)
        while requests.get():
            ready.put(None if (batch := next(source, None)) is None else prepare(batch))
            requests.task_done()

    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    try:
        for _ in range(2):
            requests.put(True)
        while True:
            requests.put(True)
            requests.join()
            if (batch := ready.get()) is None:
                return
            yield batch
    finally:
        requests.put(False)
        thread.join()


def plain(batches, prepare):
    return map(prepare, batches)


def untouched(batch):
    return batch


def partly_copied(batch):
    return {**batch, "x": batch["x"] * 1.0}


def rows():
    return [{"id": number, "x": 1.0} for number in range(2 * BATCHES)]


class Cursor(IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < 2 * BATCHES:
            self.at += 1
            yield rows()[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class SavedLoader:
    def __init__(self, folder):
        self.folder, self.loader = folder, prepare_data_loader(self.unprepared())

    def unprepared(self):
        return DataLoader(rows(), 2, shuffle=True)

    def batches(self):
        return self.loader

    def set_epoch(self, epoch):
        self.loader.sampler.set_epoch(epoch)

    def saver(self):
        return self.loader.state_dict

    def store(self, state):
        torch.save(state, self.folder / "state")

    def load(self):
        self.loader.load_state_dict(torch.load(self.folder / "state", weights_only=True))


class SavedStream(SavedLoader):
    def unprepared(self):
        return DataLoader(Cursor(), 2)


class UnsavedLoader(SavedLoader):
    def saver(self):
        (self.folder / "model").touch()
        return lambda: session.current().stamp_loaders(self.folder)

    def store(self, state):
        pass

    def load(self):
        train.get_checkpoint()


class UnsavedShard:
    def __init__(self, folder):
        dataset = data.from_items(rows()).random_shuffle(seed=0)
        self.file, self.shard = folder / "state", DataConfig().configure({"train": dataset}, 1, None, None)[0]["train"]
        self.shard._rank_info = RankInfo(exact=None)
        self.set_epoch = self.shard.set_epoch

    def batches(self):
        return self.shard.iter_torch_batches(batch_size=2, prefetch_batches=0)

    def saver(self):
        return self.shard._checkpoint_state

    def store(self, state):
        self.file.write_text(json.dumps(state))

    def load(self):
        self.shard._restore_checkpoint(json.loads(self.file.read_text()))


class SavedShard(UnsavedShard):
    def saver(self):
        return self.shard.state_dict

    def load(self):
        self.shard.load_state_dict(json.loads(self.file.read_text()))


class SavedIterator(SavedShard):
    def __init__(self, folder):
        self.file, self.shard = folder / "state", data.from_items(rows()).random_shuffle(seed=0).iterator()
        self.set_epoch = self.shard.set_epoch


SOURCES = [SavedLoader, UnsavedLoader, SavedStream, SavedShard, UnsavedShard]
PREFETCHERS = [preloaded, one_ahead, three_ahead, teed, paired, threaded]


class Killed(Exception):
    pass


class Job:
    """Trains for three epochs. It saves only at the steps in `stops`, and a restart follows each."""

    def __init__(self, kind, folder, *stops):
        self.kind, self.folder, self.stops = kind, folder, list(stops)
        self.steps, self.first_epoch, self.restarted = [], 0, False

    def step(self, epoch, batch):
        (torch.ones(1, requires_grad=True) * batch["x"]).sum().backward()
        STEP_TIMER.steps += 1
        self.steps.append((epoch, batch["id"].tolist()))

    def save(self, source, first_epoch):
        if len(self.steps) in self.stops:
            self.stops.remove(len(self.steps))
            source.store(source.saver()())
            self.first_epoch, self.restarted = first_epoch, True
            raise Killed

    def run(self, program):
        def attempt():
            torch.manual_seed(0)
            with contextlib.suppress(Killed):
                program(self, self.kind(self.folder))

        for _ in range(1 + len(self.stops)):
            checkpoint = train.Checkpoint(self.folder) if self.restarted else None
            with pytest.MonkeyPatch.context() as patch, train.Session(attempt, checkpoint=checkpoint) as own:
                patch.setattr(STEP_TIMER, "steps", 0)
                own.run()
        return self.steps

    def load(self, source):
        if self.restarted:
            source.load()


def training(prefetch, prepare, *, after_loop=False, set_epoch=False):
    def program(job, source):
        job.load(source)
        for epoch in range(job.first_epoch, 3):
            if set_epoch:
                source.set_epoch(epoch)
            for batch in prefetch(source.batches(), prepare):
                job.step(epoch, batch)
                if not after_loop:
                    job.save(source, epoch)
            job.save(source, epoch + 1)

    return program


def without_repeats(steps):
    return [step for number, step in enumerate(steps) if step not in steps[:number]]


@pytest.mark.parametrize("set_epoch", [False, True])
@pytest.mark.parametrize("prepare", [untouched, partly_copied, copy.deepcopy])
@pytest.mark.parametrize("prefetch", PREFETCHERS)
@pytest.mark.parametrize("kind", SOURCES)
def test_a_restart_loses_no_batch_and_repeats_none_in_silence(kind, prefetch, prepare, set_epoch, tmp_path, capsys):
    program = training(prefetch, prepare, set_epoch=set_epoch)
    calm, repeating = Job(kind, tmp_path).run(program), []
    assert len(calm) == 3 * BATCHES
    for stop in (1, 2, 4, 6, 7, 8, 9, 12):
        steps = Job(kind, tmp_path, stop).run(program)
        log = capsys.readouterr().err
        if steps != calm:
            assert "may repeat" in log or "again" in log, stop
            for epoch in range(3):
                assert len({row for at, batch in steps if at == epoch for row in batch}) == 2 * BATCHES, stop
            repeating.append(stop)
    if prefetch is not threaded or (prepare is not copy.deepcopy and kind in (SavedLoader, SavedStream, SavedShard)):
        assert not repeating


@pytest.mark.parametrize("set_epoch", [False, True])
@pytest.mark.parametrize("prepare", [untouched, partly_copied, copy.deepcopy])
@pytest.mark.parametrize("prefetch", [preloaded, one_ahead, three_ahead, teed, paired])
@pytest.mark.parametrize("kind", SOURCES)
def test_a_restart_after_every_step_repeats_only_what_is_in_hand(kind, prefetch, prepare, set_epoch, tmp_path, capsys):
    """No attempt lasts long enough to show the loop's rhythm."""
    program = training(prefetch, prepare, set_epoch=set_epoch)
    calm = Job(kind, tmp_path).run(program)
    steps = Job(kind, tmp_path, *range(1, BATCHES + 1)).run(program)
    if prefetch is three_ahead:
        assert without_repeats(steps) == calm
        assert len(steps) <= len(calm) + 3
        assert steps == calm or "may repeat" in capsys.readouterr().err
    else:
        assert steps == calm


@pytest.mark.parametrize("prepare", [untouched, partly_copied, copy.deepcopy])
@pytest.mark.parametrize("kind", [SavedLoader, UnsavedLoader])
def test_a_generator_that_fails_on_an_empty_epoch_gets_only_the_last_batch_again(kind, prepare, tmp_path, capsys):
    program = training(never_empty, prepare, set_epoch=True)
    calm = Job(kind, tmp_path).run(program)
    for stops in ([BATCHES], range(1, BATCHES + 1)):
        assert Job(kind, tmp_path, *stops).run(program) == calm[:BATCHES] + calm[BATCHES - 1 :]
        assert "may repeat" in capsys.readouterr().err


@pytest.mark.parametrize("prepare", [untouched, copy.deepcopy])
@pytest.mark.parametrize("prefetch", PREFETCHERS)
@pytest.mark.parametrize("kind", SOURCES)
def test_a_save_after_a_prefetchers_loop_resumes_exactly(kind, prefetch, prepare, tmp_path):
    program = training(prefetch, prepare, after_loop=True)
    assert Job(kind, tmp_path, BATCHES).run(program) == Job(kind, tmp_path).run(program)


@pytest.mark.parametrize("prepare", [untouched, copy.deepcopy])
@pytest.mark.parametrize("kind", SOURCES)
def test_a_batch_that_was_fetched_just_before_the_save_is_given_again(kind, prepare, tmp_path):
    def with_while(job, source):
        job.load(source)
        for epoch in range(job.first_epoch, 3):
            prefetcher = Preloader(source.batches(), prepare)
            batch = prefetcher.next()
            while batch is not None:
                job.step(epoch, batch)
                batch = prefetcher.next()
                job.save(source, epoch + (batch is None))

    def saving_first(job, source):
        job.load(source)
        for epoch in range(job.first_epoch, 3):
            for batch in plain(source.batches(), prepare):
                job.save(source, epoch)
                job.step(epoch, batch)

    for program in (with_while, saving_first):
        calm = Job(kind, tmp_path).run(program)
        for stop in (2, 5, 6, 7, 8, 9):
            assert Job(kind, tmp_path, stop).run(program) == calm, (program.__name__, stop)


@pytest.mark.parametrize("prepare", [untouched, copy.deepcopy])
@pytest.mark.parametrize("prefetch", [preloaded, three_ahead, threaded])
@pytest.mark.parametrize("kind", [SavedLoader, UnsavedLoader, SavedShard, UnsavedShard])
def test_a_prefetcher_that_goes_round_the_data_loses_nothing_between_epochs(kind, prefetch, prepare, tmp_path):
    def cycled(source):
        while True:
            yield from source.batches()

    def program(job, source):
        job.load(source)
        for batch in itertools.islice(prefetch(cycled(source), prepare), 3 * BATCHES):
            job.step(0, batch)
            job.save(source, 0)

    calm = Job(kind, tmp_path).run(program)
    for stop in (4, 7, 8, 9, 12):
        steps = Job(kind, tmp_path, stop).run(program)
        assert without_repeats(steps)[:14] == without_repeats(calm)[:14], stop
        assert prefetch is threaded or steps[: len(calm)] == calm, stop


@pytest.mark.parametrize("prefetch", [preloaded, three_ahead, threaded])
@pytest.mark.parametrize("kind", [UnsavedLoader, UnsavedShard])
def test_a_script_that_prefetches_and_skips_batches_itself_skips_none_twice(kind, prefetch, tmp_path):
    def program(job, source):
        job.load(source)
        for epoch in range(job.first_epoch, 3):
            done = len(job.steps) - epoch * BATCHES if epoch == job.first_epoch else 0
            for number, batch in enumerate(prefetch(source.batches(), untouched)):
                if number < done:
                    continue
                job.step(epoch, batch)
                job.save(source, epoch)

    calm = Job(kind, tmp_path).run(program)
    for stop in (4, 12):
        assert Job(kind, tmp_path, stop).run(program) == calm, stop
    for stop in (1, 2):  # Fewer batches are skipped than the prefetcher holds.
        assert set(map(str, Job(kind, tmp_path, stop).run(program))) == set(map(str, calm)), stop


def peek(source):
    next(iter(source.batches()))


def statistics(source):
    with torch.no_grad():
        return sum(batch["x"].sum() for batch in source.batches())


@pytest.mark.parametrize("look", [peek, statistics])
@pytest.mark.parametrize("when", ["before loading", "after loading", "before each epoch", "after each epoch", "last"])
@pytest.mark.parametrize("kind", [SavedLoader, UnsavedLoader, SavedIterator, SavedShard, UnsavedShard])
def test_an_extra_pass_changes_no_order_after_a_restart(kind, when, look, tmp_path):
    def looking(*, after_loop):
        def program(job, source):
            def look_if(now):
                if now == when:
                    look(source)

            if kind is UnsavedShard:  # A trainer restores it before the function runs.
                job.load(source)
            look_if("before loading")
            if kind is not UnsavedShard:
                job.load(source)
            look_if("after loading")
            for epoch in range(job.first_epoch, 3):
                look_if("before each epoch")
                for batch in source.batches():
                    job.step(epoch, batch)
                    if not after_loop:
                        job.save(source, epoch)
                look_if("after each epoch")
                job.save(source, epoch + 1)
                look_if("last")

        return program

    for after_loop, stops in ((False, (1, 3, 8, 11)), (True, (8, 16))):
        calm = Job(kind, tmp_path).run(program := looking(after_loop=after_loop))
        assert len({str([batch for at, batch in calm if at == epoch]) for epoch in range(3)}) == 3
        for stop in stops:
            assert Job(kind, tmp_path, stop).run(program) == calm, (after_loop, stop)


@pytest.mark.parametrize("kind", [SavedLoader, UnsavedLoader, SavedShard, UnsavedShard])
def test_an_extra_pass_after_set_epoch_does_not_lose_the_place(kind, tmp_path):
    def program(job, source):
        job.load(source)
        for epoch in range(job.first_epoch, 3):
            source.set_epoch(epoch)
            statistics(source)
            for batch in source.batches():
                job.step(epoch, batch)
                job.save(source, epoch)

    calm = Job(kind, tmp_path).run(program)
    for stop in (3, 11):
        assert Job(kind, tmp_path, stop).run(program) == calm, stop


@pytest.mark.parametrize("kind", SOURCES)
def test_a_thread_that_runs_freely_loses_no_batch(kind, tmp_path):
    def in_background(batches, _):
        def fetch():
            for batch in itertools.chain(batches, [None]):
                ready.put(batch)

        ready = queue.Queue()
        (thread := threading.Thread(target=fetch)).start()
        try:
            yield from iter(ready.get, None)
        finally:
            thread.join()

    program = training(in_background, untouched)
    calm = Job(kind, tmp_path).run(program)
    for stop in range(1, 11):
        steps = Job(kind, tmp_path, stop).run(program)
        assert (without_repeats(steps) if kind in (UnsavedLoader, UnsavedShard) else steps) == calm, stop


@pytest.mark.parametrize("prepare", [untouched, copy.deepcopy])
@pytest.mark.parametrize("kind", SOURCES)
def test_a_loop_that_accumulates_gradients_or_warms_up_is_not_taken_for_a_prefetcher(kind, prepare, tmp_path):
    def accumulating(job, source):
        job.load(source)
        for epoch in range(job.first_epoch, 3):
            for batch in plain(source.batches(), prepare):
                job.step(epoch, batch)
                STEP_TIMER.steps -= len(job.steps) % 2
                job.save(source, epoch)

    def warming_up(job, source):
        job.load(source)
        for epoch in range(job.first_epoch, 3):
            for batch in source.batches():
                if len(job.steps) < 3:
                    job.steps.append((epoch, batch["id"].tolist()))
                else:
                    job.step(epoch, batch)
                job.save(source, epoch)

    for program in (accumulating, warming_up):
        calm = Job(kind, tmp_path).run(program)
        for stop in (4, 6, 8, 10):
            assert Job(kind, tmp_path, stop).run(program) == calm, (program.__name__, stop)
