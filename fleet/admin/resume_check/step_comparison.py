"""Compares two runs' optimizer steps, by the checksums that their ranks took."""

from typing import NamedTuple

from fleet.admin.resume_check.history import History, Step

_PARTS = {
    "weights": "weights",
    "optimizer": "optimizer state",
    "rates": "learning rate",
    "batch": "batch",
    "gradients": "gradients",
}


class Divergence(NamedTuple):
    number: int
    rank: int
    expected: Step
    found: Step

    @property
    def parts(self) -> list[str]:
        return self.expected.differences(self.found)

    def describe(self) -> str:
        return f"optimizer step {self.number}, on rank {self.rank} ({', '.join(map(_PARTS.__getitem__, self.parts))})"


def first_divergence(expected: History, found: History) -> Divergence | None:
    """The first step that differs. Gradients are shared, so the rank is one on which something else differs too."""
    firsts = []
    for rank in expected.ranks:
        ours = expected.steps(rank)
        for number, step in found.steps(rank).items():
            if number in ours and ours[number].differences(step):
                firsts.append(Divergence(number, rank, ours[number], step))
                break

    def order(each: Divergence) -> tuple[int, int, int]:
        return each.number, -len(each.parts), -len(changed_streams(each.expected, each.found))

    return min(firsts, key=order, default=None)


def end_alike(expected: History, found: History) -> bool:
    """Whether the last step is the same. Only rank 0 is stopped at an exact point."""
    for rank in [0] if expected.stopped_at else expected.ranks:
        ours, theirs = expected.steps(rank), found.steps(rank)
        if bool(ours) != bool(theirs):
            return False
        if ours and set(ours[max(ours)].differences(theirs[max(theirs)])) - {"batch"}:
            return False
    return True


def changed_streams(first: Step, second: Step) -> list[str]:
    ours, theirs = first.streams or {}, second.streams or {}
    return [name for name in ours if name in theirs and ours[name] != theirs[name]]
