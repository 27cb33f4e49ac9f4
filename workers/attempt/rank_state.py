"""The states of a rank's process on its node, and the transitions between them."""

import enum
import signal
from typing import Literal

Event = Literal["start", "ask_to_stop", "terminate", "kill", "kill_at_exit", "exit"]


class RankState(enum.Enum):
    PENDING = enum.auto()
    """The rank has no process yet."""
    CANCELLED = enum.auto()
    """The rank was asked to stop before it had a process."""
    RUNNING = enum.auto()
    STOPPING = enum.auto()
    """The rank has been asked to stop at a report, without a signal."""
    TERMINATING = enum.auto()
    """The worker has sent SIGTERM."""
    KILLED = enum.auto()
    """The worker has sent SIGKILL."""
    KILLED_AT_EXIT = enum.auto()
    """The user's code had returned, and the worker has sent SIGKILL to cut its destructors short."""
    EXITED = enum.auto()
    """The rank has ended, well or badly, without being asked to."""
    STOPPED = enum.auto()
    """The rank has ended after being asked to."""

    def after(self, event: Event) -> "RankState":
        return _TRANSITIONS[self].get(event, self)

    @property
    def is_interrupted(self) -> bool:
        """Whether the rank has been asked to stop, so that even an exit code of 0 does not mean that it finished."""
        return self not in (RankState.PENDING, RankState.RUNNING, RankState.KILLED_AT_EXIT, RankState.EXITED)

    @property
    def signals(self) -> tuple[int, ...]:
        """The signals that the worker may have sent to the live process."""
        if self is RankState.TERMINATING:
            return (signal.SIGTERM,)
        return (signal.SIGTERM, signal.SIGKILL) if self in (RankState.KILLED, RankState.KILLED_AT_EXIT) else ()


_S = RankState
_TRANSITIONS: dict[RankState, dict[Event, RankState]] = {
    _S.PENDING: {"start": _S.RUNNING, "ask_to_stop": _S.CANCELLED, "exit": _S.EXITED},
    _S.CANCELLED: {"kill": _S.KILLED, "exit": _S.STOPPED},
    _S.RUNNING: {
        "ask_to_stop": _S.STOPPING,
        "terminate": _S.TERMINATING,
        "kill": _S.KILLED,
        "kill_at_exit": _S.KILLED_AT_EXIT,
        "exit": _S.EXITED,
    },
    _S.STOPPING: {"terminate": _S.TERMINATING, "kill": _S.KILLED, "kill_at_exit": _S.KILLED, "exit": _S.STOPPED},
    _S.TERMINATING: {"kill": _S.KILLED, "kill_at_exit": _S.KILLED, "exit": _S.STOPPED},
    _S.KILLED: {"exit": _S.STOPPED},
    _S.KILLED_AT_EXIT: {"ask_to_stop": _S.KILLED, "exit": _S.EXITED},
    _S.EXITED: {"ask_to_stop": _S.STOPPED},
    _S.STOPPED: {},
}
"""An event that is not listed leaves the state as it is."""
