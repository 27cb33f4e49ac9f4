"""Builds the environment variables that a rank or a driver starts with."""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Mapping
from pathlib import Path

from fleet.model import credentials, params, resources
from fleet.store.objects.storage import ROOTS_VARIABLE
from workers.attempt.context import AttemptContext
from workers.attempt.rendezvous import StoreEndpoint
from workers.errors import SetupError
from workers.node import nvml
from workers.node.secrets import for_pip, inheritable, storage_keys, to_redact


def for_job(ctx: AttemptContext) -> dict[str, str]:
    """Return the submitter's variables on the local fleet, or else the worker's, with the job's own on top."""
    submitters = _submitters_variables(ctx)
    source = dict(os.environ) if submitters is None else submitters
    secrets = {name: _secret(ctx, name, source) for name in ctx.spec.secrets}
    is_own, roots = submitters is not None, ctx.spec.confined_to
    given, on_request = _divide(tuple(source.items()), is_own, bool(roots))
    inherited = {**given, **secrets}
    inherited.pop(ROOTS_VARIABLE, None)
    if inherited.pop(params.FILE_VARIABLE, None):  # Another job has submitted this one, and these are that job's.
        inherited.pop(params.VARIABLE, None)
    withheld = {name: source[name] for name in on_request if name not in inherited}
    ctx.redactor.learn(to_redact(withheld | inherited) | secrets)
    if withheld:
        _name_withheld(ctx, withheld.keys() - ctx.spec.env.keys() - for_pip().keys())
    trial = ctx.spec.trial
    return {
        "PYTHONUNBUFFERED": "1",
        **inherited,
        "FLEET_HOME": str(ctx.node.settings.home),  # Whatever the job's HOME, the node has one data cache.
        **ctx.spec.env,
        "FLEET_JOB_ID": ctx.job_id,
        "FLEET_ATTEMPT": str(ctx.number),
        "FLEET_NODE": ctx.node.name,
        **({"FLEET_TRIAL_ID": trial.id} if trial else {}),
        **({ROOTS_VARIABLE: json.dumps([ctx.plan.storage, *roots])} if roots else {}),
        **_params_variables(ctx),
    }


@functools.lru_cache(maxsize=8)  # Searching every variable for credentials would be a tenth of the cost of a trial.
def _divide(
    variables: tuple[tuple[str, str], ...], is_own: bool, is_confined: bool
) -> tuple[Mapping[str, str], frozenset[str]]:
    """Return the variables that every job gets, and the names of the credentials that it must ask for."""
    source = dict(variables)
    keys = storage_keys(source, submitters_own=is_own, is_confined=is_confined)
    return {**inheritable(source, submitters_own=is_own), **keys}, frozenset(credentials.on_request(source))


def params_file(ctx: AttemptContext) -> Path:
    return ctx.folder / "params.json"


def _params_variables(ctx: AttemptContext) -> dict[str, str]:
    if (text := params.as_json(ctx.spec)) is None:
        return {}
    if params.overflow(text):
        text = params.TOO_LARGE
        if ctx.number == 1 and not ctx.is_driver and ctx.node_rank == 0:
            ctx.note(text.removeprefix("@"), warning=True)
    return {params.VARIABLE: text, params.FILE_VARIABLE: str(params_file(ctx))}


def _submitters_variables(ctx: AttemptContext) -> dict[str, str] | None:
    if ctx.spec.submitter:
        with contextlib.suppress(FileNotFoundError):
            return dict(json.loads(Path(ctx.spec.submitter.environment_file).read_text()))
    return None


def _name_withheld(ctx: AttemptContext, names: set[str]) -> None:
    """Log, once per job or sweep, which of the worker's credentials it was not given."""
    first = bool(ctx.spec.sweep) if ctx.is_driver else ctx.node_rank == 0 and not ctx.spec.trial
    if names and first and ctx.number == 1:
        ctx.note(f"{ctx.node.name} gives these only to jobs that ask with --secret: {', '.join(sorted(names))}")


def _secret(ctx: AttemptContext, name: str, inherited: dict[str, str]) -> str:
    offered = credentials.SECRET_PREFIX + name
    for source in (inherited, os.environ):
        if offered in source:
            return source[offered]
        private = credentials.of_services(source) | (credentials.of_storage(source) if ctx.spec.confined_to else set())
        if name in source and name not in private:
            return source[name]
    raise SetupError(f"the secret {name} is not set on {ctx.node.name}; start its worker with {offered}", local=True)


def for_driver(ctx: AttemptContext) -> dict[str, str]:
    return {"FLEET_STORAGE": ctx.plan.storage, "CUDA_VISIBLE_DEVICES": ""}


def for_rank(ctx: AttemptContext, rank: int, endpoint: StoreEndpoint, job: dict[str, str]) -> dict[str, str]:
    """Add torchrun's variables, and those that give the rank its CPUs and GPUs."""
    cpus = _cpu_share(ctx.plan.attempt.ranks[rank].resources, ctx.node.info.resources) // resources.UNIT
    defaults: dict[str, object] = {"OMP_NUM_THREADS": max(1, cpus), "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}
    if rank in ctx.trainers and ctx.world_size > 1 and not any(peer.gpus for peer in ctx.plan.attempt.ranks):
        # Without this, each rank of an Accelerate or Transformers script would train alone.
        defaults["ACCELERATE_USE_CPU"] = 1
        if job.get("ACCELERATE_USE_CPU", "1") == "1":
            defaults["ACCELERATE_TORCH_DEVICE"] = "cpu"  # Accelerate would choose cpu:0, which torch.load refuses.
    if ctx.plan.attempt.ranks[rank].gpus and "CUDA_VISIBLE_DEVICES" not in os.environ:
        defaults["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # Fleet numbers GPUs as NVML does, and CUDA by speed.
    # Gloo would listen where the host's name resolves, which is often loopback, or nowhere.
    interface = ctx.node.interface if len(ctx.nodes) > 1 else ctx.node.loopback
    fixed = {
        "RANK": rank,
        "LOCAL_RANK": ctx.ranks.index(rank),
        "GROUP_RANK": ctx.node_rank,
        "ROLE_RANK": rank,
        "ROLE_NAME": "default",
        "WORLD_SIZE": ctx.world_size,
        "LOCAL_WORLD_SIZE": len(ctx.trainers),
        "GROUP_WORLD_SIZE": len(ctx.nodes),
        "ROLE_WORLD_SIZE": ctx.world_size,
        "MASTER_ADDR": endpoint.address,
        "MASTER_PORT": endpoint.port,
        "TORCHELASTIC_RESTART_COUNT": ctx.number - 1,
        "TORCHELASTIC_MAX_RESTARTS": ctx.spec.max_failures,
        "TORCHELASTIC_RUN_ID": ctx.job_id,
        "TORCHELASTIC_USE_AGENT_STORE": endpoint.hosted,
    }
    if rank not in ctx.trainers:
        fixed = {"MASTER_ADDR": endpoint.address}  # A helper is in no process group.
    fixed["FLEET_GENERATION"] = ctx.plan.attempt.generation_of(rank)
    fixed["CUDA_VISIBLE_DEVICES"] = ",".join(ctx.node.info.gpus[position] for position in visible_gpus(ctx, rank))
    merged = {**defaults, **_interfaces(interface, has_gpus=bool(ctx.plan.attempt.ranks[rank].gpus)), **job, **fixed}
    return {name: str(value) for name, value in merged.items()}


def _interfaces(interface: str | None, *, has_gpus: bool) -> dict[str, str]:
    """NCCL would take the first interface that it finds, often a bridge. It still uses RDMA devices where it can."""
    if interface is None:
        return {}
    return {"GLOO_SOCKET_IFNAME": interface, **({"NCCL_SOCKET_IFNAME": f"={interface}"} if has_gpus else {})}


def on_slice(ctx: AttemptContext, rank: int) -> bool:
    return any(nvml.is_slice(ctx.node.info.gpus[position]) for position in ctx.plan.attempt.ranks[rank].gpus)


def visible_gpus(ctx: AttemptContext, viewer: int) -> list[int]:
    """Return the job's GPUs on this node, with each rank's first GPU at the index `LOCAL_RANK`.

    A helper sees only its own GPUs, and so does a rank on a MIG slice, since CUDA shows a process only one of those.
    """
    sharers = ctx.trainers if viewer in ctx.trainers and not on_slice(ctx, viewer) else [viewer]
    shares = [ctx.plan.attempt.ranks[rank].gpus for rank in sharers]
    interleaved = itertools.chain.from_iterable(itertools.zip_longest(*shares))
    return list(dict.fromkeys(position for position in interleaved if position is not None))


def _cpu_share(reserved: resources.Resources, offered: resources.Resources) -> int:
    """A rank that reserves GPUs and no CPUs may use the same part of the node's CPUs as it has of its GPUs."""
    if resources.CPU in reserved or resources.GPU not in reserved:
        return reserved.get(resources.CPU, 0)
    return offered.get(resources.CPU, 0) * reserved[resources.GPU] // offered[resources.GPU]


def threads(environment: dict[str, str]) -> int:
    first = environment.get("OMP_NUM_THREADS", "").partition(",")[0]
    return int(first) if first.isdecimal() else 1
