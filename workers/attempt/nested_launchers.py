"""Detects a launcher, such as torchrun, that a rank starts from a shell script or another program."""

import asyncio
import contextlib
import functools
import re
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

from fleet.model import launchers
from fleet.model.state import Failure
from workers.attempt.context import Scope
from workers.attempt.rank_process import RankRun

_SOONEST_S, _LATEST_S = 0.25, 5.0


async def watch(scope: Scope, runs: Mapping[int, RankRun]) -> None:
    """Watch the node's last rank. Rank 0 of several is exempt, since it may rightly launch an evaluation."""
    if not (scope.spec.command and scope.trainers) or scope.is_driver:
        return
    run, began = runs[scope.trainers[-1]], None
    while (run.rank > 0 or scope.world_size == 1) and not run.ended.is_set():
        await asyncio.sleep(min(_LATEST_S, max(_SOONEST_S, (time.monotonic() - began) / 20)) if began else _SOONEST_S)
        if not (run.child and run.running):
            continue
        began = began or time.monotonic()
        if launcher := await scope.node.in_thread(functools.partial(_find, run.child.pid)):
            if scope.world_size > 1:
                scope.abort(Failure("setup", "NestedLauncher", launcher.refusal(scope.world_size)), run.rank)
            elif scope.number == 1:
                scope.note(
                    f"the job's one rank starts its own {launcher.name}, whose processes all share that rank's CPUs "
                    f"and GPUs; to have Fleet place and watch them, leave {launcher.name} out and give --workers"
                )
            return


def _find(pid: int) -> launchers.Launcher | None:
    with contextlib.suppress(psutil.Error):
        for process in (rank := psutil.Process(pid), *rank.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                if launcher := launchers.find(process.cmdline()):
                    # The outermost launcher's options decide, even if it starts another launcher.
                    spans_nodes = launcher.spans_nodes(process.environ()) or _file_spans_nodes(launcher, process)
                    return None if spans_nodes else launcher
    return None


def _file_spans_nodes(launcher: launchers.Launcher, process: psutil.Process) -> bool:
    if launcher.name != "accelerate launch":
        return False
    variables = process.environ()
    cache = variables.get("XDG_CACHE_HOME", f"{variables.get('HOME')}/.cache")
    default = f"{variables.get('HF_HOME', f'{cache}/huggingface')}/accelerate/default_config.yaml"
    with contextlib.suppress(OSError):
        settings = Path(process.cwd(), launcher.options.get("config-file", default)).read_bytes()
        return any(int(count) > 1 for count in re.findall(rb"num_machines\W+(\d+)", settings))
    return False
