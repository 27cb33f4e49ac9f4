"""A trainer's shards under the loops that people write: training, evaluation, and going on after a restart."""

import copy
import itertools
import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fleet import data
from fleet.data import DataError
from fleet.data.iterator import RankInfo
from fleet.data.shard import role_of
from fleet.system.step_timer import STEP_TIMER
from fleet.train import DataConfig


@pytest.fixture(autouse=True)
def _no_steps_yet(monkeypatch):
    monkeypatch.setattr(STEP_TIMER, "steps", 0)


def step():
    """What a rank notes when an optimizer steps."""
    STEP_TIMER.steps += 1


class Rank:
    """One rank's shard as a trainer seats it. `save` takes the record that a checkpoint would hold."""

    def __init__(self, dataset, name="train", ranks=1, rank=0, saved=None, exact=None):
        self.shard = DataConfig().configure({name: dataset}, ranks, None, None)[rank][name]
        self.reports = self.collectives = 0
        self.shard._rank_info = RankInfo(name, ranks, exact=exact, messages=lambda: (self.reports, self.collectives))
        if saved:
            self.shard._restore_checkpoint(saved, first_rank=rank == 0)

    def save(self, **options):
        self.reports += 1
        return json.loads(json.dumps(self.shard._checkpoint_state(**options)))

    def epoch(self, size, work=None, **options):
        batches = []
        for batch in self.shard.iter_batches(batch_size=size, prefetch_batches=0, **options):
            batches.append(batch["id"].tolist())
            self.collectives += work in ("communicate", "train")
            if work == "train":
                step()
        return batches


def flat(batches):
    return [row for batch in batches for row in batch]


SIZES = {"rows": st.integers(1, 80), "size": st.integers(1, 12), "ranks": st.integers(1, 7), "shuffle": st.booleans()}
EXAMPLES = settings(
    max_examples=80, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def rows_of(rows, shuffle):
    dataset = data.range(rows, override_num_blocks=3)
    return dataset.random_shuffle(seed=0) if shuffle else dataset


@EXAMPLES
@given(**SIZES, name=st.sampled_from(["val", "photos", "train"]), communicates=st.booleans())
def test_an_evaluation_of_any_size_sees_each_sample_once(rows, size, ranks, shuffle, name, communicates):
    if rows < ranks:
        name = "val"
    work = "communicate" if communicates and size > 1 and rows >= ranks else None
    everyone = [Rank(rows_of(rows, shuffle), name, ranks, rank) for rank in range(ranks)]
    for _ in range(2):
        with torch.set_grad_enabled(name != "train"):
            shares = [rank.epoch(size, work) for rank in everyone]
            assert [rank.shard.count() for rank in everyone] == [len(flat(share)) for share in shares]
        seen = flat(map(flat, shares))
        assert (sorted(seen) if shuffle else seen) == list(range(rows))
        assert all(0 < len(batch) <= size for batch in flat(shares))
        assert not work or len(set(map(len, shares))) == 1


@EXAMPLES
@given(
    **SIZES,
    name=st.sampled_from(["train", "photos"]),
    work=st.sampled_from(["train", "communicate"]),
    drop=st.booleans(),
)
@pytest.mark.filterwarnings("ignore:.*gives no batches")
def test_training_of_any_size_gives_ranks_equal_numbers_of_batches(rows, size, ranks, shuffle, name, work, drop):
    if rows < ranks:
        with pytest.raises(DataError, match="cannot be divided equally"):
            Rank(rows_of(rows, shuffle), name, ranks)
        return
    everyone = [Rank(rows_of(rows, shuffle), name, ranks, rank) for rank in range(ranks)]
    for epoch in range(2):
        shares = [rank.epoch(size, work, drop_last=drop) for rank in everyone]
        assert len(set(map(len, shares))) == 1
        seen = Counter(flat(map(flat, shares)))
        assert set(seen.values()) <= {1}
        assert drop or rows - len(seen) < ranks
        if name == "train" or (work == "train" and epoch):
            assert len({tuple(map(len, share)) for share in shares}) == 1


@EXAMPLES
@given(**SIZES, name=st.sampled_from(["train", "photos", "predict"]), after=st.integers(1, 12), later=st.integers(1, 7))
def test_a_restart_at_any_batch_goes_on_exactly(rows, size, ranks, shuffle, name, after, later):
    def run(rank, ranks, saved=None, stop=None):
        own, batches = Rank(rows_of(max(rows, 7), shuffle), name, ranks, rank, saved), []
        for batch in own.shard.iter_batches(batch_size=size, prefetch_batches=0):
            batches.append(batch["id"].tolist())
            if name != "predict":
                step()
            if len(batches) == stop:
                return batches, own.save()
        return batches, None

    STEP_TIMER.steps = 0
    before = [run(rank, ranks, stop=after) for rank in range(ranks)]
    if saved := before[0][1]:
        for rank in range(ranks):
            assert before[rank][0] + run(rank, ranks, saved)[0] == run(rank, ranks)[0]
        resized = [run(rank, later, saved)[0] for rank in range(later)]
        seen = Counter(flat(flat([*(batches for batches, _ in before), *resized])))
        assert set(seen.values()) == {1}
        assert len(seen) == max(rows, 7) if name == "predict" else len(set(map(len, resized))) == 1


def test_single_rows_are_all_scored_unless_every_batch_needs_every_rank():
    everyone = [Rank(data.range(5), "val", 2, rank) for rank in range(2)]
    assert [[row["id"] for row in rank.shard.iter_rows()] for rank in everyone] == [[0, 1, 2], [3, 4]]
    with pytest.raises(DataError, match="batch_size of 2 or more"):
        everyone[0].epoch(1, "communicate")


@pytest.mark.parametrize(
    ("name", "role"),
    [
        *[(name, "evaluation") for name in ("val", "valid_2", "testSet", "train_eval", "predictions")],
        *[(name, "training") for name in ("train", "retrieval_train", "Pretraining")],
        *[(name, "unknown") for name in ("latest", "values")],
    ],
)
def test_a_name_says_what_a_dataset_is_for(name, role):
    assert role_of(name) == role


def never(batches, done):
    return batches


def by_continue(batches, done):
    for number, batch in enumerate(batches):
        if number >= done:
            yield batch


def by_islice(batches, done):
    return itertools.islice(batches, done, None)


def by_next(batches, done):
    batches = iter(batches)
    for _ in range(done):
        next(batches)
    return batches


def by_rows(batches, done):
    seen = 0
    for batch in batches:
        if (seen := seen + len(batch["id"])) > 2 * done:
            yield batch


def in_pairs(batches, done):
    batches = iter(batches)
    for first in batches:
        yield from [first, *itertools.islice(batches, 1)]


def reading(batches, done):
    for number, batch in enumerate(batches):
        assert len(batch["id"])
        if number < done:
            continue
        yield batch


def ahead(depth, prepare=lambda batch: batch):
    def fetch(batches, done):
        batches = map(prepare, batches)
        waiting = list(itertools.islice(batches, depth))
        for batch in batches:
            waiting.append(batch)
            yield waiting.pop(0)
        yield from waiting

    return fetch


def interrupted(skip, stop, *, model=False, every=0, exact=None, **options):
    """The rows that a loop works on in two epochs of 6 batches, with a restart after `stop` batches of the first."""
    STEP_TIMER.steps = 0
    rows, weight = [], torch.ones(1, requires_grad=True)

    def attempt(saved, done):
        rank = Rank(data.range(12).random_shuffle(seed=0), saved=saved, exact=exact)
        for epoch in range(2):
            for batch in skip(rank.shard.iter_batches(batch_size=2, **options), 0 if epoch else done):
                rows.extend(int(row) for row in batch["id"].to_numpy()) if options else rows.extend(
                    batch["id"].tolist()
                )
                if model:
                    weight * 2
                    step()
                stops = len(rows) == 2 * stop and not saved
                place = rank.save() if stops or every else None
                if stops:
                    return place
        return None

    attempt(attempt(None, 0), stop)
    return rows


UNDISTURBED = Rank(data.range(12).random_shuffle(seed=0))
EXPECTED = flat(UNDISTURBED.epoch(2) + UNDISTURBED.epoch(2))


@pytest.mark.parametrize("stop", [1, 2, 3, 5, 6])
@pytest.mark.parametrize("skip", [never, by_continue, by_islice, by_next])
def test_each_row_is_trained_once_whether_or_not_the_loop_skips_batches_itself(skip, stop):
    assert interrupted(skip, stop) == EXPECTED
    assert interrupted(skip, stop, model=True) == EXPECTED
    assert interrupted(skip, stop, batch_format="pandas") == EXPECTED
    assert interrupted(skip, stop, batch_format="pyarrow", model=True) == EXPECTED


def test_a_loop_may_read_the_batches_that_it_skips_or_collect_several_before_it_works():
    assert interrupted(by_rows, 3, model=True) == interrupted(by_rows, 3, every=1) == EXPECTED
    assert interrupted(in_pairs, 2, model=True) == interrupted(in_pairs, 4) == EXPECTED


@pytest.mark.parametrize("stop", range(1, 7))
def test_a_loop_without_gradients_may_read_the_batches_that_it_skips(stop):
    assert interrupted(reading, stop) == EXPECTED
    assert interrupted(reading, stop, batch_format="pyarrow") == EXPECTED


def test_under_a_debugger_a_loop_that_reads_what_it_may_be_skipping_is_asked_to_say_so():
    before = sys.gettrace()
    sys.settrace(lambda *_: None)
    try:
        assert interrupted(never, 2) == interrupted(by_continue, 2) == EXPECTED
        with pytest.raises(DataError, match="cannot tell whether the loop skips"):
            interrupted(reading, 2)
    finally:
        sys.settrace(before)


def test_a_filter_is_not_taken_for_skipping():
    def without_middle(batches, _):
        for batch in batches:
            if batch["id"][0] in EXPECTED[6:10]:
                continue
            yield batch

    def quiet(batches, _):
        for number, batch in enumerate(batches):
            yield batch
            if number != 99:
                continue
            print(number)

    assert interrupted(without_middle, 3)[:8] == EXPECTED[:6] + EXPECTED[10:12]
    assert interrupted(quiet, 2) == EXPECTED


@pytest.mark.parametrize(("depth", "stop"), [*((1, stop) for stop in range(1, 7)), (2, 3), (2, 4), (2, 5)])
def test_batches_that_a_loop_has_fetched_ahead_are_given_again(depth, stop):
    assert stop == 6 or interrupted(ahead(depth), stop) == EXPECTED
    assert interrupted(ahead(depth), stop, model=True, every=1) == EXPECTED
    if stop > 2:  # This one copies each batch as it comes, so only the rhythm of its work shows how far ahead it is.
        assert interrupted(ahead(depth, dict), stop, model=True, every=1) == EXPECTED
        assert interrupted(ahead(depth, dict), stop, every=1) == EXPECTED


def in_groups(size):
    def fetch(batches):
        batches = iter(batches)
        while group := list(itertools.islice(batches, size)):
            yield from group

    return fetch


def until_none(batches):
    batches = iter(batches)
    while (batch := next(batches, None)) is not None:
        yield batch


class Preloader:
    def __init__(self, batches):
        self.batches = iter(batches)
        self.preload()

    def preload(self):
        try:
            self.waiting = next(self.batches)
        except StopIteration:
            self.waiting = None

    def __iter__(self):
        return self

    def __next__(self):
        if (batch := self.waiting) is None:
            raise StopIteration
        self.preload()
        return batch


def trained(wrap, stop=None, *, rows=(12,), after_loop=False, set_epoch=False, exact=None):
    """The epoch and rows of each step of three epochs. The only save is at step `stop`, and a restart follows it."""
    STEP_TIMER.steps = 0
    steps, weight = [], torch.ones(1, requires_grad=True)

    def attempt(first, places):
        datasets = [data.range(count).random_shuffle(seed=0) for count in rows]
        ranks = [Rank(dataset, saved=place, exact=exact) for dataset, place in zip(datasets, places, strict=True)]
        for epoch in range(first, 3):
            for rank in ranks if set_epoch else ():
                rank.shard.set_epoch(epoch)
            batches = wrap(*(rank.shard.iter_batches(batch_size=2) for rank in ranks))
            for batch in batches:
                steps.append((epoch, [part["id"].tolist() for part in (batch if len(rows) > 1 else [batch])]))
                weight * 2
                step()
                if len(steps) == stop and not after_loop:
                    return epoch, [rank.save() for rank in ranks]
            if len(steps) == stop and after_loop:
                return epoch + 1, [rank.save() for rank in ranks]
        return None

    saved = None
    for _ in range(2 if stop else 1):
        saved = attempt(*saved or (0, [None] * len(rows)))
    return steps


@pytest.mark.parametrize("rows", [(12, 12), (12, 18), (18, 12), (12, 12, 14)])
@pytest.mark.parametrize("exact", [None, True])
def test_zipped_shards_go_on_exactly(rows, exact):
    expected = trained(zip, rows=rows, exact=exact)
    for stop in (3, 6) if exact else (3, 6, 12):
        assert trained(zip, stop, rows=rows, exact=exact) == expected


def lazily(batches):
    """As tqdm, it opens the batches only when it is asked for the first."""
    yield from batches


def cycled(batches):
    while True:
        yield from batches


@pytest.mark.parametrize("rows", [(12, 12), (12, 18), (18, 12), (12, 12, 14)])
def test_shards_that_are_wrapped_and_then_zipped_go_on_exactly(rows):
    def wrap(*each):
        return zip(*map(lazily, each), strict=False)

    expected = trained(wrap, rows=rows)
    for stop in (3, 6, 12):
        assert trained(wrap, stop, rows=rows) == expected


@pytest.mark.parametrize("wrap", [lambda a, b: zip(cycled(a), cycled(b), strict=False), itertools.zip_longest])
def test_a_shard_keeps_its_place_if_the_loop_outlasts_the_shard_beside_it(wrap):
    def attempt(places, count):
        ranks, rows = [Rank(data.range(size), saved=place) for size, place in zip((2, 5), places, strict=True)], []
        for _, second in wrap(*(rank.shard.iter_batches(batch_size=1) for rank in ranks)):
            rows += second["id"].tolist()
            step()
            if len(rows) == count:
                return rows, [rank.save() for rank in ranks]
        return rows, None

    rows, places = [], [None, None]
    for count in (2, 3):
        rows, places = attempt(places, count)
    assert rows == [2, 3, 4]


@pytest.mark.parametrize(("set_epoch", "ahead_by"), [(False, 1), (True, 1), (True, 0)])
@pytest.mark.parametrize("in_each_epoch", [False, True])
def test_a_look_at_the_data_does_not_move_a_position_between_epochs(set_epoch, ahead_by, in_each_epoch):
    def attempt(first, saved, stop):
        rank, rows = Rank(data.range(8).random_shuffle(seed=0), saved=saved), []
        list(rank.shard.iter_batches())
        for epoch in range(first, 4):
            if in_each_epoch and not set_epoch:
                list(rank.shard.iter_batches())
            if set_epoch:
                rank.shard.set_epoch(epoch)
            rows += flat(rank.epoch(2, "train"))
            if epoch == stop:
                return rows, rank.save()
        return rows, None

    runs = []
    for first, stop in ((0, None), (0, 1), (1 + ahead_by, None)):
        runs.append(attempt(first, runs[-1][1] if runs else None, stop))
    assert runs[1][0] + runs[2][0] == runs[0][0]


@pytest.mark.parametrize(
    "wrap", [until_none, Preloader, lambda batches: ahead(1)(batches, 0), in_groups(2), in_groups(3), in_groups(4)]
)
def test_a_loop_that_holds_batches_goes_on_exactly_from_a_save_in_it_or_after_it(wrap):
    expected = trained(iter)
    for stop in (2, 3, 4, 5, 6, 9, 12):
        assert trained(wrap, stop) == expected, stop
    assert trained(wrap, 6, after_loop=True) == expected


class Forwarder:
    def __init__(self, batches):
        self.batches = iter(batches)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.batches)


def until_stop(batches):
    """As BasicSR's CPUPrefetcher."""

    def fetch():
        try:
            return next(source)
        except StopIteration:
            return None

    source = iter(batches)
    return iter(fetch, None)


def until_any_error(batches):
    batches = iter(batches)
    while True:
        try:
            yield next(batches)
        except Exception:
            return


@pytest.mark.parametrize(
    ("wrap", "set_epoch"), [*itertools.product([Forwarder, until_stop], [False, True]), (until_any_error, True)]
)
def test_a_loop_that_expects_next_to_fail_gets_no_extra_epoch_after_a_save_on_its_last_batch(wrap, set_epoch):
    assert trained(wrap, 6, set_epoch=set_epoch) == trained(iter)


def test_the_log_says_when_too_few_batches_are_left_to_show_whether_the_loop_skips(capsys):
    trained(in_groups(4), 4)
    assert "too few to show whether the loop skips" in capsys.readouterr().err


def test_a_compiled_function_takes_batches_that_were_fetched_in_groups():
    graphs, weight, rank = [], torch.ones(1, requires_grad=True), Rank(data.range(24))
    model = torch.compile(lambda b: b["id"] * weight, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for batch in itertools.islice(batches := in_groups(2)(rank.shard.iter_torch_batches(batch_size=2)), 10):
        model(batch)
        step()
    assert flat(Rank(data.range(24), saved=rank.save()).epoch(2)) == [20, 21, 22, 23]
    assert len(graphs) <= 2
    batches.close()


@pytest.mark.parametrize("set_epoch", [False, True])
def test_a_loop_over_collected_batches_starts_its_epoch_again_and_says_so(capsys, set_epoch):
    steps = trained(list, 4, set_epoch=set_epoch)
    assert [epoch for epoch, _ in steps] == [0] * 10 + [1] * 6 + [2] * 6
    assert ("starts epoch 0 again" if set_epoch else "may repeat rows") in capsys.readouterr().err


def test_a_save_before_the_loop_has_shown_how_far_it_fetches_ahead_loses_nothing(capsys):
    assert interrupted(ahead(1, dict), 1, model=True) == EXPECTED
    assert not capsys.readouterr().err
    assert interrupted(ahead(1, copy.deepcopy), 1, model=True) == EXPECTED
    assert "goes back to a safe place in epoch 0" in capsys.readouterr().err


def test_a_loop_that_shows_nothing_is_asked_to_say_whether_it_skips():
    with pytest.raises(DataError, match=r"exact_resume=False\) if it does"):
        interrupted(never, 2, batch_format="pyarrow")
    assert interrupted(never, 2, batch_format="pyarrow", exact=True) == EXPECTED
    assert interrupted(by_islice, 2, batch_format="pyarrow", exact=False) == EXPECTED


def test_a_place_that_the_scripts_own_thread_had_fetched_ahead_to_starts_its_epoch_again(capsys):
    rank = Rank(data.range(12))
    batches = iter(rank.shard.iter_batches(batch_size=2))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(list, itertools.islice(batches, 3)).result()
        in_mid_epoch = rank.save()
        thread.submit(list, batches).result()
    assert flat(Rank(data.range(12), saved=in_mid_epoch).epoch(2)) == list(range(12))
    assert "starts epoch 0 again" in capsys.readouterr().err
    assert flat(Rank(data.range(12), saved=in_mid_epoch, exact=False).epoch(2)) == list(range(12))
    assert flat(Rank(data.range(12), saved=rank.save()).epoch(2)) == list(range(12))


def test_a_look_at_the_data_before_training_does_not_use_up_the_saved_place():
    def attempt(saved, stop):
        rank, rows = Rank(data.range(12).random_shuffle(seed=0), saved=saved), []
        sample = next(iter(rank.shard.iter_batches(batch_size=2)))["id"].tolist()
        total = sum(flat(rank.epoch(5)))
        for batch in rank.shard.iter_batches(batch_size=2):
            rows += batch["id"].tolist()
            if len(rows) == stop:
                return sample, total, rows, rank.save()
        return sample, total, rows, None

    runs = []
    for stop in (None, 4, None):
        runs.append(attempt(runs[-1][3] if runs else None, stop))
    undisturbed, before, after = runs
    assert (*after[:2], before[2] + after[2]) == undisturbed[:3]


@pytest.mark.parametrize(("stopping", "set_epoch", "rows"), [(False, False, 12), (True, False, 8), (False, True, 8)])
def test_a_save_after_break_goes_on_in_that_epoch_only_for_a_pause_or_on_request(stopping, set_epoch, rows):
    rank = Rank(data.range(12))
    list(itertools.islice(rank.shard.iter_batches(batch_size=2), 2))
    resumed = Rank(data.range(12), saved=rank.save(stopping=stopping))
    if set_epoch:
        resumed.shard.set_epoch(0)
    assert flat(resumed.epoch(2)) == list(range(12 - rows, 12))


def test_a_loop_of_a_fixed_number_of_steps_gets_them_all_after_a_restart():
    def epochs(rank, count):
        for _ in range(count):
            batches = iter(rank.shard.iter_batches(batch_size=2))
            rows = [next(batches)["id"].tolist() for _ in range(4)]
            saved = rank.save()
        return rows, saved

    for count, rows in ((1, 8), (2, 11)):
        shuffled = data.range(rows).random_shuffle(seed=0)
        _, saved = epochs(Rank(shuffled), count)
        assert epochs(Rank(shuffled, saved=saved), 1)[0] == epochs(Rank(shuffled), count + 1)[0]


def test_an_evaluation_that_was_under_way_in_a_training_job_starts_again():
    rank = Rank(data.range(6), "val")
    step()
    batches = iter(rank.shard.iter_batches(batch_size=2))
    next(batches)
    resumed = Rank(data.range(6), "val", saved=rank.save())
    assert flat(resumed.epoch(2)) == list(range(6))
