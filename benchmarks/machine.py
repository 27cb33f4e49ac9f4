"""What the figures were measured on, and waiting for it to be quiet."""

import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil

_QUIET_CORES = 0.3
_PATIENCE_S = 3.0


def settle() -> None:
    """Let the last run's clean-up and disk writes end, so that the next run does not pay for them."""
    os.sync()
    deadline = time.monotonic() + _PATIENCE_S
    while sum(psutil.cpu_percent(0.2, percpu=True)) / 100 > _QUIET_CORES and time.monotonic() < deadline:
        pass


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} cores ({model[1] if model else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {platform.release()}"
    )


def versions(ray_python: Path | None) -> str:
    found = [f"Python {platform.python_version()}"]
    found += [f"{name} {importlib.metadata.version(name)}" for name in ("fleet-train", "torch", "celery", "boto3")]
    found += [f"Redis {_version('redis-server', '--version')}", f"SeaweedFS {_version('weed', 'version')}"]
    if ray_python:
        ray, torch = (
            _version(ray_python, "-c", f"import importlib.metadata as m; print(m.version({name!r}))")
            for name in ("ray", "torch")
        )
        found.append(f"Ray {ray} (with torch {torch})")
    return ", ".join(found)


def _version(*command: str | Path) -> str:
    try:
        output = subprocess.run(command, capture_output=True, text=True).stdout
    except OSError as error:
        print(error, file=sys.stderr)
        output = ""
    number = re.search(r"\d+\.\d+\S*", output)
    return number[0] if number else "unknown"
