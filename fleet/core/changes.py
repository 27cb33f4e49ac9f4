"""How the core records that a job has changed, and tells its user why."""

from collections import Counter
from typing import Any

from fleet.core import index
from fleet.model import resources
from fleet.model.commands import AppendLog, AppendResult, Decision
from fleet.model.jobs import Job
from fleet.model.nodes import Node
from fleet.model.result_rows import Row
from fleet.model.spec import DEFAULT, Gang
from fleet.model.state import State

_WARNINGS_KEPT = 10


def touch(state: State, out: Decision, job: Job) -> None:
    """Store the job, and have this batch's closing tick work out what follows."""
    out.jobs[job.id] = job
    state.due[job.id] = out.now


def touch_node(state: State, out: Decision, node: Node) -> None:
    out.nodes[node.info.name] = node
    index.of(state).node_changed(node.info.name)


def explain(out: Decision, job: Job, reason: str) -> None:
    if job.reason != reason:
        job.reason = reason
        out.jobs[job.id] = job


def note(out: Decision, job: Job, text: str) -> None:
    out.writes.append(AppendLog(job.id, text))


def warn(out: Decision, job: Job, text: str) -> None:
    """Goes to the log, and stays in the job's status."""
    job.warnings = [*job.warnings, text][-_WARNINGS_KEPT:]
    out.writes.append(AppendLog(job.id, text, warning=True))


def warn_once(out: Decision, job: Job, text: str) -> None:
    if text not in job.warnings:
        warn(out, job, text)


def withdraw(out: Decision, job: Job, opening: str) -> None:
    """Take the warnings that begin so out of the job's status, since they no longer hold."""
    if any(text.startswith(opening) for text in job.warnings):
        job.warnings = [text for text in job.warnings if not text.startswith(opening)]
        out.jobs[job.id] = job


def add_row(out: Decision, job: Job, row: Row) -> None:
    out.writes.append(AppendResult(job.id, row))


def need(gang: Gang) -> str:
    helpers = Counter(resources.describe(resources.to_units(bundle)) for bundle in gang.helpers)
    workers = f"{gang.min_workers} to {gang.workers}" if gang.min_workers else gang.workers
    kinds = [(resources.describe(gang.bundles(1)[0]), workers), *helpers.items()]
    return " + ".join(f"{number} x ({bundle})" for bundle, number in kinds)


def shortfall(gang: Gang, pool: str, total: resources.Resources, nodes: int) -> str:
    """What a gang needs, against what there is."""
    labels = ", ".join(f"{key}={value}" for key, value in gang.label_selector.items())
    terms = f" with {gang.placement}" * gang.placement.startswith("STRICT") + f" on nodes labelled {labels}" * bool(
        labels
    )
    where = "the fleet" if pool == DEFAULT and nodes else f"the pool {pool}"
    return f"{need(gang)}{terms}: {where} has {resources.describe(total)} on {count(nodes, 'node')} open to work"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some(items: list[Any]) -> str:
    shown = ", ".join(str(item) for item in items[:8])
    return shown if len(items) <= 8 else f"{shown} and {len(items) - 8} more"
