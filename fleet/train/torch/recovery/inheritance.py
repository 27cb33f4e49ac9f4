"""What a replacement is given of its predecessor, and how it goes through that to come to where its peers wait."""

import contextlib
from dataclasses import replace
from typing import Any

from fleet.system import activity
from fleet.train.link import Link
from fleet.train.torch.recovery import healing
from fleet.train.torch.recovery.groups import Groups
from fleet.train.torch.recovery.mirror import Kind, Mirror, Record, Site
from fleet.train.torch.recovery.plan import Unrecoverable
from fleet.train.torch.recovery.rank_state import Arguments, Notes, RankState, own_state
from fleet.train.torch.recovery.state import Capture


class Inheritance:
    def __init__(self, link: Link, groups: Groups, state: RankState, mirror: Mirror, is_on_probation: bool) -> None:
        """Get the state from the peers, and put it in place. A rank on probation has to finish a unit to count."""
        self._link, self._state, self._mirror, self._is_on_probation = link, state, mirror, is_on_probation
        link.set_up.answers()  # The next replacement may need them from this rank.
        groups.add_to_default()
        plan = healing.agree_on_plan(groups, None)
        trail, self._shared, layout = healing.take(groups, plan, state.named)
        exits = [each for each in trail.records if not each.is_entry and each.unit <= plan.last_unit]
        self.last_unit, mirror.own = plan.last_unit, replace(trail, records=exits)
        mirror.own.forget_before(max(each.unit for each in exits if each.kind in ("start", "run")))
        self.to_repeat = trail.records[-1:] if plan.from_entry else list(mirror.own.records)
        past = replace(mirror.own)
        past.forget_before(self.to_repeat[0].unit)
        self._results = {site: iter(records) for site, records in past.calls.items()}
        self._units_run = 0
        self._recovered: dict[str, int] = {}
        state.install(self._capture(self.to_repeat[0]), layout.gradient_orders, "lost", only_closed=False)
        if past.previous:  # The program's loop may draw from the streams to make the step's batch.
            with contextlib.suppress(Unrecoverable):  # Then the batch shows whether it does.
                state.named.install_streams(own_state(past.previous)[0])
        is_a_step_ahead = not (is_on_probation or plan.from_entry or self.is_from_start)
        self._tripwire = state.named.refuse_saving() if is_a_step_ahead else None

    @property
    def is_from_start(self) -> bool:
        return self.to_repeat[0].kind == "start"

    def result_at(self, site: Site) -> Any:
        """For a `call` on the way to the first step: what the predecessor got from it."""
        if (record := next(self._results.get(site, iter(())), None)) is None:
            raise Unrecoverable(
                "before its first step, the replacement came to a Recoverable.call that its predecessor had not made; "
                "choose when to make one by Recoverable.step"
            )
        return self._state.result_of(record)

    def enter(self, kind: Kind, arguments: Arguments) -> Notes:
        """As `take`, for the first record. The program's loop must have come to the same batch as before."""
        if self._tripwire:
            self._tripwire.remove()
        notes = self.take(kind, is_first=True)
        if notes.batch_sample and not notes.batch_sample.matches(arguments):
            raise Unrecoverable(
                "the replacement's loop came to another batch than its predecessor's; take batches from a prepared or "
                "named loader, or choose them by Recoverable.step, and seed whatever changes them"
            )
        self._link.tell("catch_up", **self._state.rows.go_on_from(notes.counts, list(self._mirror.own.rows)))
        return notes

    def take(self, kind: Kind, *, is_first: bool = False) -> Notes:
        """Install the next record, since the program's code may have changed anything on its way here."""
        record = self.to_repeat.pop(0)
        if kind != record.kind:
            raise Unrecoverable(f"the replacement came to Recoverable.{kind} where its predecessor used {record.kind}")
        notes = self._state.install(self._capture(record), None, "lost", only_closed=True)
        if is_first:
            self._state.positions.check(notes.positions)
        self._link.set_up.is_alone = bool(self.to_repeat)
        if kind == "run" and not record.is_entry:
            self._state.end_step()
            activity.stand_in_for_step()
        return notes

    def announce(self, generation: int) -> None:
        self._recovered = {"generation": generation, "step": self._state.step}
        self._link.tell("recovered", **self._recovered, on_probation=self._is_on_probation)

    def before_unit(self) -> bool:
        """Returns False once the rank is as any other: past the unit in which its predecessor may have made rows."""
        if self._units_run:
            self._link.tell("skip_rows", count=self._state.rows.skip_numbers())
        return not self._units_run

    def after_unit(self) -> None:
        self._units_run += 1
        if self._is_on_probation:
            self._link.tell("recovered", **self._recovered)

    def _capture(self, record: Record) -> Capture:
        return replace(self._shared, own=self._state.read(record))
