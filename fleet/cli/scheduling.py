"""The commands about the queue, and about who may use which nodes."""

import math
import sys
import time
from collections.abc import Mapping
from typing import Annotated, Any

import typer
from typer import Argument, Option

import fleet
from fleet.cli.common import (
    TIMED_OUT,
    AsJson,
    JobId,
    amount,
    check_names,
    clock,
    pairs,
    print_json,
    print_listing,
)
from fleet.client import connection, views
from fleet.client.backend import ProjectChanges
from fleet.client.job import warn_if_unstored
from fleet.model import resources
from fleet.model.errors import SpecError
from fleet.system import terminal
from fleet.system.polling import wait_until

NodeName = Annotated[str, Argument(metavar="NODE", help="The node's name.")]


def why(job_id: JobId, as_json: AsJson = False) -> None:
    """Say what a job waits for and behind whom, and tell every decision about it."""
    found = fleet.get_job(job_id).why()
    if as_json:
        print_json(found)
        return
    state = f"{'has' if found['state'] in ('succeeded', 'failed') else 'is'} {found['state']}"
    print(terminal.plain(f"job {found['id']} {state}" + (f": {found['reason']}" if found["reason"] else "")))
    if position := found["position"]:
        more = position - 1 - len(found["behind"])
        behind = f", behind {', '.join(found['behind'])}" if position > 1 else ""
        if more:
            behind += f" and {more} more"
        terms = f"priority {found['priority']}, project {found['project']}"
        print(terminal.plain(f"it is number {position} in the pool {found['pool']} ({terms}){behind}"))
    if found.get("autoscaler"):
        print(terminal.plain(found["autoscaler"]))
    if found["starts_by"]:
        print(f"by the time limits of the jobs that are running, it starts by {clock(found['starts_by'])}")
    print()
    for entry in found["story"]:
        print(terminal.plain(f"{clock(entry['time'])}  {entry['text']}"))


def queue(as_json: AsJson = False) -> None:
    """List the waiting jobs, in the order in which each pool would consider them now."""
    backend = connection.current()
    found = backend.queue()
    rows = (
        (
            *(job[key] for key in ("id", "name", "pool", "project", "priority")),
            views.size(job),
            terminal.duration(time.time() - job["submitted_at"]),
            job["reason"],
        )
        for job in found
    )
    header = ("ID", "NAME", "POOL", "PROJECT", "PRIORITY", "WORKERS", "AGE", "REASON")
    stopped = "the local fleet is not running; `fleet jobs` lists its jobs"
    print_listing(found, header, rows, stopped if backend.info().stopped else "no job is waiting", as_json)


def priority(job_id: JobId, value: Annotated[int, Argument(metavar="P", help="Higher starts first.")]) -> None:
    """Change a job's priority, or a sweep's and its trials'."""
    job = fleet.get_job(job_id)
    job.set_priority(value)
    print(f"job {terminal.cell(job.id)} has priority {value}", file=sys.stderr)


def demand(as_json: AsJson = False) -> None:
    """Show what waits only for want of nodes, for autoscalers."""
    found = connection.current().demand()
    rows = [
        (
            *(each[key] for key in ("pool", "jobs", "workers")),
            *(_amounts(each["bundle"]), ",".join(f"{k}={v}" for k, v in each["label_selector"].items())),
            *(each["placement"], "no" if each["unplaceable"] else "yes"),
        )
        for each in found
    ]
    header = ("POOL", "JOBS", "WORKERS", "EACH", "LABELS", "PLACEMENT", "FITS PRESENT NODES")
    print_listing(found, header, rows, "nothing is waiting for nodes", as_json)


def projects(as_json: AsJson = False) -> None:
    """List the projects: their terms, their shares now, and what they use."""
    found = connection.current().projects()
    rows = [
        (each["name"], each["pool"], each["weight"], *(_amounts(each[k]) for k in ("quota", "limit", "share", "used")))
        for each in found
    ]
    header = ("PROJECT", "POOL", "WEIGHT", "QUOTA", "LIMIT", "SHARE", "USED")
    print_listing(found, header, rows, "no project has terms or work", as_json)


def project(
    name: Annotated[str, Argument(metavar="NAME", help="The project's name.")],
    pool: Annotated[str, Option(help="The pool that these terms are for.")] = "default",
    weight: Annotated[float | None, Option(metavar="W", help="Its share against others'. Default: 1.")] = None,
    quota: Annotated[list[str] | None, Option(metavar="K=N", help="CPUs or GPUs that it can always get.")] = None,
    limit: Annotated[list[str] | None, Option(metavar="K=N", help="The most that it may use. `none` lifts it.")] = None,
) -> None:
    """Set a project's weight, quota or limit in a pool."""
    check_names(project=name, pool=pool)
    changes = ProjectChanges(weight, _bounds("--quota", quota), _bounds("--limit", limit))
    if weight is not None and not 0 < weight < 1e9:
        raise SpecError(f"--weight takes a number above 0 (got {weight})")
    if weight is None and not (quota or limit):
        raise SpecError("give --weight, --quota or --limit; `fleet projects` shows the terms")
    backend = connection.current()
    backend.set_project(name, pool, changes)
    present = _pool(pool, list(map(views.node, backend.nodes())))["resources"]
    quotas = [each["quota"] for each in backend.projects() if each["pool"] == pool]
    for kind in ("CPU", "GPU"):
        if present and (promised := sum(each.get(kind, 0) for each in quotas)) > present.get(kind, 0):
            print(f"warning: quotas add up to {promised:g} {kind}, more than the pool has", file=sys.stderr)
    projects()


def pools(
    add: Annotated[
        str | None, Option(metavar="NAME", help="Take jobs for a pool whose nodes are yet to start.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the pools."""
    check_names(pool="default" if add is None else add)
    backend = connection.current()
    if add:
        backend.add_pool(add)
    nodes = [node for node in map(views.node, backend.nodes()) if node["state"] == "ready"]
    found = [_pool(name, nodes) for name in backend.pools()]
    rows = [(each["name"], each["nodes"], _amounts(each["resources"]), _amounts(each["used"])) for each in found]
    print_listing(found, ("POOL", "OPEN NODES", "RESOURCES", "RESERVED"), rows, "", as_json)


def drain(
    name: NodeName,
    reason: Annotated[str, Option(help="Shown by `fleet nodes`.")] = "",
    deadline: Annotated[str | None, Option(metavar="TIME", help="Let its jobs run this long, then move all.")] = None,
    wait: Annotated[bool, Option("--wait", help="Return only once the node is empty.")] = False,
    timeout: Annotated[float | None, Option(metavar="S", min=0, help="Wait, but give up after this.")] = None,
) -> None:
    """Give a node no more work, and have its jobs save and move. Those that forbid preemption finish there."""
    from fleet.model.fields import seconds

    if timeout is not None and math.isnan(timeout):
        raise SpecError("--timeout takes a number of seconds (got nan)")
    backend, deadline_s = connection.current(), None if deadline is None else seconds("--deadline", deadline)
    warn_if_unstored(f"drain node {name}", backend.drain(name, reason, deadline_s))
    empty = wait_until(lambda: backend.is_empty(name), timeout if wait or timeout is not None else 0)
    print(f"node {name} is {'drained' if empty else 'draining'}; `fleet undrain {name}` opens it", file=sys.stderr)
    if timeout is not None and not empty:
        print(f"gave up waiting after {timeout:g} s; `fleet jobs` shows what is still running", file=sys.stderr)
        raise typer.Exit(TIMED_OUT)


def undrain(name: NodeName) -> None:
    """Open a drained or quarantined node to work again."""
    backend = connection.current()
    warn_if_unstored(f"undrain node {name}", backend.undrain(name))
    node = next((node for node in map(views.node, backend.nodes()) if node["name"] == name), None)
    if node is None:
        raise SpecError(f"there is no node {name!r}; `fleet nodes` lists them")
    reason = f": {node['reason']}" if node["reason"] else ""
    print(terminal.plain(f"node {name} is {node['state']}{reason}"), file=sys.stderr)
    raise typer.Exit(node["state"] == "quarantined")


def forget(name: NodeName) -> None:
    """Remove a node that is gone for good, with any drain or quarantine of it."""
    warn_if_unstored(f"forget node {name}", connection.current().forget(name))
    print(terminal.plain(f"node {name} is forgotten"), file=sys.stderr)


def _pool(name: str, nodes: list[dict[str, Any]]) -> dict[str, Any]:
    own = [node for node in nodes if node["pool"] == name]
    sums = {
        key: {kind: sum(node[key].get(kind, 0) for node in own) for node in own for kind in node[key]}
        for key in ("resources", "used")
    }
    return {"name": name, "nodes": len(own), **sums}


def _amounts(amounts: Mapping[str, float]) -> str:
    return ", ".join(
        resources.describe(resources.to_units({name: n})) if n else f"0 {name}" for name, n in amounts.items()
    )


def _bounds(option: str, given: list[str] | None) -> dict[str, float | None]:
    bounds: dict[str, float | None] = {}
    for key, value in pairs(option, given).items():
        name = key.upper().removesuffix("S") if key.upper().removesuffix("S") in ("CPU", "GPU") else key
        if name.lower() == "memory" or (option == "--quota" and name not in ("CPU", "GPU")):
            allowed = "CPU or GPU, or a custom resource" if option == "--limit" else "CPU or GPU"
            raise SpecError(f"{option} takes {allowed}, not {key!r}")
        bounds[name] = None if value.lower() == "none" else amount(f"{option} {key}", value, ", or `none`")
    return bounds
