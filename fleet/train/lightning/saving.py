"""A rank's share of a Lightning checkpoint. It is written beside the staging area, and moved there."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fleet.system import files
from fleet.train import staging
from fleet.train.lightning import internals
from fleet.train.lightning.packages import package_of
from fleet.train.session import RankSession


@contextlib.contextmanager
def saved(current: RankSession, trainer: Any, name: str) -> Iterator[Path]:
    """A temporary folder with what this rank wrote of the checkpoint `name`. Every rank must enter it."""
    package, strategy = package_of(trainer), trainer.strategy
    with tempfile.TemporaryDirectory(prefix="lightning-", dir=current.link.folder) as folder:
        path, broadcast = Path(folder, name), strategy.broadcast
        if isinstance(strategy, package.strategies.DeepSpeedStrategy):
            (path / "checkpoint").mkdir(parents=True)  # DeepSpeed leaves that to rank 0.
        with contextlib.ExitStack() as stack:
            # Strategies that shard send every rank to rank 0's path, which other nodes do not have.
            keep_path = lambda value, src=0: value if value is path else broadcast(value, src)  # noqa: E731
            stack.enter_context(internals.replaced(strategy, "broadcast", keep_path))
            stack.enter_context(internals.synchronous_saves(strategy, package))
            trainer.save_checkpoint(path, weights_only=False)
        yield Path(folder)


def moving(folder: Path) -> staging.Draft | None:
    """A checkpoint that takes the folder's files, or None if this rank wrote nothing."""
    names = list(files.walk(folder, follow_links=False))

    def move(target: Path) -> None:
        for entry in folder.iterdir():
            entry.rename(target / entry.name)

    return staging.Draft(sum((folder / name).stat().st_size for name in names), move) if names else None
