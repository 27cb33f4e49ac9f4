"""A rank's share of the folder that a Trainer has just saved."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch.distributed as dist

from fleet.store import documents
from fleet.system import files
from fleet.train import staging

_INDEX = "fleet_transformers.json"


def share(args: Any, source: Path, name: str, call: int) -> staging.Draft | None:
    """It goes in the folder `name`. Every rank must call this, and `call` says which call to `train` saved it."""
    names, first = _own_files(args, source), args.process_index == 0

    def copy(target: Path) -> None:
        # Not links: the Trainer writes over these files if it saves twice at one step.
        for each in names:
            (target / name / each).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / each, target / name / each)
        if first:
            (target / _INDEX).write_text(json.dumps({"version": documents.VERSION, "call": call}))

    if first and not names:
        raise FileNotFoundError(f"the Trainer says that it has saved, but {source} has no files")
    return staging.Draft(sum((source / each).stat().st_size for each in names), copy) if names else None


def call_that_saved(folder: Path) -> int:
    index = folder / _INDEX
    return int(documents.parse(index.read_bytes(), str(index))["call"]) if index.is_file() else 1


def _own_files(args: Any, source: Path) -> list[str]:
    """Ranks may share the folder or not. A file is sent once, by the lowest rank that sees it."""
    if args.world_size == 1:
        return _listing(source)
    dist.barrier()
    seen: list[Any] = [None] * args.world_size
    dist.all_gather_object(seen, _listing(source))
    senders = {name: rank for rank, names in reversed(list(enumerate(seen))) for name in names}
    # Another node may still have a rank's streams from an earlier attempt.
    senders |= {name: rank for rank, names in enumerate(seen) if (name := f"rng_state_{rank}.pth") in names}
    return [name for name, rank in senders.items() if rank == args.process_index]


def _listing(source: Path) -> list[str]:
    return list(files.walk(source, follow_links=True)) if source.is_dir() else []
