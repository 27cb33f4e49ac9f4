"""Running a program's set-up again in a replacement, although the other ranks are long past theirs.

Each rank keeps the answers that Fleet's own collectives gave it during its set-up. A replacement gets them from a peer,
and its barriers do nothing. Any other collective would wait for ever, and so ends the recovery.
"""

import base64
import os
import pickle
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, TypeVar, cast

from fleet.model import limits
from fleet.system import pickles
from fleet.train import pickling

if TYPE_CHECKING:
    from fleet.train.link import Link

T = TypeVar("T")

GENERATION_VARIABLE = "FLEET_GENERATION"
ANSWERS_TOPIC = "answers"
_MOST_ANSWERS = 256

_distributed = sys.modules.get("torch.distributed")
IMPORTED_LATE = bool(_distributed and _distributed.is_available() and _distributed.is_initialized())
"""The program had begun its set-up before it imported Fleet, which therefore cannot change that part."""


class PeerReplacedError(ConnectionError):
    """A collective cannot end, because one of the ranks has failed."""


class SetUp:
    """A rank's time before it makes its `Recoverable`."""

    def __init__(self, link: "Link") -> None:
        self._link = link
        self.is_over = False
        self.is_alone = bool(link.greeting.get("generation"))
        """The rank is a replacement that is repeating what its peers have done, so they will join no collective."""
        self.is_too_long = False
        self._answers: dict[str, bytes] | None = None if self.is_alone else {}
        self._room, self._asked = limits.BROADCAST_BYTES, 0

    def agreed(self, ask_peers: Callable[[], T], key: str | None = None) -> T:
        """Return the answer of a collective that gives all ranks the same. Without a `key`, they go by their order."""
        if self.is_over and not self.is_alone:
            return ask_peers()
        self._asked += key is None
        key = key or str(self._asked)
        if self.is_alone:
            if self.is_over or key not in self._inherited():
                give_up(self._link, "a replacement has to repeat code that talks to other ranks")
            return cast(T, pickles.loads(self._inherited()[key]))
        answer = ask_peers()
        if not self.is_too_long:
            self._keep(key, answer)
        return answer

    def answers(self) -> str:
        return base64.b64encode(pickle.dumps(self._inherited())).decode()

    def _keep(self, key: str, answer: object) -> None:
        answers = self._inherited()
        answers[key] = pickling.with_source(answer)
        self._room -= len(answers[key])
        if self._room < 0 or len(answers) > _MOST_ANSWERS:  # Most programs never end their set-up.
            self.is_too_long, self._answers = True, {}

    def _inherited(self) -> dict[str, bytes]:
        if self._answers is None:
            self._answers = pickle.loads(base64.b64decode(self._link.ask("read", topic=ANSWERS_TOPIC)[0]))
        return self._answers


def is_replacement() -> bool:
    return os.environ.get(GENERATION_VARIABLE, "0") != "0"


def give_up(link: "Link", reason: str) -> NoReturn:
    """Have the attempt restart. The rank waits to be stopped, since an error of its own would hide the real cause."""
    link.tell("give_up", reason=reason)
    wait_to_be_stopped()


def wait_to_be_stopped() -> NoReturn:
    while True:
        threading.Event().wait()
