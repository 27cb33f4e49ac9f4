"""Dividing an epoch among ranks, and taking it up again."""

import itertools
import json
import threading
from collections import Counter
from dataclasses import dataclass, field

import numpy
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fleet import data
from fleet.data.dataset import of_blocks
from fleet.model.errors import FormatError
from tests.data.test_dataset import ids
from tests.harness import until


@dataclass
class Watched:
    """A block that notes which rows are read."""

    first: int
    rows: int
    reads: list = field(default_factory=list)
    size = property(lambda self: 8 * self.rows)
    identity = property(lambda self: f"{self.first}+{self.rows}")

    def read(self, start, stop, names):
        self.reads += range(self.first + start, self.first + stop)
        yield {"id": numpy.arange(self.first + start, self.first + stop)}


def watched(sizes):
    reads = []
    blocks = [Watched(sum(sizes[:at]), size, reads) for at, size in enumerate(sizes)]
    return of_blocks(blocks, 0), reads


@settings(max_examples=300, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    sizes=st.lists(st.integers(1, 300), min_size=1, max_size=6).filter(lambda sizes: sum(sizes) >= 12),
    order=st.sampled_from(["as stored", "blocks", "rows", "small windows"]),
    transform=st.sampled_from([None, "map", "filter"]),
    equal=st.booleans(),
    epoch=st.integers(0, 20),
    lives=st.lists(
        st.tuples(
            st.integers(1, 6), st.integers(1, 20), st.none() | st.integers(1, 70), st.integers(0, 9), st.integers(0, 3)
        ),
        min_size=1,
        max_size=4,
    ),
)
def test_committed_steps_cover_each_row_once_an_epoch(sizes, order, transform, equal, epoch, lives):
    """Each life has its own ranks, batch size and local shuffle. It commits some steps, and loses some more."""
    dataset, every = watched(sizes)[0], range(sum(sizes))
    if transform == "map":
        dataset = dataset.map(lambda row: row, concurrency=0)
    elif transform == "filter":
        dataset, every = dataset.filter(lambda row: row["id"] % 3, concurrency=0), [row for row in every if row % 3]
    if order == "blocks":
        dataset = dataset.randomize_block_order()
    elif order != "as stored":
        dataset = dataset.random_shuffle(window_mib=1 if order == "rows" else 0.001)

    committed, state = Counter(), None
    for number, (ranks, batch_size, buffer, steps, lost) in enumerate(lives, start=1):
        states, counts = [], set()
        for shard in dataset.streaming_split(ranks, equal=equal):
            shard.load_state_dict(state) if state else shard.set_epoch(epoch)
            batches = iter(shard.iter_batches(batch_size=batch_size, local_shuffle_buffer_size=buffer))
            rows = [row for b in itertools.islice(batches, steps if number < len(lives) else None) for row in b["id"]]
            committed.update(rows)
            counts.add(len(rows))
            states.append(json.dumps(shard.state_dict()))
            list(itertools.islice(batches, lost))
        assert max(counts) - min(counts) <= (not equal)
        assert not equal or len(set(states)) == 1
        state = json.loads(states[0])
        if state["epoch"] > epoch:
            break
    assert set(committed.values()) == {1}
    assert committed.keys() <= set(every)
    assert len(every) - len(committed) < (ranks if equal else 1)


def test_a_skewed_filter_and_a_transform_that_drops_late_rows_still_split_equally():
    for dataset in (
        data.range(10_000).filter(lambda row: row["id"] < 3000),
        data.range(10_000).map_batches(lambda batch: {"id": batch["id"][batch["id"] < 3000]}),
    ):
        shares = [ids(shard) for shard in dataset.streaming_split(3, equal=True)]
        assert shares == [list(range(start, start + 1000)) for start in (0, 1000, 2000)]


def test_left_over_rows_are_others_in_each_epoch():
    shards = data.range(11).streaming_split(4, equal=True)
    left_out = [set(range(11)).difference(*map(ids, shards)) for _ in range(4)]
    assert left_out == [{8, 9, 10}, {5, 6, 7}, {2, 3, 4}, {10, 0, 1}]


def test_ranks_on_one_node_get_neighbouring_shares():
    shards = data.range(4).streaming_split(4, equal=True, locality_hints=["b", "a", "b", "a"])
    assert list(map(ids, shards)) == [[0], [2], [1], [3]]


def test_a_rank_reads_only_its_share_and_nothing_that_it_skips():
    dataset, reads = watched([1000])
    first = dataset.streaming_split(2, equal=True)[1]
    for _ in itertools.islice(first.iter_batches(batch_size=100), 3):
        pass
    assert reads == list(range(500, 1000))
    reads.clear()
    second = dataset.streaming_split(2, equal=True)[1]
    second.load_state_dict(first.state_dict())
    assert ids(second) == reads == list(range(800, 1000))


def test_a_resumed_pass_gives_the_very_batches_of_an_undisturbed_one():
    def shard():
        noisy = data.range(900).random_shuffle(seed=0).map(lambda row: {"id": numpy.random.randint(10**9)})
        return noisy.streaming_split(2, equal=True)[1]

    options = {"batch_size": 7, "local_shuffle_buffer_size": 50}
    first, second = shard(), shard()
    before = [int(row) for batch in itertools.islice(first.iter_batches(**options), 30) for row in batch["id"]]
    second.load_state_dict(first.state_dict())
    undisturbed = shard()
    assert before + ids(second, **options) == ids(undisturbed, **options)
    assert ids(second, **options) == ids(undisturbed, **options)


@pytest.mark.parametrize("exact", [False, True])
def test_after_a_break_the_next_pass_is_whole_unless_resume_is_exact(exact):
    shard = data.range(6).iterator()
    shard._rank_info.exact = exact
    next(iter(shard.iter_batches(batch_size=2)))
    assert ids(shard) == ([2, 3, 4, 5] if exact else [0, 1, 2, 3, 4, 5])
    list(itertools.islice(shard.iter_batches(batch_size=2), 3))  # Left at the very end, it is over either way.
    assert ids(shard) == [0, 1, 2, 3, 4, 5]


def test_a_position_in_other_data_or_a_newer_format_is_refused():
    state = data.range(6).iterator().state_dict()
    with pytest.raises(data.DataError, match="other data"):
        data.range(7).iterator().load_state_dict(state)
    with pytest.raises(FormatError, match="version 2"):
        data.range(6).iterator().load_state_dict({**state, "version": 2})


def test_a_memory_limit_bounds_what_is_read_ahead():
    def read_ahead(limit):
        dataset, reads = watched([100] * 50)
        dataset.context.execution_options.resource_limits = data.ExecutionResources(object_store_memory=limit)
        batches = iter(dataset.iter_batches(batch_size=100))
        next(batches)
        until(lambda: len(reads) >= (400 if limit else 5000))
        threading.Event().wait(0.1)  # Time for it to overshoot, if it would.
        return len(reads)

    assert (read_ahead(3 * 800), read_ahead(None)) == (400, 5000)


@pytest.mark.parametrize("preserve_order", [True, False])
def test_a_slow_chunk_is_overtaken_unless_order_is_preserved(tmp_path, preserve_order):
    def slow_at_first(batch):
        if batch["id"][0] == 0:
            until((tmp_path / "later").exists)
        elif batch["id"][0] == (1024 if preserve_order else 2048):
            (tmp_path / "later").touch()
        return batch

    dataset = data.range(4096).map_batches(slow_at_first, concurrency=2)
    dataset.context.execution_options = data.ExecutionOptions(
        data.ExecutionResources(cpu=2), preserve_order=preserve_order
    )
    order = ids(dataset)
    assert sorted(order) == list(range(4096))
    assert (order == sorted(order)) == preserve_order


def test_an_epoch_that_had_ended_when_it_was_saved_gives_nothing_more():
    first, second = (data.range(9).random_shuffle(seed=0).iterator() for _ in range(2))
    ids(first)
    second.load_state_dict(first.state_dict())
    second.set_epoch(0)
    assert ids(second) == []
    second.set_epoch(1)
    assert ids(second) == ids(first)
