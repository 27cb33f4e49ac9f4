"""Recognising a generator that stays one batch ahead of the training loop, as timm's PrefetchLoader does."""

import dis
import inspect
import itertools
from types import FrameType

from fleet.system.activity import Counters, calling_frames


class Lookahead:
    """Observes the first requests for a batch in each of a loader's passes."""

    def __init__(self) -> None:
        self.confirmed = False
        """The generator has been seen to stay exactly one batch ahead, perhaps before a restart."""
        self.is_possible = False
        """The latest pass is read by a generator that has something left to yield when the loader ends."""
        self._work: list[tuple[int, int]] = []

    def begin_pass(self) -> None:
        self.is_possible, self._work = False, []

    def note_request(self) -> None:
        if not self._work:
            wrappers = itertools.takewhile(lambda frame: frame.f_code.co_flags & inspect.CO_GENERATOR, calling_frames())
            self.is_possible = any(map(_yields_after_its_loop, wrappers))
        if len(self._work) < 4:
            self.holds_a_batch()
            self._work.append(Counters.now().gradient_work)

    def holds_a_batch(self) -> bool:
        """Whether it took two batches before the first piece of work, and one before the next. Pairs would take two."""
        marks = [*self._work, Counters.now().gradient_work][:4]
        if not (self.is_possible and len(marks) > 2 and marks[0] == marks[1] != marks[2]):
            return False
        if len(marks) == 4:
            self.confirmed = marks[2] != marks[3]
        return self.confirmed


def _yields_after_its_loop(frame: FrameType) -> bool:
    instructions = list(dis.get_instructions(frame.f_code))
    loops = [range(each.offset, each.argval) for each in instructions if each.opname == "FOR_ITER"]
    later = (each.offset for each in instructions if each.opname == "YIELD_VALUE" and each.offset > frame.f_lasti)
    return any(frame.f_lasti in loop for loop in loops) and any(all(at not in loop for loop in loops) for at in later)
