"""A trainer's iterator: it resumes where the last checkpoint left it, and gives an evaluation every row."""

import contextlib
import re
import weakref
from collections.abc import Generator, Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any, Literal

from fleet.data import epoch_end
from fleet.data.blocks import Columns
from fleet.data.iterator import DataIterator, Finish, Options
from fleet.data.loop_monitor import LoopBehaviour, LoopMonitor, for_statement
from fleet.data.position import Assignment, Position
from fleet.data.read_detection import watch_reads
from fleet.model.errors import DataError
from fleet.system import activity
from fleet.system.batch_use import BatchUse
from fleet.system.skipping import SkipDetector
from fleet.system.step_timer import STEP_TIMER

Role = Literal["training", "evaluation", "unknown"]

_EVALUATION = re.compile(r"(val|valid|validation|eval|evaluation|test|testing|dev|holdout|predict\w*|infer\w*)(set)?")

_interrupted: "weakref.WeakSet[Shard]" = weakref.WeakSet()
"""The shards that were saved in mid-epoch, and whose loops have not resumed yet."""


def role_of(name: str) -> Role:
    """What a dataset's name says about its use."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    if any(map(_EVALUATION.fullmatch, words)):
        return "evaluation"
    return "training" if any("train" in word for word in words) else "unknown"


class Shard(DataIterator):
    def __init__(self, iterator: DataIterator, role: Role, *, flexible: bool) -> None:
        """With `flexible`, the split is equal for training, and gives any other loop every row."""
        vars(self).update(vars(iterator))
        self._role, self._flexible = role, flexible
        self._trained = False
        """A loop over this shard has stepped an optimizer."""
        self._gave_all = False
        self._loop: LoopMonitor | None = None
        self._latest: tuple[Position, Options, int] | None = None
        """The latest pass's position, its options, and the rows that had been taken when it began."""
        self._left_at: tuple[str, int] | None = None
        """The site of the last loop that left its pass early, and how many rows it took."""
        self._saved: LoopBehaviour | None = None
        """What the interrupted loop did, until it has resumed."""
        self._may_skip = False
        self._opened_at = self._ended_at = ""
        """The sites that made the latest pass's iterator, and that were last told of a pass's end."""
        self._for_site = ""
        """The `for` statement that took the latest pass."""
        self._emptied_with: list[int] | None = None
        """The program's counters when this shard gave that statement no batches, as it was saved on its last."""
        self._loop_is_over = False
        """Another shard has seen the interrupted loop end."""

    def count(self) -> int:
        equal = super().count()
        known = self._role == "evaluation" or self._gave_all or not activity.gradients_are_on()
        if self._flexible and self._equal and known:
            return equal + (self._share < self._plan.rows % self._shares)
        return equal

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = self._saved
        super().load_state_dict(state)
        self._saved, self._may_skip = saved or LoopBehaviour(), False  # A script that loads a state counts on it.

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_loop": None, "_latest": None}

    # Checkpoints.

    def _checkpoint_state(self, *, stopping: bool = False) -> dict[str, Any]:
        """What a checkpoint records. `stopping` says that the loop was left only because the job is being paused."""
        with self._use.lock:
            return self._bookmark(stopping=stopping)

    def _bookmark(self, *, stopping: bool) -> dict[str, Any]:
        exact = self._rank_info.exact
        behaviour = self._saved or self._behaviour()
        trained = self._trained or (behaviour.steps and self._loop is not None and self._loop.with_gradients)
        notes = {"loop": asdict(behaviour), "trained": trained, "emptied": self._emptied_with is not None}
        notes |= {"opened_at": self._opened_at, "ended_at": self._ended_at, "for_site": self._for_site}
        if exact or (exact is None and self._is_loaded):
            return self._state(self._use.progress()) | notes
        progress, deals = self._use.progress_if_skipping(), self._position.deals
        state, taken = self._state(progress), deals[-1].taken if deals else 0
        left = self._begun and (self._pass is None or self._left_at == (behaviour.site, taken))
        keeps_position = exact is None and self._keeps_position(behaviour)
        if keeps_position and (self._begun or self._is_behind(progress)) and (stopping or not left):
            return state | notes
        ended = self._latest[0] if self._latest and keeps_position and self._role != "evaluation" else None
        epoch = self._position.epoch + left
        if not ended:
            state.pop("unfinished", None)
        elif ended.epoch == epoch - 1:
            state.setdefault("unfinished", asdict(ended))
        if (left or not self._begun) and not (self._epoch_was_set or self._is_loaded):
            epoch = self._history.next_training_epoch() or epoch
        return state | notes | {"epoch": epoch, "deals": [], "may_repeat": False}

    def _restore_checkpoint(self, bookmark: Mapping[str, Any], *, first_rank: bool = True) -> None:
        exact = self._rank_info.exact
        super().load_state_dict({**bookmark, "deals": []} if exact is False else bookmark)
        self._just_loaded, self._trained = bool(exact), bookmark.get("trained", False)
        self._saved = LoopBehaviour(**bookmark.get("loop", {}))
        self._saved.reports_each_batch &= first_rank  # The other ranks need not report at all.
        self._opened_at, self._ended_at = bookmark.get("opened_at", self._saved.site), bookmark.get("ended_at", "")
        self._for_site, self._emptied_with = bookmark.get("for_site", ""), [] if bookmark.get("emptied") else None
        if self._position.deals:
            _interrupted.add(self)

    def _keeps_position(self, behaviour: LoopBehaviour) -> bool:
        """An evaluation in the midst of training starts again, since its sums so far are not in the checkpoint."""
        with_gradients = self._loop is None or self._loop.with_gradients
        if self._role == "evaluation" or not with_gradients:
            return STEP_TIMER.steps == 0 or (self._role == "training" and behaviour.steps)
        return self._role == "training" or behaviour.steps or STEP_TIMER.steps == 0

    def _move_to(self, position: Position) -> None:
        super()._move_to(position)
        self._may_skip = self._loop_is_over = False

    def _go_to(self, place: Mapping[str, Any]) -> None:
        super()._go_to(place)
        self._may_skip = self._rank_info.exact is None and any(each.taken for each in self._position.deals)

    # Passes.

    def _iterate(self, options: Options, finish: Finish) -> Generator[Any, None, None]:
        opened_at = activity.call_site()
        batches = self._observed(options, finish, opened_at)
        if self._saved and self._position.deals and not self._begun and opened_at == self._opened_at:
            weakref.finalize(batches, self._leave_unstarted, self._position, options).atexit = False
        return batches

    def _leave_unstarted(self, position: Position, options: Options) -> None:
        """The interrupted loop may end without asking for a batch, as `zip` does once an earlier argument has ended."""
        if self._position is position and not self._begun:
            rest = len(position.share(self._plan.rows, position.deals[-1].shares - 1)) - position.deals[-1].taken
            if not self._rank_info.exact or rest < (options.batch_size if options.drop_last else 1):
                self._move_to(position.next_epoch())

    def _end_zipped_loop(self) -> None:
        """In `zip(tqdm(a), tqdm(b))`, an empty `a` ends the loop before `b` is even opened, so `a` has to tell `b`.

        The loop has ended if it is asking again with other counters. A wrapper that cycles asks with the same ones.
        """
        asker, counters = for_statement(counters=True)
        if asker == self._for_site and counters != self._emptied_with:
            for other in _interrupted:
                other._loop_is_over |= other is not self and other._for_site == asker
        self._emptied_with = None

    def _observed(self, options: Options, finish: Finish, opened_at: str) -> Generator[Any, None, None]:
        if self._emptied_with is not None:
            self._end_zipped_loop()
        if self._loop_is_over and self._position.deals:
            self._leave_unstarted(self._position, options)
        site = activity.call_site()
        if clone := self._clone_for_look(site):
            yield from clone._run(options, finish)
            return
        if self._begun and self._loop and not self._loop.is_for_statement and self._position.deals:
            self._left_at = self._loop.site, self._position.deals[-1].taken
        self._choose_epoch(site)
        saved = self._saved if self._position.deals and not self._begun else None
        loop = LoopMonitor(self._rank_info.messages, saved)
        may_skip, self._opened_at = self._may_skip, opened_at
        self._loop, self._saved, self._may_skip = loop, None, False
        self._for_site = loop.for_site
        _interrupted.discard(self)
        batches = self._resume(options, finish, loop, saved) if may_skip and saved else self._run(options, finish)
        try:
            with self._idle_rank_context(options):
                for batch in batches:
                    loop.note_batch()
                    yield batch
                self._ended_at = activity.call_site(1)
                if saved and loop.for_site and _interrupted and not self._handed():
                    self._emptied_with = for_statement(counters=True)[1]
        finally:
            batches.close()
            if self._loop is loop and self._latest:
                self._trained |= loop.with_gradients and self._behaviour().steps

    def _resume(
        self, options: Options, finish: Finish, loop: LoopMonitor, saved: LoopBehaviour
    ) -> Generator[Any, None, None]:
        """The rest of the interrupted epoch or, if the loop turns out to skip batches itself, the whole of it."""
        position = self._position
        detector = SkipDetector(
            self._rank_info.name,
            ("pass DataConfig(exact_resume=False)", "DataConfig(exact_resume=True)"),
            DataError,
            had=max(assignment.taken for assignment in position.deals) // options.batch_size,
            held=saved.held,
            by_gradients=saved.uses_gradients,
            watch_reads=watch_reads,
            keeps_first_batch=lambda: self._use.keeps_first_batch(),
            now=loop.now,
            reports_each_batch=saved.reports_each_batch,
            is_only_rank=self._rank_info.ranks == 1,
        )
        rhythm = self._use.rhythm()
        with contextlib.closing(self._rest(options, finish, loop)) as batches:
            handed = (yield from detector.probe(batches)) if options.may_be_skipped else 0
            if not handed:
                yield from batches
                return
        self._use = BatchUse(rhythm=rhythm, is_skipped=True)
        self._move_to(Position(position.seed, position.epoch))
        same_ranks = [assignment for assignment in position.deals[:1] if assignment.shares == self._shares]
        whole = self._assignment(options, replace(position, deals=same_ranks))
        self._position.deals.append(replace(whole, taken=handed * options.batch_size))
        with contextlib.closing(self._run(options, finish)) as batches:
            yield from detector.confirm(batches)
            yield from batches

    def _rest(self, options: Options, finish: Finish, loop: LoopMonitor) -> Generator[Any, None, None]:
        epoch = self._position.epoch
        yield from self._run(options, finish)
        if self._handed():
            return
        expects_end = loop.is_for_statement or not loop.needs_a_batch or loop.asks_at == self._ended_at
        if expects_end or self._named_epoch == epoch:
            self._tell(f"was saved on the last batch of epoch {epoch}, so this loop gets no batches")
        else:  # `next` would raise StopIteration, and this line has not been seen to catch it.
            self._tell(f"was saved on the last batch of epoch {epoch}, so this loop gets epoch {epoch + 1}")
            yield from self._run(options, finish)

    def _behaviour(self) -> LoopBehaviour:
        return self._loop.behaviour(self._handed(), self._use) if self._loop else LoopBehaviour()

    def _handed(self) -> int:
        """How many batches the latest pass has given."""
        if self._latest is None:
            return 0
        position, options, before = self._latest
        return -(-(position.deals[-1].taken - before) // options.batch_size)

    # Rows that do not divide equally.

    def _assignment(self, options: Options, position: Position) -> Assignment:
        assignment = super()._assignment(options, position)
        if not self._flexible:
            return assignment
        if position.deals and replace(position.deals[-1], equal=assignment.equal, taken=0) == assignment:
            return replace(assignment, equal=position.deals[-1].equal)
        if not position.deals and not self._plan.rows % self._shares:
            return assignment
        trains = self._role == "training" or (self._role == "unknown" and self._trained)
        equal = options.drop_last or (trains and activity.gradients_are_on())
        return replace(assignment, equal=equal and not options.every_row)

    def _batches(
        self, batches: Iterator[Columns], options: Options, position: Position, end: epoch_end.EpochEnd
    ) -> Iterator[Columns]:
        assignment = position.deals[-1]
        self._latest = position, options, assignment.taken
        if not self._flexible or assignment.equal or options.every_row:
            return batches
        fewest, most = (len(position.share(self._plan.rows, share)) for share in (assignment.shares - 1, 0))
        if fewest == most:
            return batches

        def trains() -> bool:
            self._gave_all = not (options.drop_last or (self._role != "evaluation" and self._behaviour().steps))
            return not self._gave_all

        return epoch_end.equal_batch_counts(
            batches, options.batch_size, assignment, fewest, end, trains, self._may_go_on_alone
        )

    def _idle_rank_context(self, options: Options) -> contextlib.AbstractContextManager[None]:
        some_idle = self._flexible and self._plan.rows < self._shares and not (options.every_row or options.drop_last)
        if some_idle and self._rank_info.with_idle_ranks:
            return self._rank_info.with_idle_ranks(self._rank_info.name, self._share < self._plan.rows)
        return contextlib.nullcontext()

    def _may_go_on_alone(self) -> bool:
        """Whether this rank can have a batch that others do not, as it must when a batch is a single row."""
        behaviour = self._behaviour()
        if self._role != "evaluation" and activity.gradients_are_on():
            return not behaviour.communicates
        if behaviour.site and behaviour.communicates:
            raise DataError(
                f"{self._rank_info.name} has a row left for this rank, but the loop makes a collective call for each "
                "batch, which other ranks would miss; use a batch_size of 2 or more, or drop_last=True to leave the "
                "row out"
            )
        return True

    def _length(self, options: Options) -> int | None:
        """With a length, Lightning does not fetch a batch ahead, which a checkpoint would count as trained on."""
        if options.by_row or self._rank_info.fewest_rows is not None or any(s.unchecked for s in self._plan.transforms):
            return None
        size, (fewest, extra) = options.batch_size, divmod(self._plan.rows, self._shares)
        if not self._flexible or not extra or self._assignment(options, Position(0)).equal:
            rows = DataIterator.count(self)
            return rows // size if options.drop_last else -(-rows // size)
        if fewest % size:
            return fewest // size + 1
        return None  # It depends on what the loop does.
