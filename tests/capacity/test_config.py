"""The autoscaler's file, the options of `fleet up --slurm`, and who may claim a fleet's folder."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import typer.main

from fleet.capacity import config_file
from fleet.capacity.config import CommandsConfig
from fleet.capacity.providers import base
from fleet.capacity.providers.commands import Commands
from fleet.cli import application, up
from fleet.local.allocations import Allocations
from fleet.model.errors import SpecError, UnavailableError
from fleet.system import slurm
from tests.harness import until
from tests.manual.pages import blocks

POOL = "pools:\n  gpu:\n    max_nodes: 2\n    node: {cpus: 4}\n    slurm: {}\n"


def load(text):
    Path("pools.yaml").write_text(text)
    return config_file.load(Path("pools.yaml"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (POOL + "    min_node: 1\n", "line 6: unknown key 'pools.gpu.min_node' (did you mean 'min_nodes'?)"),
        (POOL + "    min_nodes: 3\n", "min_nodes, 3, is more than max_nodes, 2"),
        (POOL + "    idle_timeout: soon\n", "line 6: pools.gpu.idle_timeout: should be a number of seconds"),
        (POOL.replace("    slurm: {}\n", ""), "exactly one provider"),
        (POOL.replace("cpus: 4", "cpus: 4, resources: {GPU: 1}"), "'GPU' is not a custom resource"),
        (POOL.replace("gpu:", "a b;c:"), "pools.a b;c"),
        ("pools: {}", "pools: cannot be empty"),
        ("", "pools.yaml should hold keys and values"),
        (POOL.replace("cpus: 4", "cpus: 4, memory: 64"), "give a unit, as in 64GiB"),
        (POOL.replace("slurm: {}", "commands: {start: fleet worker, list: ls, stop: rm}"), 'the options in "$@"'),
    ],
)
def test_a_mistake_in_the_file_is_named(text, message):
    with pytest.raises(SpecError, match=re.escape(message)):
        load(text)


@pytest.mark.parametrize(
    ("printed", "states"),
    [
        ("{a}\r\n{b} pending\r\n", ["running", "pending"]),
        ("{a}\t{b}\n", ["running", "running"]),
        ("ID  NAME\n17  {a}.internal\n18  pod/{b}\n", ["running", "running"]),
        ('["{a}", "a100.x-3fa9c1-0000000b"]', ["running", "running"]),
        ("{a}\n{b}-disk\nbig-{b}\nbig.{b}\n", ["running"]),
    ],
)
def test_a_machine_is_found_wherever_the_list_command_prints_its_name(printed, states):
    names = {key: f"A100.x-3fa9c1-0000000{key}" for key in "ab"}
    Path("listed").write_text(printed.format(**names))
    provider = Commands("A100.x", CommandsConfig(start="$@", list="cat listed", stop="false"), bool)
    assert provider.machines() == dict(zip(names.values(), states, strict=False))


@pytest.mark.parametrize("has_joined", [True, False])
def test_a_start_command_that_never_ends_is_killed_unless_its_node_has_joined(has_joined, monkeypatch):
    def look(_name):
        pids.append(int(until(lambda: Path("pid").exists() and Path("pid").read_text(), "the command")))
        return has_joined

    monkeypatch.setattr(base, "START_S", 0.01)
    provider, pids = Commands("a", CommandsConfig(start='echo $$ > pid; exec "$@"', list="-", stop="-"), look), []
    with contextlib.nullcontext() if has_joined else pytest.raises(base.ProviderError, match="has not answered"):
        provider.start("a-1", ["sleep", "100"])
    assert psutil.pid_exists(pids[0]) == has_joined
    if has_joined:
        psutil.Process(pids[0]).kill()


def test_the_manuals_files_load_and_the_worker_takes_their_options():
    pools = [pool for text in blocks("docs/autoscaling.md", "yaml") for pool in load(text).pools.items()]
    assert [sum(getattr(pool, key) is not None for _, pool in pools) for key in ("commands", "slurm", "ec2")] == [1] * 3
    worker = typer.main.get_command(application(["worker", "up"])).commands["worker"]
    for name, pool in pools:
        options = worker.make_context("worker", pool.node.worker_options(name, "a")).params
        assert (options["pool"], options["cpus"], options["gpus"]) == (name, pool.node.cpus, pool.node.gpus)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slurm": True}, "inside an allocation"),
        ({"slurm": True, "cpus": 2}, "the allocation decides"),
        ({"drain_before": "1m"}, "goes with --slurm"),
    ],
)
def test_up_refuses_what_cannot_work(options, message, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    with pytest.raises(SpecError, match=message):
        up.up(**options)


def test_of_allocations_that_start_at_once_one_gets_the_fleet(tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "has_step", lambda *_: True)

    def claim(number):
        try:
            return Allocations(tmp_path / "local/slurm").claim({"job_id": number, "step": number})
        except UnavailableError:
            return None

    for _ in range(3):
        with ThreadPoolExecutor(8) as threads:
            (winner,) = filter(None, threads.map(claim, range(8)))
        winner.end("")
