"""The share of a job's wall time that goes into steps that it keeps, while its ranks are being killed."""

import time

from benchmarks.bench import Bench
from benchmarks.measures.recovery import check_resumed, kill
from benchmarks.table import Row, Series, Target
from benchmarks.workload import RANKS, check

_KILLS = 3


def measure(bench: Bench) -> list[Row]:
    fleet = bench.fleet()
    period_s, length_s = bench.size((30, 95), (4, 15))

    def sample() -> float:
        workload, began = bench.workload("resumable"), time.monotonic()

        def sleep_until(offset_s: float) -> None:
            time.sleep(max(0, began + offset_s - time.monotonic()))

        with fleet.running(workload, max_failures=_KILLS, keep_checkpoints=3):
            for attempt in range(1, _KILLS + 1):
                sleep_until(attempt * period_s)
                kill(workload, attempt, rank=attempt % RANKS)
            sleep_until(length_s)
            workload.stop()
        wall_s = time.monotonic() - began
        check_resumed(workload, _KILLS)
        kept: list[float] = []
        for entry in workload.entries("step"):
            check(entry["step"] <= len(kept) + 1, f"step {len(kept) + 1} was skipped")
            # A step that runs again replaces its earlier run, and undoes all that came after that.
            kept[entry["step"] - 1 :] = [entry["time"] - entry["began"]]
        return 100 * sum(kept) / wall_s

    (shares,) = bench.rounds(1, sample)
    name = f"goodput, a rank killed every {period_s} s"
    return [Row(name, Series(shares, "%"), target=Target("at least 95%", least=95))]
