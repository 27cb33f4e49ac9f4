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
from fleet.model.failures import Failure
from workers.attempt.context import AttemptContext
from workers.attempt.rank_process import RankProcess
from workers.node import process_tree

_SOONEST_S, _LATEST_S = 0.25, 5.0


async def watch(ctx: AttemptContext, procs: Mapping[int, RankProcess]) -> None:
    """Watch the node's last rank. Rank 0 of several is exempt, since it may rightly launch an evaluation."""
    if not (ctx.spec.command and ctx.trainers) or ctx.is_driver:
        return
    proc, began = procs[ctx.trainers[-1]], None
    while (proc.rank > 0 or ctx.world_size == 1) and not proc.ended.is_set():
        age_s = time.monotonic() - began if began else 0.0
        await asyncio.sleep(min(_LATEST_S, max(_SOONEST_S, age_s / 20)))
        if not (proc.child and proc.running):
            continue
        began = began or time.monotonic()
        if launcher := await ctx.node.in_thread(functools.partial(_find, proc.child.pid)):
            if ctx.world_size > 1:
                ctx.abort(Failure("setup", "NestedLauncher", launcher.refusal(ctx.world_size)), proc.rank)
            elif ctx.number == 1:
                ctx.note(
                    f"the job's one rank starts its own {launcher.name}, whose processes all share that rank's CPUs "
                    f"and GPUs; to have Fleet place and watch them, leave {launcher.name} out and give --workers"
                )
            return


def _find(pid: int) -> launchers.Launcher | None:
    for process in process_tree.members(pid):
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
