"""Which lines of a program loop over some data, so that a look at the data does not change the order of training.

Without `set_epoch`, each pass takes the next epoch's order. A restarted script makes other extra passes than an
undisturbed one, as for statistics or a sample, so the loops that train count their epochs among themselves.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class _Loop(NamedTuple):
    first_epoch: int
    last_epoch: int
    effort: int
    """See `BatchUse.effort`. The loops with the most are those that train."""


class PassHistory:
    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        self._loops = {site: _Loop(*loop) for site, loop in saved["loops"].items()} if saved else {}
        interrupted = saved["open"] if saved else None
        looked = self._loops.keys() - self._training() - {interrupted}
        self._yet_to_look = looked if interrupted or self._training() else set()

    def state(self, open_site: str | None) -> dict[str, Any]:
        """`open_site` is that of the pass that is under way."""
        return {"loops": {site: list(loop) for site, loop in self._loops.copy().items()}, "open": open_site}

    def note(self, site: str, epoch: int, effort: int = 0) -> None:
        self._yet_to_look.clear()
        before = self._loops.get(site, _Loop(epoch, epoch, effort))
        self._loops[site] = _Loop(before.first_epoch, epoch, max(before.effort, effort))

    def next_training_epoch(self, site: str | None = None) -> int | None:
        """None if no loop has trained, or if the one at `site` has not."""
        training = self._training()
        if not training or site not in (None, *training):
            return None
        return max(self._loops[each].last_epoch for each in training) + 1

    def only_looks(self, site: str) -> bool:
        return site in self._yet_to_look or (site in self._loops and site not in (self._training() or [site]))

    def repeat_look(self, site: str) -> int | None:
        """After a restart, the epoch for a loop that only looks, and so must leave the saved position alone."""
        if site not in self._yet_to_look:
            return None
        self._yet_to_look.remove(site)
        return self._loops[site].first_epoch

    def _training(self) -> set[str]:
        loops = self._loops.copy()
        most = max((loop.effort for loop in loops.values()), default=0)
        return {site for site, loop in loops.items() if loop.effort == most > 0}
