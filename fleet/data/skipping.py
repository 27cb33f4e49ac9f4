"""Telling whether a resumed loop skips the batches that it has had, so that they are not skipped twice."""

import itertools
import weakref
from collections.abc import Generator, Iterator
from typing import Any

from fleet.data.loop_monitor import LoopBehaviour, LoopMonitor
from fleet.data.read_detection import watch_reads
from fleet.model.errors import DataError
from fleet.system.activity import ContinueDetector


class SkipDetector:
    """Watches the first batches after a restart. A loop that throws them away is counting from the epoch's start.

    A batch is used if the loop does with it what it did before the restart: runs a model on it, or reports. For a loop
    that did neither, a batch is used if the loop reads it and does not leave it by `continue`.
    """

    def __init__(self, name: str, loop: LoopMonitor, before: LoopBehaviour, ranks: int) -> None:
        self._name, self._loop, self._before, self._ranks = name, loop, before, ranks
        self._start = loop.now()
        self.ended_too_soon = False
        """The epoch ended while the loop was still fetching, so it is assumed not to skip."""
        self._watched: list[weakref.ref[Any]] = []
        self._blind = self._read = self._judged_unused = self._expects_use = False

    def probe(self, batches: Iterator[Any], had: int) -> Generator[Any, None, int]:
        """Hands over batches until the answer is clear. Returns how many the loop skipped, or 0 if it does not skip.

        `had` is how many batches of this epoch the loop had used before the restart.
        """
        # Two unused batches are surer than one, but a loop that skips only one must get its second.
        held = max(self._before.lookahead, self._before.group_size - 1)
        enough = max(min(had, 2), 1 + held)
        handed, continued = 0, False
        for batch in batches:
            handed += 1
            detector = ContinueDetector()
            if self._before.builds_graphs:
                yield batch
            else:
                with detector:
                    yield self._watch(batch)
                continued = detector.continued and (continued or handed == 1)
            if self._has_worked():
                return 0
            if self._read and not continued and not self._before.reports_each_batch:
                if detector.may_have_missed_it:
                    raise self._undecidable()
                return 0
            # A filter leaves batches by `continue` too, but hardly as many as a loop that skips.
            if handed >= (had if continued else enough):
                break
        self.ended_too_soon = 0 < handed <= held
        if handed <= held or not (continued or self._is_skipping()):
            return 0
        self._expects_use = continued and handed == had
        if handed > max(had, 1):  # The loop has fetched ahead into batches from the wrong position.
            raise self._undecidable()
        return handed

    def confirm(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The batches after the skipped ones. A loop that leaves the first by `continue` too was not skipping."""
        for batch in itertools.islice(batches, 1 if self._expects_use else 0):
            with ContinueDetector() as detector:
                yield batch
            if detector.continued:
                raise self._undecidable()
        yield from batches

    def _watch(self, batch: Any) -> Any:
        if (watched := watch_reads(batch, self._note_read)) is None:
            self._blind = True
            return batch
        self._watched.append(weakref.ref(watched))
        return watched

    def _has_worked(self) -> bool:
        now = self._loop.now()
        return now.gradient_work != self._start.gradient_work if self._before.builds_graphs else now != self._start

    def _is_skipping(self) -> bool:
        """The answer for a loop that has used none of its batches."""
        if len(self._watched) > 1 + self._before.lookahead and self._watched[0]() is not None:
            return False  # The loop collects several batches before it works on them.
        # Other ranks may never report, so only a rank on its own can judge by reports.
        by_reports = self._before.reports_each_batch and self._ranks == 1
        if (self._blind or self._read) and not by_reports:
            raise self._undecidable()
        self._judged_unused = not self._read
        return True

    def _note_read(self) -> None:
        if self._judged_unused:
            raise self._undecidable()
        self._read = True

    def _undecidable(self) -> DataError:
        return DataError(
            f"{self._name} is resuming in mid-epoch, and cannot tell whether the loop skips the batches that it has "
            "had; pass DataConfig(exact_resume=False) if it does, or DataConfig(exact_resume=True) if it does not"
        )
