"""Chooses the point from which a gang goes on, from what its surviving ranks say. Every rank comes to the same plan."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fleet.train.torch.recovery.mirror import Kind


class Unrecoverable(Exception):
    """The gang cannot go on exactly. The message says why, for the job's log."""


@dataclass(frozen=True)
class Status:
    """Where a surviving rank was when it lost its peer."""

    rank: int
    unit: int
    kind: Kind
    is_finished: bool
    """Its function has returned, and only the exchange with its peers is left."""
    is_untouched: bool = False
    """Its function has not changed the shared tensors, because it has not begun or is not a step."""
    slices: frozenset[int] = frozenset()
    """Those of the shared tensors that it has from before the step."""
    cannot_undo: str = ""
    has_talked: bool = False
    """Since the last step, the program has used other ranks outside any unit."""
    trails: dict[int, list[tuple[int, bool]]] = field(default_factory=dict)
    """For each ward, the unit of each record, and whether it is an entry."""


@dataclass(frozen=True)
class Plan:
    last_unit: int
    """The last unit that counts. Any later one is undone, and run again."""
    from_entry: bool
    """The replacements start at the next unit. Otherwise they repeat the program's code from the last step's end."""
    holders: dict[int, int]
    """For each replaced rank, the survivor that has its trail."""
    sources: list[int]
    """For each slice of the shared tensors, a survivor that has it."""


def choose(survivors: Sequence[Status], replaced: Sequence[int], world_size: int) -> Plan:
    holders, ends = {}, []
    for rank in replaced:
        # After a recovery that was cut short, a former buddy may have an older trail.
        trails = {each.rank: each.trails[rank] for each in survivors if each.trails.get(rank)}
        if not trails:
            raise Unrecoverable(f"too many ranks were lost at once: rank {rank}, and the peer that kept its state")
        holders[rank] = max(trails, key=lambda holder: max((unit, not entry) for unit, entry in trails[holder]))
        ends.append(trails[holders[rank]])
    finished = (each.unit - (not each.is_finished) for each in survivors)
    last = min(*finished, *(max(unit - is_entry for unit, is_entry in trail) for trail in ends))
    if all(each.unit == last and each.kind == "save" for each in survivors):
        last -= 1  # No survivor has handed its part over, so the checkpoint can still be made whole.
    if any(each.unit > last + 1 for each in survivors) or not all((last, False) in trail for trail in ends):
        raise Unrecoverable("the ranks that are left do not have the lost ones' state from the same step")
    ahead = [each for each in survivors if each.unit > last]
    if reasons := [each.cannot_undo for each in ahead if each.cannot_undo]:
        raise Unrecoverable(reasons[0])
    from_entry = len(ahead) == len(survivors) and all((last + 1, True) in trail for trail in ends)
    if not from_entry and any(each.has_talked and (each.unit > last or each.kind != "run") for each in survivors):
        raise Unrecoverable(
            "the program talks to other ranks between its steps, which a replacement cannot repeat alone; move that "
            "into the step's function, or give it to Recoverable.call"
        )
    whole = [each.rank for each in survivors if each.unit == last or each.is_untouched]
    partial = {number: each.rank for each in reversed(survivors) for number in each.slices}
    if not whole and len(partial) < world_size:
        raise Unrecoverable("too many ranks were lost at once, with a part of the weights from before the step")
    return Plan(last, from_entry, holders, [whole[0] if whole else partial[each] for each in range(world_size)])
