"""Chooses which nodes run an all-reduce together, and works out from the results which nodes are at fault. No I/O.

A bad pair does not show which of its nodes is at fault. So a node is good once it has been in one good pair, and at
fault once it has been in none, and has been tried with two good nodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

ROUNDS = 7
SLOW = 0.7
"""A pair is slow if it has less than this part of the fast pairs' bandwidth."""

_PARTNERS = 3
"""Slowness shows only beside a faster pair, so even a node that looks good is tried with this many others."""
_WITNESSES = 2
"""With one, the fault could lie on the path between the two nodes."""


@dataclass(frozen=True)
class Measurement:
    nodes: Sequence[str]
    """Two nodes, or one that has no other to pair with."""
    bandwidth: float = 0.0
    """In bytes a second."""
    problem: str = ""
    """A wrong sum, an error or a timeout."""


@dataclass(frozen=True)
class Verdict:
    reference: float
    """The bandwidth of the fast pairs."""
    good: dict[str, float]
    """Each node that has been in a good pair, and its best bandwidth."""
    faulty: dict[str, list[Measurement]]
    """Each node that is at fault, and the measurements with good nodes that show it."""
    undecided: list[str]
    unexplained: list[Measurement]
    """The bad pairs that have no faulty node in them."""


def judge(nodes: Sequence[str], measurements: Sequence[Measurement]) -> Verdict:
    best: dict[str, float] = {}
    for each in measurements:
        if not each.problem:
            best |= {node: max(each.bandwidth, best.get(node, 0)) for node in each.nodes}
    # The median would hide slow nodes where they spoil most pairs, and the maximum would let one odd pair condemn all.
    reference = sorted(best.values())[len(best) * 9 // 10] if best else 0.0
    good = {node: bandwidth for node, bandwidth in best.items() if bandwidth >= SLOW * reference}
    bad = [each for each in measurements if each.problem or each.bandwidth < SLOW * reference]
    against = {
        node: [each for each in bad if node in each.nodes and good.keys() & each.nodes]
        for node in nodes
        if node not in good
    }
    faulty = {node: evidence for node, evidence in against.items() if len(evidence) >= _WITNESSES}
    undecided = [node for node in against if node not in faulty]
    return Verdict(reference, good, faulty, undecided, [each for each in bad if faulty.keys().isdisjoint(each.nodes)])


def next_round(nodes: Sequence[str], measurements: Sequence[Measurement]) -> list[list[str]]:
    """Return new pairs that can all run at once, or none if there is no more to learn.

    Nodes that are close in the list are paired first. They tend to share a switch, so the pairs compete least.
    """
    if len(nodes) == 1:
        return [] if measurements else [list(nodes)]
    verdict = judge(nodes, measurements)
    met = {node: {node} for node in nodes}
    for each in measurements:
        for node in each.nodes:
            met[node].update(each.nodes)
    untried = [node for node in nodes if node in verdict.good and len(met[node]) <= _PARTNERS]
    free, pairs = [node for node in nodes if node not in verdict.faulty], []
    for node in sorted(verdict.undecided, key=lambda node: len(met[node])) + untried:
        if node in free and (strangers := [other for other in free if other not in met[node]]):
            partner = min(strangers, key=lambda other: (other not in verdict.good, len(met[other])))
            pairs.append([node, partner])
            free = [other for other in free if other not in (node, partner)]
    return pairs
