"""Tracks the checkpoints that trials have borrowed from each other, so that retention does not delete them."""

from collections.abc import Iterable

from fleet.model import references
from fleet.store.documents import Document
from fleet.tune.engine.trial_set import Command, TrialSet
from fleet.tune.experiment import Trial


class Loans:
    """A loan lasts until the borrower has saved its own checkpoint or has finished, but not if it has only failed.

    All trials are scanned only in a driver's first step, so that later steps cost no more as the sweep grows.
    """

    def __init__(self, trial_set: TrialSet) -> None:
        self._trial_set = trial_set
        self._borrowers: set[Trial] | None = None
        self._announced: list[str] | None = None

    def changed(self, rows: Iterable[Document], commands: Iterable[Command]) -> list[str] | None:
        """Return the ids of the checkpoints on loan after a step, or None if the coordinator already has that list."""
        if self._borrowers is None or any(row["kind"] == "submitted" for row in rows):
            candidates = {trial for trial in self._trial_set.trials if trial._borrowed}
            self._announced = None if candidates else []
        else:
            named = (self._trial_set.get_trial(command["trial"]) for command in commands if command.get("donor"))
            if exploiters := set(filter(None, named)):
                self._announced = None  # Reserving a checkpoint has added to what the coordinator keeps.
            candidates = self._borrowers | exploiters
        self._borrowers = set(filter(_is_borrowing, candidates))
        lent = sorted(references.in_texts(trial._borrowed for trial in self._borrowers))
        before, self._announced = self._announced, lent
        return None if lent == before else lent


def _is_borrowing(trial: Trial) -> bool:
    return trial._borrowed is not None and trial._borrowed == trial._checkpoint and trial.status != Trial.TERMINATED
