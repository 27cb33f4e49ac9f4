"""What a program can learn of its trial and of where it runs."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fleet.launch import determined_ids
from fleet.launch.info import get_experiment
from fleet.train import session


@dataclass(frozen=True)
class TrialInfo:
    trial_id: int
    experiment_id: int
    trial_seed: int
    hparams: dict[str, Any]
    _config: dict[str, Any]
    _steps_completed: int
    _trial_run_id: int
    _debug: bool = False


@dataclass(frozen=True)
class ClusterInfo:
    trial: TrialInfo
    user_data: dict[str, Any]
    latest_checkpoint: str | None
    agent_id: str
    task_id: str
    allocation_id: str
    slot_ids: list[int]
    gpu_uuids: list[str]
    """Each GPU as CUDA_VISIBLE_DEVICES names it."""
    container_addrs: list[str]
    """Rank 0's address, and the names of the other nodes."""
    container_rank: int
    container_slot_counts: list[int]
    task_type: str = "TRIAL"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"Fleet's ClusterInfo has no {name}. There is no master to call; use Fleet's own SDK.")


def get_cluster_info() -> ClusterInfo | None:
    """None outside a job.

    Fleet starts an entrypoint once for each slot. One that has no launch layer may start a process for each slot of
    its container, so it is told that each slot has a container to itself.
    """
    if (current := session.current()) is None or current.simulated:
        return None
    greeting, experiment = current.link.greeting, get_experiment()
    nodes, label = greeting["nodes"], offered_label()
    if _has_launch_layer(experiment.config):
        containers = list(dict.fromkeys(nodes))
        own, counts = greeting["node_rank"], [nodes.count(node) for node in containers]
    else:
        containers, own, counts = nodes, greeting["world_rank"], [1] * len(nodes)
    is_own = greeting["resuming"] or (greeting["trial"] or {}).get("borrowed")
    return ClusterInfo(
        trial=TrialInfo(
            trial_id=determined_ids.number(experiment.trial_id),
            experiment_id=determined_ids.number(determined_ids.experiment_of(os.environ)),
            trial_seed=experiment.trial_seed,
            hparams=experiment.hparams,
            _config=experiment.config,
            _steps_completed=label.steps_completed if label and is_own else 0,
            _trial_run_id=greeting["attempt"],
        ),
        user_data=experiment.user_data,
        latest_checkpoint=label.uuid if label else None,
        agent_id=os.environ["FLEET_NODE"],
        task_id=greeting["job_id"],
        allocation_id=f"{greeting['job_id']}.{greeting['attempt']}",
        slot_ids=list(range(counts[own])),
        gpu_uuids=list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))),
        container_addrs=[os.environ["MASTER_ADDR"] if node == nodes[0] else node for node in containers],
        container_rank=own,
        container_slot_counts=counts,
    )


def offered_label() -> determined_ids.Label | None:
    """The label of the checkpoint that this attempt was given to start from."""
    current = session.current()
    folder = current.link.greeting["checkpoint"] if current else None
    return determined_ids.Label.read(Path(folder), get_experiment().trial_id) if folder else None


def _has_launch_layer(config: dict[str, Any]) -> bool:
    """A Trial's name stands for one."""
    entrypoint = str(config.get("entrypoint", ""))
    return bool(re.search(r"\b(determined|fleet)\.launch\.|^[\w.]*:[\w.]+$", entrypoint))
