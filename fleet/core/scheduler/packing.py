"""Chooses the nodes of a packed gang: equal numbers of ranks first, then the fewest switches, then the fewest nodes."""

from collections.abc import Iterator, Sequence

from fleet.core.scheduler.fitting import Demand, Offer
from fleet.model.resources import CPU, GPU, UNIT

Counts = dict[str, int]
"""How many ranks go on each node, in the order of their ranks."""

_NODES_FOR_EQUALITY = 2
"""A gang with GPUs may take this many times the nodes that it needs, if that gives each the same number of ranks."""


def pack(demand: Demand, offers: Sequence[Offer], workers: int) -> Counts:
    """`workers` ranks must fit."""
    if len({offer.topology for offer in offers}) == 1:
        return _pack_any(demand, offers, workers)
    offer_of = {name: offer for offer in offers for name in offer.names}

    def cost(counts: Counts) -> tuple[object, ...]:
        used = [offer_of[name] for name in counts]
        fits = sorted(_best_fit_key(demand, offer) for offer in used)
        return len(set(counts.values())) > 1, len({offer.topology for offer in used}), len(counts), fits

    best = min((_pack_any(demand, choice, workers) for choice in _switch_choices(offers, workers)), key=cost)
    # Neighbouring ranks exchange the most, so each switch gets one run of them.
    return dict(sorted(best.items(), key=lambda item: offer_of[item[0]].topology))


def _switch_choices(offers: Sequence[Offer], workers: int) -> Iterator[Sequence[Offer]]:
    """Each switch that has room, the fullest first; then as few as have room together; and then all of them."""
    by_switch: dict[str, list[Offer]] = {}
    for offer in sorted(offers, key=lambda offer: offer.topology):
        by_switch.setdefault(offer.topology, []).append(offer)
    switches = sorted(by_switch.values(), key=_slots)
    yield from (switch for switch in switches if _slots(switch) >= workers)
    together: list[Offer] = []
    while _slots(together) < workers:
        together += switches.pop()
    yield together
    yield offers


def _slots(offers: Sequence[Offer]) -> int:
    return sum(offer.slots * len(offer.names) for offer in offers)


def _pack_any(demand: Demand, offers: Sequence[Offer], workers: int) -> Counts:
    """Pack without regard to switches.

    Libraries work out a rank's card and node from its number, so with unequal nodes some hang, and FSDP may refuse.
    """
    fewest = _on_fewest_nodes(demand, offers, workers)
    if len(fewest) == 1:
        return fewest
    tightest = sorted(offers, key=lambda offer: (_best_fit_key(demand, offer), offer.names[0]))
    most_nodes = len(fewest) * (_NODES_FOR_EQUALITY if GPU in demand.bundle else 1)
    for nodes in (count for count in range(len(fewest), most_nodes + 1) if workers % count == 0):
        names = [name for offer in tightest if offer.slots * nodes >= workers for name in offer.names]
        if len(names) >= nodes:
            return dict.fromkeys(names[:nodes], workers // nodes)
    return fewest


def _best_fit_key(demand: Demand, offer: Offer) -> tuple[object, ...]:
    """Sorts the tightest fit first, which leaves whole GPUs, and then whole nodes, for jobs that need them."""
    share, free = demand.bundle.get(GPU, 0), offer.free
    opens_a_card = 0 < share < UNIT and not any(share <= units < UNIT for units in free.gpus)
    return not offer.preferred, opens_a_card, sum(free.gpus), offer.slots, free.amounts.get(CPU, 0)


def _on_fewest_nodes(demand: Demand, offers: Sequence[Offer], left: int) -> Counts:
    """Fill the emptiest until the remaining ranks fit on one, and take the tightest for those."""
    counts: Counts = {}
    ordered = sorted(offers, key=lambda offer: (-offer.slots, _best_fit_key(demand, offer), offer.names[0]))
    for position, offer in enumerate(ordered):
        for name in offer.names:
            if offer.slots >= left:
                others = [(other, other.names[0]) for other in ordered[position + 1 :] if other.slots >= left]
                last = min([(offer, name), *others], key=lambda pair: (_best_fit_key(demand, pair[0]), pair[1]))
                return {**counts, last[1]: left}
            counts[name], left = offer.slots, left - offer.slots
    raise AssertionError("more ranks were assigned than fit")
