"""A fixed number of DDP steps."""

import time

from common import CONFIG, note, process_group
from learner import Learner

WARM_UP_STEPS = 20


def main() -> None:
    with process_group():
        learner = Learner()
        for number in range(WARM_UP_STEPS):
            learner.step(number)
        began = time.monotonic()
        for number in range(CONFIG["count"]):
            learner.step(number)
        note("trained", each_s=(time.monotonic() - began) / CONFIG["count"], digest=learner.digest())


if __name__ == "__main__":
    main()
