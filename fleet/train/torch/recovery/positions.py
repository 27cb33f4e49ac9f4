"""Where a rank's loaders and datasets stand, for a replacement that enters the program's loop at its top.

The loop fetches its batches before it calls `run`. So the replacement's loader is put at the place before the batches
of the step that it enters, and is checked to have reached its predecessor's place once that step is called.
"""

import abc
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from fleet.system import torch_internals
from fleet.system.batch_use import BatchUse, Progress
from fleet.system.pass_history import PassHistory
from fleet.train.session import RankSession
from fleet.train.torch import auto_resume, lockstep, sampling
from fleet.train.torch.epochs import EpochRunner
from fleet.train.torch.fingerprints import fingerprint
from fleet.train.torch.loader import PreparedLoader
from fleet.train.torch.recovery.plan import Unrecoverable


class Position(NamedTuple):
    state: Any
    """From before the batches of the latest step."""
    reached: Any
    """What the source's place has to be once those have been fetched again. None if there are none."""
    is_open: bool


class _Source(abc.ABC):
    @abc.abstractmethod
    def place(self) -> Any:
        """How far the pass that is under way has got, or None if there is none."""

    @abc.abstractmethod
    def capture(self) -> Position: ...

    @abc.abstractmethod
    def restore(self, position: Position) -> None: ...

    @abc.abstractmethod
    def end_step(self) -> None: ...

    def has_begun(self) -> bool:
        return self.place() is not None

    def fetched(self) -> int:
        """How many batches the program is known to have taken since the last step."""
        return 0

    def is_in_new_pass(self) -> bool:
        """Whether the program has begun a pass since the last step."""
        return False

    def is_ahead(self) -> bool:
        """Whether the program holds batches of which there is no telling how many it has used."""
        return False


class _Counted(_Source):
    """One of Fleet's own, which can go back by a number of batches."""

    _use_at_step: BatchUse | None = None
    _handed_at_step = 0

    @abc.abstractmethod
    def _use(self) -> BatchUse: ...

    @abc.abstractmethod
    def _state_before(self, progress: Progress) -> Any: ...

    @abc.abstractmethod
    def _state_between_passes(self) -> Any: ...

    def capture(self) -> Position:
        if (place := self.place()) is None:
            return Position(self._state_between_passes(), None, False)
        use, fetched = self._use(), self.fetched()
        with use.lock:
            ahead = rhythm.lookahead if (rhythm := use.rhythm()) else 0
            state = self._state_before(Progress(min(fetched + ahead, use.handed)))
        return Position(state, place if fetched else None, True)

    def end_step(self) -> None:
        self._use_at_step, self._handed_at_step = self._use(), self._use().handed

    def is_ahead(self) -> bool:
        use = self._use()
        holds_some = use.is_primed or bool((rhythm := use.rhythm()) and rhythm.lookahead)
        return (use.is_threaded() and use.has_worked()) or (holds_some and use.ended and use.has_worked())

    def is_in_new_pass(self) -> bool:
        return self._use() is not self._use_at_step and self._use().handed > 0

    def fetched(self) -> int:
        use = self._use()
        return use.handed - (self._handed_at_step if use is self._use_at_step else 0)


class _Loader(_Counted):
    def __init__(self, runner: EpochRunner) -> None:
        self._runner = runner
        runner.settle_division()

    def place(self) -> Any:
        position = self._runner.order.position
        return (position.epoch, position.taken, position.repeats) if self._runner.is_under_way else None

    def restore(self, position: Position) -> None:
        runner, order, state = self._runner, self._runner.order, position.state
        if "version" in state:
            runner.load_state_dict(state)
            runner.tallies.inherited = state.get("tally")
        else:
            order.restore(sampling.Position(state["epoch"]), state["seeds"], state["sampler_epoch"])
            order.resuming, order.named_epoch, runner.history = (
                False,
                state["named_epoch"],
                PassHistory(state["history"]),
            )

    def _use(self) -> BatchUse:
        return self._runner.use

    def _state_before(self, progress: Progress) -> Any:
        state, tally = self._runner.state_dict(progress=progress), self._runner.tallies.open
        return state | {"tally": tally and (tally.key, max(0, tally.counted - progress.unused))}

    def _state_between_passes(self) -> Any:
        runner, order = self._runner, self._runner.order
        if order.resuming:  # It has been given a checkpoint's position, and has yet to go on from there.
            return runner.state_dict(progress=Progress(0))
        return {**order.capture(), "epoch": order.epoch, "history": runner.history.state(None)}


class _Dataset(_Counted):
    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def place(self) -> Any:
        current = self._iterator._pass
        return current and (current.epoch, current.deals[-1].taken)

    def restore(self, position: Position) -> None:
        self._iterator.load_state_dict(position.state)

    def _use(self) -> BatchUse:
        use: BatchUse = self._iterator._use
        return use

    def _state_before(self, progress: Progress) -> Any:
        return self._iterator._state(progress)

    def _state_between_passes(self) -> Any:
        iterator = self._iterator
        state = {name: value for name, value in iterator._state(Progress(0)).items() if name != "unfinished"}
        was_left = iterator._begun and (iterator._spent or not iterator._rank_info.exact)
        return state | {"epoch": iterator._position.epoch + 1, "deals": []} if was_left else state


class _Stateful(_Source):
    """Any other iterable that has a state, such as torchdata's loader. Loading one does not move an open pass."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.end_step()

    def place(self) -> str:
        return fingerprint(self._source.state_dict())

    def capture(self) -> Position:
        state, (iterator, count) = self._state, torch_internals.pass_of_loader(self._source)
        if self._pass[1] and (iterator is not self._pass[0] or count < self._pass[1]):
            state = torch_internals.with_pass_finished(state)  # Or else the program would first get its empty rest.
        return Position(state, self.place(), True)

    def restore(self, position: Position) -> None:
        self._source.load_state_dict(position.state)

    def end_step(self) -> None:
        self._state, self._pass = self._source.state_dict(), torch_internals.pass_of_loader(self._source)

    def has_begun(self) -> bool:
        return False


def is_source(obj: object) -> bool:
    """Modules and optimizers are never sources, although some can be iterated."""
    is_ours = isinstance(obj, PreparedLoader) or _is_dataset(obj)
    return is_ours or (isinstance(obj, Iterable) and hasattr(obj, "state_dict") and not hasattr(obj, "zero_grad"))


def _is_dataset(obj: object) -> bool:
    module = sys.modules.get("fleet.data.iterator")  # It imports pyarrow, which few ranks need.
    return module is not None and isinstance(obj, module.DataIterator)


class Positions:
    """Covers the sources that the program has named, and all of Fleet's own."""

    def __init__(self, named: Mapping[str, Any], current: RankSession, recovery: lockstep.Recovery) -> None:
        self._session = current
        given = {repr(name): getattr(obj, "_fleet_runner", obj) for name, obj in named.items()}
        given |= {f"dataset {name!r}": each for name, each in current.datasets.items() if _is_dataset(each)}
        given |= {f"its loader number {number + 1}": each for number, each in auto_resume.runners(current).items()}
        self._known = {id(each): name for name, each in reversed(given.items())}
        self._sources = {name: _source_of(given[name]) for name in sorted(self._known.values())}
        tallies = {name: given[name].tallies for name in self._sources if isinstance(given[name], EpochRunner)}
        self._tallies = list(tallies.values())
        for name, each in tallies.items():
            each.outlast_replacements(name, recovery)

    def move_to_new_store(self) -> None:
        for tallies in self._tallies:
            tallies.move_to_new_store()

    def obstacle(self) -> str:
        for runner in auto_resume.runners(self._session).values():
            if id(runner) not in self._known and (runner.is_under_way or not runner.is_divided):
                return "the program has prepared a loader after it made its Recoverable"
        if ahead := [name for name, source in self._sources.items() if source.is_ahead()]:
            return f"the program fetches from {ahead[0]} ahead of its steps, and there is no telling how far"
        return ""

    def places(self) -> list[Any]:
        return [source.place() for source in self._sources.values()]

    def passes(self, positions: Mapping[str, Position]) -> dict[str, int]:
        """The number of the pass from which each of Fleet's own sources gave a step its batches."""
        counted = (name for name, source in self._sources.items() if isinstance(source, _Counted))
        return {name: positions[name].reached[0] for name in counted if name in positions and positions[name].reached}

    def has_fetched(self) -> bool:
        return any(source.fetched() for source in self._sources.values())

    def has_begun_a_pass(self) -> bool:
        return any(source.is_in_new_pass() for source in self._sources.values())

    def capture(self, at_entry: Mapping[str, Position] | None = None) -> dict[str, Position]:
        """At a step's end, the passes that are under way keep the positions that they had `at_entry`."""
        kept = {name: position for name, position in (at_entry or {}).items() if position.is_open}
        return {name: kept.get(name) or source.capture() for name, source in self._sources.items()}

    def end_step(self) -> None:
        for source in self._sources.values():
            source.end_step()

    def restore(self, positions: Mapping[str, Position], *, only_closed: bool) -> None:
        if positions.keys() != self._sources.keys():
            raise Unrecoverable("the replacement has prepared other loaders than its predecessor")
        for name, position in positions.items():
            source = self._sources[name]
            if position.is_open and not only_closed and source.has_begun():
                raise Unrecoverable(f"the program begins to read {name} before it makes its Recoverable")
            if not (position.is_open and only_closed):
                source.restore(position)

    def check(self, positions: Mapping[str, Position]) -> None:
        for name, position in positions.items():
            source = self._sources[name]
            has_fetched_more = position.is_open and position.reached is None and source.fetched()
            if has_fetched_more or (position.reached is not None and source.place() != position.reached):
                raise Unrecoverable(
                    f"the replacement's loop did not come to its predecessor's place in {name}; begin the loop at "
                    "the epoch that Recoverable.step is in, and fetch new batches for each step, from one pass"
                )


def _source_of(obj: Any) -> _Source:
    return _Loader(obj) if isinstance(obj, EpochRunner) else _Dataset(obj) if _is_dataset(obj) else _Stateful(obj)
