"""Gets a replacement through its program's set-up, and any code that it repeats, without its peers."""

import threading
import time

from fleet.system import torch_internals
from fleet.train import rejoining
from fleet.train.link import Link

_CHECK_EVERY_S = 0.25
TALKED_ALONE = (
    "the program makes a torch.distributed call before its first step, which a replacement cannot repeat alone; "
    "use fleet.train.collective.broadcast_from_rank_zero there"
)


def prepare(link: Link) -> None:
    """Call this before the program's first line, or as soon as it has imported torch."""
    torch_internals.skip_set_up_collectives(lambda: link.set_up.is_alone)
    threading.Thread(target=_watch, args=[link], name="fleet-set-up", daemon=True).start()


def _watch(link: Link) -> None:
    while link.set_up.is_alone and not link.set_up.is_over:
        if torch_internals.world_collectives() and not link.set_up.is_over:
            rejoining.give_up(link, TALKED_ALONE)
        time.sleep(_CHECK_EVERY_S)
