"""The base class of searchers that wrap another searcher."""

import os
import tempfile
from pathlib import Path
from typing import Any

from fleet.model.errors import SpecError
from fleet.system import pickles
from fleet.tune.search.searcher import Searcher, configure, dumps, snapshot


class Wrapper(Searcher):
    """The inner searcher saves and restores itself, in place, so that its own ways of doing that are used."""

    def __init__(self, searcher: Searcher) -> None:
        if not isinstance(searcher, Searcher):
            raise SpecError(f"{type(self).__name__} needs an instance of a Searcher, not {searcher!r}")
        self.searcher = searcher
        self.adaptive = searcher.adaptive

    @property
    def metric(self) -> Any:
        return self.searcher.metric or self._metric

    @property
    def mode(self) -> Any:
        return self.searcher.mode or self._mode

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        super().set_search_properties(metric, mode, config)
        return configure(self.searcher, metric, mode, config, **spec)

    def add_evaluated_point(
        self, parameters: dict[str, Any], value: float, error: bool = False, pruned: bool = False
    ) -> None:
        self.searcher.add_evaluated_point(parameters, value, error, pruned)

    def get_state(self) -> dict[str, Any]:
        return {"own": snapshot(self._own()), "inner": self.searcher.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state["own"])
        self.searcher.set_state(state["inner"])

    def save(self, checkpoint_path: str | os.PathLike[str]) -> None:

        with tempfile.TemporaryDirectory() as folder:
            self.searcher.save(os.path.join(folder, "searcher"))
            # A searcher may write files beside the one it was given, or a folder in its place.
            files = {str(at.relative_to(folder)): at.read_bytes() for at in Path(folder).rglob("*") if at.is_file()}
        Path(checkpoint_path).write_bytes(dumps((self._own(), files)))

    def restore(self, checkpoint_path: str | os.PathLike[str]) -> None:

        own, files = pickles.loads(Path(checkpoint_path).read_bytes())
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            self.searcher.restore(os.path.join(folder, "searcher"))
        vars(self).update(own)

    def _own(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "searcher"}
