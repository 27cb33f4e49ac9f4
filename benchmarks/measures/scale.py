"""What one coordinator and one Redis can carry. The nodes are stand-ins, which run nothing."""

import time

import psutil

from benchmarks.bench import Bench
from benchmarks.launchers.crowd import Crowd
from benchmarks.table import Row, Series, Target, within
from fleet.model import limits
from fleet.store.redis import keys


def measure(bench: Bench) -> list[Row]:
    nodes, ranks, queued, most = bench.size((1000, 1024, 10_000, limits.ACTIVE_JOBS), (20, 64, 500, 1000))
    with Crowd(bench.folder / "folder", nodes) as crowd:
        (idle,) = bench.rounds(3, lambda: _shares(bench, crowd))
        ours, bare = bench.rounds(3, lambda: crowd.dispatch(ranks), lambda: crowd.send_bare(ranks))
        crowd.occupy()
        empty = _memory(crowd)
        (in_folder,) = bench.rounds(3, lambda: crowd.submit(bench.size(3000, 100)))
        queued = max(queued, crowd.unfinished())
        crowd.fill(queued)
        coordinator_kib, redis_kib = ((now - then) / queued for now, then in zip(_memory(crowd), empty, strict=True))
        (long,) = bench.rounds(1, crowd.take_over)
        crowd.fill(most := max(most, queued))
        (longest,) = bench.rounds(1, crowd.take_over)
        (full,) = bench.rounds(1, lambda: _shares(bench, crowd))
        crowd.check_health()
    beating, peer = f"{nodes:,} stand-in nodes beating, share of a core", Series(bare, label="bare Celery sends")
    return [
        Row(beating, Series([sum(each[:2]) for each in idle], "%"), target=Target("under 50%", most=50)),
        Row("of which Redis", Series([redis for _, redis, _ in idle], "%")),
        Row("heartbeats heard", Series([beats for _, _, beats in idle], "a second")),
        Row(f"the same with {most:,} jobs queued", Series([sum(each[:2]) for each in full], "%")),
        within(f"dispatch of {ranks:,} ranks to stand-in nodes", Series(ours), peer, 2),
        Row("submissions accepted, in a folder", Series(in_folder, "a second"), target=Target("at least 500", 500)),
        Row("Redis's memory a queued job", Series([redis_kib], "KiB")),
        Row("coordinator's memory a queued job", Series([coordinator_kib], "KiB")),
        Row(f"a new leader takes over {queued:,} jobs", Series(long)),
        Row(f"a new leader takes over {most:,} jobs", Series(longest)),
    ]


def _shares(bench: Bench, crowd: Crowd) -> list[float]:
    """The coordinator's and Redis's, in percent of a core, and the heartbeats a second that they were for."""
    processes = [psutil.Process(crowd.leader.pid), psutil.Process(crowd.cluster.redis.pid)]

    def totals() -> list[float]:
        beats = sum(map(int, crowd.redis.hvals(keys.HEARTBEATS)))
        return [*(100 * sum(process.cpu_times()[:2]) for process in processes), beats]

    before, began = totals(), time.monotonic()
    time.sleep(bench.size(4, 1))
    after, elapsed_s = totals(), time.monotonic() - began
    return [(now - then) / elapsed_s for now, then in zip(after, before, strict=True)]


def _memory(crowd: Crowd) -> tuple[float, float]:
    """The coordinator's and Redis's, in KiB."""
    resident = psutil.Process(crowd.leader.pid).memory_info().rss
    return resident / limits.KIB, crowd.redis.info("memory")["used_memory"] / limits.KIB
