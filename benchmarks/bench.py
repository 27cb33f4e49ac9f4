"""What a measure works with: a scratch folder, servers that last as long as it does, and interleaved rounds."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from benchmarks import machine
from benchmarks.launchers.command import torchrun
from benchmarks.launchers.fleet import Fleet
from benchmarks.launchers.floor import Floor
from benchmarks.launchers.ray import Ray
from benchmarks.table import Series
from benchmarks.workload import ROOT, Workload
from tests.harness import S3
from tests.harness.servers import AWS

T = TypeVar("T")

Launch = Callable[..., contextlib.AbstractContextManager[Any]]
"""Starts a workload, with `max_failures` if given, and waits for it to succeed after the block."""

FLEET, FLOOR, TORCHRUN, RAY, RAY_TUNED = "", "bare fork", "torchrun", "Ray", "Ray, tuned"

_FOREIGN_SETTINGS = ("FLEET_", "AWS_", "CELERY_", "RAY_", "OMP_", "PET_")


class Bench(contextlib.ExitStack):
    def __init__(self, quick: bool, rounds: int | None, ray_python: Path | None, baseline: Path | None = None) -> None:
        super().__init__()
        self.baseline = baseline
        """A checkout to compare with, in place of the previous release."""
        self.quick, self._rounds, self._ray_python = quick, rounds, ray_python
        self.variables: dict[str, object] = {}
        """For the services of fleets that are yet to start."""

    def __enter__(self) -> Self:
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True)))
        for name in list(os.environ):
            if name.startswith(_FOREIGN_SETTINGS) or name.lower().endswith("_proxy"):
                del os.environ[name]
        os.environ.update(AWS, AWS_CONFIG_FILE=os.devnull, GLOO_SOCKET_IFNAME="lo")
        if (tools := str(ROOT / ".tools/bin")) not in os.get_exec_path():
            os.environ["PATH"] = os.pathsep.join([tools, *os.get_exec_path()])
        return self

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def workload(self, name: str, **config: object) -> Workload:
        return Workload(self.folder, name, **config)

    @functools.cached_property
    def s3(self) -> S3:
        server = S3(self.folder / "s3")
        self.callback(server.kill)
        return server.start()

    def fleet(self, *, on_s3: bool = True) -> Fleet:
        """A new warm fleet. It stops when the measure ends, unless it is closed sooner."""
        return self.enter_context(
            Fleet(Path(tempfile.mkdtemp(prefix="f", dir=self.folder)), self.s3 if on_s3 else None, **self.variables)
        )

    def ray(self) -> Ray:
        assert self._ray_python, "add this measure to WITH_RAY"
        return self.enter_context(Ray(self._ray_python, Path(tempfile.mkdtemp(prefix="r", dir=self.folder))))

    def launchers(self) -> dict[str, Launch]:
        """Every side, by its label. Those that can be warm are."""
        floor, fleet, ray = self.enter_context(Floor()), self.fleet(), self.ray()
        rays = {RAY: ray.running, RAY_TUNED: functools.partial(ray.running, tuned=True)}
        return {FLEET: fleet.running, FLOOR: floor.running, TORCHRUN: torchrun, **rays}

    def compare(
        self, usual: int, sample: Callable[[T], float], sides: Mapping[str, T], unit: str = "s"
    ) -> dict[str, Series]:
        samples = self.rounds(usual, *(functools.partial(sample, side) for side in sides.values()))
        return {label: Series(values, unit, label) for label, values in zip(sides, samples, strict=True)}

    settle = staticmethod(machine.settle)

    def rounds(self, usual: int, *sides: Callable[[], T]) -> list[list[T]]:
        """Each side's samples. A round runs every side once, and the next round starts with the next side."""
        samples: list[list[T]] = [[] for _ in sides]
        count = self._rounds or self.size(usual, 1)
        for number in range(count):
            for turn in range(len(sides)):
                side = (number + turn) % len(sides)
                machine.settle()
                samples[side].append(sides[side]())
            print(f"         round {number + 1} of {count}", file=sys.stderr)
        return samples
