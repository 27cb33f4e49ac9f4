"""Grid and random search."""

from collections.abc import Mapping, Sequence
from typing import Any

from fleet.model.errors import SpecError
from fleet.tune.checks import check_count
from fleet.tune.search.grid import Grid
from fleet.tune.search.resolve import resolve
from fleet.tune.search.searcher import Searcher, Suggestion
from fleet.tune.search.seeds import seed_from
from fleet.tune.search.space import check, check_points, preset
from fleet.tune.search.tree import put


class BasicVariantGenerator(Searcher):
    """Goes through the space's grid `num_samples` times, drawing its domains for each trial.

    Each of `points_to_evaluate` takes the place of one pass, with the parameters that it names held fixed. With
    `constant_grid_search`, the trials of a pass share their draws. `max_concurrent` of 0 is no limit.
    """

    adaptive = False

    def __init__(
        self,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        max_concurrent: int = 0,
        constant_grid_search: bool = False,
        random_state: Any = None,
    ) -> None:
        super().__init__()
        self.max_concurrent = check_count("max_concurrent", max_concurrent, least=0)
        self._points = check_points(points_to_evaluate)
        self._constant = constant_grid_search
        self._seed = seed_from(random_state)
        self._grids: list[Grid] = []  # one for each point, then the whole space's
        self._passes: int | None = None
        # A config follows from the seed and these two numbers, so nothing grows with the grid or with the trials.
        self._pass = self._index = 0
        self._ready: dict[str, Any] | None = None
        self._running: set[str] = set()
        self._paused: set[str] = set()

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        super().set_search_properties(metric, mode, config)
        check(config)
        self._grids = [Grid(put(dict(config), preset(config, point))) for point in self._points] + [Grid(dict(config))]
        num_samples = spec.get("num_samples", 1)
        self._passes = None if num_samples < 0 else max(num_samples, len(self._points))
        # Drawn now, so that a broken sample_from is reported before anything runs.
        self._ready = self._draw()
        return True

    def total_trials(self, num_samples: int) -> int | None:
        if num_samples < 0:
            return None
        *points, whole = self._planned()
        return sum(grid.size for grid in points) + max(0, num_samples - len(points)) * whole.size

    def suggest(self, trial_id: str) -> Suggestion:
        if self._passes is not None and self._pass >= self._passes:
            return self.FINISHED
        if self.max_concurrent and len(self._running) >= self.max_concurrent:
            return None
        config = self._draw() if self._ready is None else self._ready
        self._ready = None
        self._index += 1
        if self._index >= self._grid().size:
            self._pass, self._index = self._pass + 1, 0
        if self.max_concurrent:
            self._running.add(trial_id)
        return config

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        self._running.discard(trial_id)
        self._paused.discard(trial_id)

    def on_pause(self, trial_id: str) -> None:
        if trial_id in self._running:
            self._running.remove(trial_id)
            self._paused.add(trial_id)

    def on_unpause(self, trial_id: str) -> None:
        if trial_id in self._paused:
            self._paused.remove(trial_id)
            self._running.add(trial_id)

    def _planned(self) -> list[Grid]:
        if not self._grids:
            raise SpecError("BasicVariantGenerator has no space yet; give it to a Tuner, or call set_search_properties")
        return self._grids

    def _grid(self) -> Grid:
        return self._planned()[min(self._pass, len(self._points))]

    def _draw(self) -> dict[str, Any]:
        seed = f"{self._seed}:{self._pass}:{0 if self._constant else self._index}"
        return resolve(self._grid().pick(self._index), seed)
