"""Phrases that the core's messages share."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from fleet.model import limits, resources
from fleet.model.attempts import Attempt
from fleet.model.failures import Failure
from fleet.model.spec import DEFAULT, Gang


def describe_gang(gang: Gang) -> str:
    helpers = Counter(resources.describe(resources.to_units(bundle)) for bundle in gang.helpers)
    workers = f"{gang.min_workers} to {gang.workers}" if gang.min_workers else gang.workers
    kinds = [(resources.describe(gang.bundles(1)[0]), workers), *helpers.items()]
    return " + ".join(f"{number} x ({bundle})" for bundle, number in kinds)


def describe_shortfall(gang: Gang, pool: str, total: resources.Resources, nodes: int) -> str:
    """What a gang needs, and what its pool has."""
    labels = ", ".join(f"{key}={value}" for key, value in gang.label_selector.items())
    terms = f" with {gang.placement}" if gang.placement.startswith("STRICT") else ""
    if gang.workers_per_node:
        terms += f" with {gang.workers_per_node} on each node"
    if labels:
        terms += f" on nodes labelled {labels}"
    where = "the fleet" if pool == DEFAULT and nodes else f"the pool {pool}"
    return (
        f"{describe_gang(gang)}{terms}: {where} has {resources.describe(total)} on {count(nodes, 'node')} open to work"
    )


def describe_obstacles(found: Iterable[tuple[str | None, Sequence[str]]]) -> str:
    """Clauses to add to a sentence. Each pair is what keeps some nodes from a job, if anything, and their names."""
    nodes: dict[str, list[str]] = {}
    for obstacle, names in found:
        if obstacle:
            nodes.setdefault(obstacle, []).extend(names)
    return "".join(
        f", but {'each of ' if len(names) > 1 else 'node '}{listed(sorted(names))} {obstacle}"
        for obstacle, names in sorted(nodes.items())[:4]
    )


def describe_transfers(attempt: Attempt) -> str:
    """Reading comes first, since the job waits for it."""
    for direction, what in (("reading", "reading its checkpoint"), ("storing", "storing a checkpoint")):
        if nodes := {name: each for name, each in attempt.transfers.items() if each.direction == direction}:
            moved = sum(each.moved_bytes for each in nodes.values())
            total = sum(each.total_bytes for each in nodes.values())
            return f"{what}: {100 * moved // total}% of {limits.size(total)} on {listed(sorted(nodes))}"
    return ""


def describe_failure(failure: Failure) -> str:
    """As `Failure.headline`, for a line of its own. It leaves out what the message repeats."""
    message = failure.message.strip().partition("\n")[0][:500]
    if failure.rank is None:
        return message if failure.node and f"node {failure.node} " in message else failure.headline()
    what = (
        message if message.startswith(f"killed by {failure.type}") else ": ".join(filter(None, (failure.type, message)))
    )
    return f"rank {failure.rank} failed on {failure.node}: {what}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[Any], total: int = 0) -> str:
    """`total` is how many there are, if `items` has only the first few."""
    shown, more = ", ".join(str(item) for item in items[:8]), (total or len(items)) - len(items[:8])
    return f"{shown} and {more} more" if more else shown
