"""Seeds for searchers. Every draw follows from one integer, so a pickled searcher repeats itself."""

import contextlib
import importlib
import numbers
import random
import sys
from collections.abc import Iterator
from typing import Any

from fleet.model.errors import SpecError


def seed_from(random_state: Any) -> int:
    """With None, draws from a global generator, so that `np.random.seed(0)` in a program makes its sweep repeatable."""
    if random_state is None:
        if "numpy" not in sys.modules:
            return random.getrandbits(64)
        random_state = sys.modules["numpy"].random
    if isinstance(random_state, numbers.Integral):
        return int(random_state)
    if isinstance(random_state, random.Random):
        return random_state.getrandbits(64)
    if callable(getattr(random_state, "bytes", None)):
        return int.from_bytes(random_state.bytes(8))
    raise SpecError(f"random_state must be an integer or a numpy Generator or RandomState, not {random_state!r}")


@contextlib.contextmanager
def seeded_globals(rng: random.Random) -> Iterator[None]:
    """Seeds `random` and `np.random` for a user's function, and leaves them as they were."""
    # Imported even if nothing has yet: the function itself may import it, and would then find it unseeded.
    numpy_random = importlib.import_module("numpy.random")
    before = random.getstate(), numpy_random.get_state()
    random.seed(rng.getrandbits(64))
    numpy_random.seed([rng.getrandbits(32), rng.getrandbits(32)])
    try:
        yield
    finally:
        random.setstate(before[0])
        numpy_random.set_state(before[1])
