"""A rank's share of the folder that a Trainer has just saved."""

import json
from pathlib import Path
from typing import Any

import torch.distributed as dist

from fleet.store import documents
from fleet.system import files
from fleet.train import best_model, staging

_INDEX = "fleet_transformers.json"
_ONLY_FOR_RESUMING = ("optimizer", "scheduler", "rng_state")


def share(args: Any, source: Path, best: str | None, name: str, call: int) -> staging.Draft | None:
    """This rank's files, to be stored in the folder `name`. Every rank must call this.

    `call` says which call to `train` saved them, and `best` is the folder of the Trainer's best checkpoint so far.
    """
    names, first = _own_files(args, source), args.process_index == 0
    copies = {Path(name, each): source / each for each in names}
    if args.load_best_model_at_end:
        earlier = Path(best) if best and Path(best).name != source.name else None
        weights = [each for each in _own_files(args, earlier) if not each.startswith(_ONLY_FOR_RESUMING)]
        copies |= {Path(best_model.FOLDER, each): Path(str(earlier), each) for each in weights}

    def copy(target: Path) -> None:
        # Links would not do, since the Trainer writes over these files if it saves twice at one step.
        for each, original in copies.items():
            (target / each).parent.mkdir(parents=True, exist_ok=True)
            files.clone(original, target / each)
        if first:
            (target / _INDEX).write_text(json.dumps({"version": documents.VERSION, "call": call}))

    if first and not names:
        raise FileNotFoundError(f"the Trainer says that it has saved, but {source} has no files")
    return staging.Draft(sum(each.stat().st_size for each in copies.values()), copy) if copies else None


def call_that_saved(folder: Path) -> int:
    index = folder / _INDEX
    return int(documents.parse(index.read_bytes(), str(index))["call"]) if index.is_file() else 1


def _own_files(args: Any, source: Path | None) -> list[str]:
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


def _listing(source: Path | None) -> list[str]:
    return list(files.walk(source, follow_links=True)) if source and source.is_dir() else []
