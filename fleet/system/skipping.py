"""Telling whether a resumed loop skips the batches that it has had, so that they are not skipped twice."""

import itertools
import sys
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from fleet.system.activity import ContinueDetector, Counters


@dataclass
class SkipDetector:
    """Watches the first batches after a restart. A loop that throws them away is counting from the epoch's start.

    A batch is used if the loop does with it what it did before the restart: runs a model on it, or reports. For a loop
    that did neither, a batch is used if the loop reads it and does not leave it by `continue`.
    """

    name: str
    advice: tuple[str, str]
    """What the script can do if it skips batches itself, and if it does not."""
    error: type[Exception]
    had: int
    """How many batches of this epoch the loop had used before the restart."""
    held: int
    """How many batches it takes, beyond the first, before it uses any."""
    by_gradients: bool
    watch_reads: Callable[[Any, Callable[[], None]], Any]
    """Gives a batch in a form that calls the function when it is read, or None if there is no such form."""
    keeps_first_batch: Callable[[], bool]
    now: Callable[[], Counters] = Counters.now
    reports_each_batch: bool = False
    is_only_rank: bool = False

    def __post_init__(self) -> None:
        self._blind = self._read = self._judged_unused = self._expects_use = False

    def probe(self, batches: Iterator[Any]) -> Generator[Any, None, int]:
        """Hands over batches until the answer is clear. Returns how many the loop skipped, or 0 if it does not skip."""
        # Two unused batches are surer than one, but a loop that skips only one must get its second.
        enough = max(min(self.had, 2), 1 + self.held)
        handed, continued = 0, False
        for batch in batches:
            handed += 1
            before, detector = self.now(), ContinueDetector()
            if self.by_gradients:
                yield batch
            else:
                with detector:
                    yield self._watch(batch)
                continued = detector.continued and (continued or handed <= 1 + self.held)
            if self.now().gradient_work != before.gradient_work or (not self.by_gradients and self.now() != before):
                return 0
            if self._read and handed > self.held and not continued and not self.reports_each_batch:
                if detector.may_have_missed_it:
                    raise self._undecidable()
                return 0
            # A filter leaves batches by `continue` too, but hardly as many as a loop that skips.
            if handed >= (self.had if continued else enough):
                break
        if 0 < handed <= self.held:
            self._tell(
                "resumed with the last batches of an epoch, too few to show whether the loop skips the batches that it "
                f"has had; if it does, it misses these, so {self.advice[0]}"
            )
        if handed <= self.held or not (continued or self._is_skipping(handed)):
            return 0
        self._expects_use = continued and handed == self.had and not self.held
        if handed > max(self.had, 1):
            self._tell("has a loop that fetched ahead while it skipped, and so may repeat a few batches")
        return min(handed, max(self.had, 1))

    def confirm(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The first batch after the skipped ones, if need be. A loop that leaves it by `continue` was not skipping."""
        for batch in itertools.islice(batches, 1 if self._expects_use else 0):
            with ContinueDetector() as detector:
                yield batch
            if detector.continued:
                raise self._undecidable()

    def _watch(self, batch: Any) -> Any:
        watched = self.watch_reads(batch, self._note_read)
        self._blind |= watched is None
        return batch if watched is None else watched

    def _is_skipping(self, handed: int) -> bool:
        """The answer for a loop that has used none of its batches."""
        if not self.by_gradients and handed > 1 + self.held and self.keeps_first_batch():
            return False  # The loop collects several batches before it works on them.
        # Other ranks may never report, so only a rank on its own can judge by reports.
        if (self._blind or self._read) and not (self.reports_each_batch and self.is_only_rank):
            raise self._undecidable()
        self._judged_unused = not self._read
        return True

    def _note_read(self) -> None:
        if self._judged_unused:
            raise self._undecidable()
        self._read = True

    def _tell(self, text: str) -> None:
        print(f"fleet: {self.name} {text}", file=sys.stderr)

    def _undecidable(self) -> Exception:
        return self.error(
            f"{self.name} is resuming in mid-epoch, and cannot tell whether the loop skips the batches that it has "
            f"had; {self.advice[0]} if it does, or {self.advice[1]} if it does not"
        )
