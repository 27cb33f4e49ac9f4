"""`python -m benchmarks [NAMES] [--quick]`. It prints the table, and writes that and a chart to a folder."""

import argparse
import os
import signal
import sys
import time
import traceback
from pathlib import Path

from benchmarks import chart, isolation, machine, table
from benchmarks.bench import Bench
from benchmarks.measures import HEADLINE, MEASURES, WITH_RAY
from benchmarks.workload import ROOT


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Fleet side by side with torchrun and Ray.")
    names = f"`all`, or any of {', '.join(MEASURES)}; default: the first {len(HEADLINE)}"
    parser.add_argument("names", nargs="*", metavar="NAME", help=names)
    parser.add_argument("--out", type=Path, default=ROOT / "build/bench", help="the folder for the table and the chart")
    parser.add_argument("--quick", action="store_true", help="one small round, only to show that the code works")
    parser.add_argument("--rounds", type=int, metavar="N", help="rounds of every measure, instead of each one's own")
    parser.add_argument(
        "--ray-python",
        type=Path,
        default=ROOT / ".venv/ray/bin/python",
        metavar="PATH",
        help="an interpreter that has Ray; default: the one that `make bench` sets up",
    )
    parser.add_argument(
        "--baseline",
        type=lambda path: Path(path).absolute(),
        metavar="FOLDER",
        help="for `release`: another checkout to compare with; default: the previous release",
    )
    options = parser.parse_args()
    if options.baseline and not ("release" in options.names and (options.baseline / "fleet").is_dir()):
        parser.error("--baseline takes a checkout of Fleet, and goes with the measure `release`")
    options.names = list(MEASURES) if options.names == ["all"] else options.names or list(HEADLINE)
    if unknown := [name for name in options.names if name not in MEASURES]:
        parser.error(f"there is no measure {unknown[0]!r}; choose from {', '.join(MEASURES)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if WITH_RAY.isdisjoint(options.names):
        options.ray_python = None
    elif options.ray_python.exists():
        options.ray_python = options.ray_python.absolute()
    else:
        parser.error(f"{options.ray_python} does not exist; run `make bench`, or pass --ray-python")
    return options


def main() -> int:
    options = parse()
    isolation.enter()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped on the way out.
    load, began = os.getloadavg()[0], time.monotonic()
    rows: list[table.Row] = []
    failed = False
    for name in options.names:
        print(f"[{time.monotonic() - began:4.0f} s] {name}", file=sys.stderr)
        try:
            with Bench(options.quick, options.rounds, options.ray_python, options.baseline) as bench:
                rows += MEASURES[name](bench)
        except Exception:
            # The other measures' minutes are still worth having.
            traceback.print_exc()
            rows.append(table.Row(f"{name}: failed", None))
            failed = True
    results = (
        f"{table.render(rows, judged=not options.quick)}\n\n"
        f"{machine.hardware()}; load average {load:.1f} at the start; {time.monotonic() - began:.0f} s in all.\n"
        f"{machine.versions(options.ray_python)}.\n"
    )
    print(results, end="", flush=True)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results.md").write_text(results)
    chart.draw(rows, options.out / "results.svg")
    print(f"The results are in {options.out}.", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
