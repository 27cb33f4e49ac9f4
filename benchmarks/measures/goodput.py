"""The share of a job's wall time that goes into steps that it keeps, while its ranks are being killed."""

import contextlib
import time
from functools import partial

from benchmarks.bench import FLEET, Bench, Launch
from benchmarks.measures.recovery import check_resumed, kill, wait_for_a_checkpoint
from benchmarks.table import Row, Target
from benchmarks.workload import RANKS, ROOT, check

_KILLS = 3
_SAVE_EVERY_S = 0.5


def measure(bench: Bench) -> list[Row]:
    period_s = bench.size(30, 4)

    def sample(launch: Launch) -> float:
        workload, began = bench.workload("resumable", every_s=_SAVE_EVERY_S), time.monotonic()

        def sleep_until(moment: float) -> None:
            time.sleep(max(0, moment - time.monotonic()))

        with launch(workload, max_failures=_KILLS):
            wait_for_a_checkpoint(workload)
            for attempt in range(1, _KILLS + 1):
                sleep_until(began + (attempt - 0.5) * period_s)
                # Early, midway and late between two saves, so that as much work is lost as on average.
                saved = workload.wait_for("saved", after=time.monotonic())["time"]
                sleep_until(saved + _SAVE_EVERY_S * (attempt - 0.5) / _KILLS)
                kill(workload, attempt, rank=attempt % RANKS)
            sleep_until(began + _KILLS * period_s)
            workload.wait_for("step", attempt=_KILLS + 1)
            workload.stop()
        wall_s = time.monotonic() - began
        check_resumed(workload, _KILLS)
        kept: list[float] = []
        for entry in workload.entries("step"):
            check(entry["step"] <= len(kept) + 1, f"step {len(kept) + 1} was skipped")
            # A step that runs again replaces its earlier run, and undoes all that came after that.
            kept[entry["step"] - 1 :] = [entry["time"] - entry["began"]]
        return 100 * sum(kept) / wall_s

    sides = bench.launchers()
    sides[FLEET] = partial(sides[FLEET], keep_checkpoints=3)
    with contextlib.chdir(ROOT / "benchmarks/workloads"):  # Fleet sends the current folder.
        shares = bench.compare(1, sample, sides, unit="%")
    name, ours = f"goodput, a rank killed every {period_s} s", shares.pop(FLEET)
    goal = Target("at least 97%", least=97)
    return [Row(name, ours, peer, target=None if at else goal) for at, peer in enumerate(shares.values())]
