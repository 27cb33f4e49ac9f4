"""From submitting a job to its first DDP step."""

import contextlib
import itertools
import shutil
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.bench import FLEET, FLOOR, RAY, TORCHRUN, Bench, Launch
from benchmarks.table import Row, faster, within
from benchmarks.workload import RANKS, ROOT, Workload, check

_FILES = 800


def stepped_at(workload: Workload) -> float:
    """When the last rank had made its step."""
    entries = workload.from_every_rank("stepped")
    check(all(entry["mean"] == (RANKS + 1) / 2 for entry in entries), f"wrong results: {entries}")
    return max(entry["time"] for entry in entries)


def _project(folder: Path) -> Path:
    """Make a Git repository of the workloads and some of Fleet's own source, as a stand-in for a team's project."""
    shutil.copytree(ROOT / "benchmarks/workloads", folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / ".gitignore", folder)
    source = (path for package in ("fleet", "workers", "tests") for path in sorted((ROOT / package).rglob("*.py")))
    for path in itertools.islice(source, _FILES - len(list(folder.iterdir()))):
        (copy := folder / "src" / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    check(sum(path.is_file() for path in folder.rglob("*")) == _FILES, f"this checkout has fewer than {_FILES} files")
    git = ["git", "-C", str(folder), "-c", "user.name=bench", "-c", "user.email=bench@localhost"]
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-q", "--no-gpg-sign", "-m", "Add the project"]):
        subprocess.run([*git, *arguments], check=True)
    return folder


def measure(bench: Bench) -> list[Row]:
    def sample(launch: Launch) -> float:
        workload, began = bench.workload("first_step"), time.monotonic()
        with launch(workload):
            pass
        return stepped_at(workload) - began

    @contextlib.contextmanager
    def sending(folder: Path, workload: Workload) -> Iterator[None]:
        workload.script = folder / workload.script.name
        with contextlib.chdir(folder), fleet(workload):
            yield

    @contextlib.contextmanager
    def after_an_edit(workload: Workload) -> Iterator[None]:
        (edited / "edit.py").write_text(f"# {workload.folder}")
        with sending(edited, workload):
            yield

    edited = Path(shutil.copytree(ROOT / "benchmarks/workloads", bench.folder / "edited"))
    sides = bench.launchers()
    fleet = sides[FLEET]
    sides |= {FLEET: partial(sending, ROOT / "benchmarks/workloads"), "edited": after_an_edit}
    sides["large"] = partial(sending, _project(bench.folder / "project"))
    for warm_up in () if bench.quick else sides.values():
        sample(warm_up)
    took = bench.compare(5, sample, sides)
    name, floor = "warm submit to first DDP step", took.pop(FLOOR)
    ours, changed, large = (took.pop(side).named("") for side in (FLEET, "edited", "large"))
    return [
        within(name, ours, floor, 1.5),
        *(faster(name, ours, peer, {RAY: 100, TORCHRUN: 15}.get(label)) for label, peer in took.items()),
        within("the same, with code that storage and the node lack", changed, floor),
        within(f"the same, sending an unchanged folder of {_FILES} files", large, floor, 2),
    ]
