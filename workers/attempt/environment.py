"""Builds the environment variables that a rank or a driver starts with."""

import contextlib
import itertools
import json
import os
from pathlib import Path

from fleet.model import credentials, resources
from workers.attempt.context import Scope
from workers.attempt.rendezvous import Meeting
from workers.errors import SetupError
from workers.node.secrets import for_pip, shareable, unasked


def for_job(scope: Scope) -> dict[str, str]:
    """Return the submitter's variables on the local fleet, or else the worker's, with the job's own on top."""
    submitters = _submitters_variables(scope)
    source = dict(os.environ) if submitters is None else submitters
    secrets = {name: _secret(scope, name, source) for name in scope.spec.secrets}
    inherited = {**shareable(source, submitters_own=submitters is not None), **secrets}
    withheld = {name: source[name] for name in credentials.on_request(source) if name not in inherited}
    scope.redactor.learn(unasked(withheld | inherited | (for_driver(scope) if scope.is_driver else {})) | secrets)
    _name_withheld(scope, withheld.keys() - scope.spec.env.keys() - for_pip().keys())
    trial = scope.spec.trial
    return {
        "PYTHONUNBUFFERED": "1",
        **inherited,
        "FLEET_HOME": str(scope.node.settings.home),  # Whatever the job's HOME, the node has one data cache.
        **scope.spec.env,
        "FLEET_JOB_ID": scope.job_id,
        "FLEET_ATTEMPT": str(scope.number),
        "FLEET_NODE": scope.node.name,
        **({"FLEET_PARAMS": json.dumps(scope.spec.params)} if scope.spec.params else {}),
        **({"FLEET_TRIAL_ID": trial.id, "FLEET_PARAMS": trial.params} if trial else {}),
    }


def _submitters_variables(scope: Scope) -> dict[str, str] | None:
    if scope.spec.submitter:
        with contextlib.suppress(FileNotFoundError):
            return dict(json.loads(Path(scope.spec.submitter.environment_file).read_text()))
    return None


def _name_withheld(scope: Scope, names: set[str]) -> None:
    """Log, once per job or sweep, which of the worker's credentials it was not given."""
    first = bool(scope.spec.sweep) if scope.is_driver else scope.node_rank == 0 and not scope.spec.trial
    if names and first and scope.number == 1:
        scope.note(f"{scope.node.name} gives these only to jobs that ask with --secret: {', '.join(sorted(names))}")


def _secret(scope: Scope, name: str, inherited: dict[str, str]) -> str:
    offered = credentials.SECRET_PREFIX + name
    for source in (inherited, os.environ):
        if offered in source:
            return source[offered]
        if name in source and name not in credentials.of_services(source):
            return source[name]
    raise SetupError(f"the secret {name} is not set on {scope.node.name}; start its worker with {offered}", local=True)


def for_driver(scope: Scope) -> dict[str, str]:
    """A driver follows its job as a client does."""
    return {
        "FLEET_REDIS_URL": scope.node.settings.driver_redis_url or scope.node.redis_address.url,
        "FLEET_STORAGE": scope.plan.storage,
        "CUDA_VISIBLE_DEVICES": "",
    }


def for_rank(scope: Scope, rank: int, meeting: Meeting, job: dict[str, str]) -> dict[str, str]:
    """Add torchrun's variables, and those that give the rank its CPUs and GPUs."""
    cpus = scope.plan.attempt.ranks[rank].resources.get(resources.CPU, 0) // resources.UNIT
    defaults: dict[str, object] = {"OMP_NUM_THREADS": max(1, cpus), "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}
    if rank in scope.trainers and scope.world_size > 1 and not any(peer.gpus for peer in scope.plan.attempt.ranks):
        # Without this, each rank of an Accelerate or Transformers script would train alone.
        defaults["ACCELERATE_USE_CPU"] = 1
        if job.get("ACCELERATE_USE_CPU", "1") == "1":
            defaults["ACCELERATE_TORCH_DEVICE"] = "cpu"  # Accelerate would choose cpu:0, which torch.load refuses.
    if scope.plan.attempt.ranks[rank].gpus and "CUDA_VISIBLE_DEVICES" not in os.environ:
        defaults["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # Fleet numbers GPUs as NVML does, and CUDA by speed.
    # Gloo would listen where the host's name resolves, which is often loopback, or nowhere.
    interface = scope.node.interface if len(scope.nodes) > 1 else scope.node.loopback
    fixed = {
        "RANK": rank,
        "LOCAL_RANK": scope.ranks.index(rank),
        "GROUP_RANK": scope.node_rank,
        "ROLE_RANK": rank,
        "ROLE_NAME": "default",
        "WORLD_SIZE": scope.world_size,
        "LOCAL_WORLD_SIZE": len(scope.trainers),
        "GROUP_WORLD_SIZE": len(scope.nodes),
        "ROLE_WORLD_SIZE": scope.world_size,
        "MASTER_ADDR": meeting.address,
        "MASTER_PORT": meeting.port,
        "TORCHELASTIC_RESTART_COUNT": scope.number - 1,
        "TORCHELASTIC_MAX_RESTARTS": scope.spec.max_failures,
        "TORCHELASTIC_RUN_ID": scope.job_id,
        "TORCHELASTIC_USE_AGENT_STORE": meeting.hosted,
    }
    if rank not in scope.trainers:
        fixed = {"MASTER_ADDR": meeting.address}  # A helper is in no process group.
    fixed["CUDA_VISIBLE_DEVICES"] = ",".join(scope.node.info.gpus[position] for position in visible_gpus(scope, rank))
    merged = {**defaults, **({"GLOO_SOCKET_IFNAME": interface} if interface else {}), **job, **fixed}
    return {name: str(value) for name, value in merged.items()}


def visible_gpus(scope: Scope, viewer: int) -> list[int]:
    """Return the job's GPUs on this node, with each rank's first GPU at the index `LOCAL_RANK`.

    A helper sees only its own GPUs.
    """
    shares = [
        scope.plan.attempt.ranks[rank].gpus for rank in (scope.trainers if viewer in scope.trainers else [viewer])
    ]
    interleaved = itertools.chain.from_iterable(itertools.zip_longest(*shares))
    return list(dict.fromkeys(position for position in interleaved if position is not None))


def threads(environment: dict[str, str]) -> int:
    first = environment.get("OMP_NUM_THREADS", "").partition(",")[0]
    return int(first) if first.isdecimal() else 1
