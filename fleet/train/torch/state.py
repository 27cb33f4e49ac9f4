"""Saving all that training needs to go on, and loading it at any world size.

A saved state is a torch.distributed.checkpoint folder, plus `fleet_state.json` (the format's version, the world
size, and how many bytes rank 0 holds) and a `rank<N>.pt` for each rank: its random streams, its own values, and the
outlines of the rest.
"""

import contextlib
import functools
import json
import os
import pickle
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fleet.client.checkpoint import Checkpoint
from fleet.model.errors import FormatError
from fleet.model.layout import STATE_INDEX
from fleet.store import documents
from fleet.system import pickles
from fleet.train import functions, pickling, script_names, session, staging
from fleet.train.functions import CheckpointUploadMode
from fleet.train.link import Link
from fleet.train.partial_checkpoint import PartialCheckpoint, location
from fleet.train.torch import ddp_buckets, rng
from fleet.train.torch.accelerator import get_device
from fleet.train.torch.prepare import is_distributed

_RESERVED = ("checkpoint", "complete", "restore_rng")


def save_state(
    metrics: Mapping[str, Any],
    *,
    checkpoint_dir_name: str | None = None,
    checkpoint_upload_mode: CheckpointUploadMode = CheckpointUploadMode.ASYNC,
    **state: Any,
) -> None:
    """Report `metrics` with a checkpoint of `state` and of the random streams. Every rank must call it.

    `state` names modules, optimizers, anything else with `state_dict` and `load_state_dict`, and plain values.
    """
    check_names(state, "save_state")
    staging.check_name(checkpoint_dir_name)
    mode = CheckpointUploadMode(checkpoint_upload_mode)
    if (current := session_for_saving("save_state")) is None:
        return
    wait, snapshot = mode is CheckpointUploadMode.SYNC, functions.is_snapshot(current, mode)
    current.emit(
        metrics, draft(state, current.link), report=True, name=checkpoint_dir_name, wait=wait, snapshot=snapshot
    )


def check_names(state: Mapping[str, Any], caller: str) -> None:
    if refused := state.keys() & _RESERVED:
        raise TypeError(f"{caller} takes no {min(refused)!r}; to save something, give it another name")


def session_for_saving(caller: str) -> session.RankSession | None:
    current = functions.session_or_warn(f"torch.{caller}")
    if current is None or current.finished:
        return None
    if current.is_background_caller:
        raise RuntimeError(f"{caller} must be called by the training function, not by a thread or process of its own")
    return current


def load_state(
    checkpoint: Checkpoint | str | os.PathLike[str] | None = None, *, restore_rng: bool = True, **state: Any
) -> dict[str, Any]:
    """Restore the objects in `state` from `checkpoint`, or from the one to resume from, and return the plain values.

    Plain values in `state` are defaults: with nothing to resume from, they are returned and nothing is changed.
    """
    from fleet.train.torch import shards, stateful

    kinds = {name: stateful.kind_of(name, obj) for name, obj in state.items()}
    values = {name: state[name] for name in state if kinds[name] == "value"}
    source = _resume_point() if checkpoint is None else checkpoint
    if source is None:
        return values
    source = source if isinstance(source, Checkpoint) else Checkpoint(source)
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    device = get_device()
    fetch = source.fetch if isinstance(source, PartialCheckpoint) else None
    with contextlib.nullcontext(location(source)) if fetch else source.as_directory() as directory:
        folder = Path(directory)

        def read_ranks(ranks: Sequence[int], to: torch.device) -> Iterator[Any]:
            if fetch:
                fetch({_rank_file(each): [] for each in ranks})
            return (_read(folder / _rank_file(each), to) for each in ranks)

        def outlines_of(name: str) -> list[Any]:
            everyones = (each["outlines"] for each in read_ranks(range(saved_world_size), torch.device("cpu")))
            return [each[name] for each in everyones if name in each]

        saved_world_size = _saved_world_size(folder, source)
        is_new = rank >= saved_world_size
        own = next(read_ranks([0 if is_new else rank], device))
        saved, outlines = own["kinds"], own["outlines"]
        for name, kind in kinds.items():
            if saved.get(name, "value") != kind:
                held = ", ".join(f"{other} ({saved[other]})" for other in saved) or "nothing"
                raise ValueError(f"the checkpoint at {location(source)} has no {kind} named {name!r}; it has {held}")
        reader = shards.Reader(folder, device, saved_world_size, world_size, fetch)
        for name in _in_order(kinds):
            if kinds[name] != "value":
                all_outlines = functools.partial(outlines_of, name)
                is_regrouped = reader.is_resized and name in own.get("split", ())
                stateful.load(state, shards.Saved(name, reader, outlines[name], all_outlines, is_regrouped))
        values |= {name: reader.fill(outlines[name], lambda *_: None) for name in saved if saved[name] == "value"}
    # Only when resuming is it certain that all ranks are here.
    if checkpoint is None and dist.is_initialized() and world_size == saved_world_size:
        for name in sorted(state):
            ddp_buckets.restore_order(state[name], own["gradient_orders"].get(name, []))
    if restore_rng and is_new:
        rng.join(own["rng"], rank, device)
    elif restore_rng:
        rng.restore(own["rng"], device)
    return values


def draft(state: Mapping[str, Any], link: Link | None) -> staging.Draft:
    """With a `link`, the tensors go into the worker's shared memory, and their staged file stays empty."""
    # Imported on first use, since these modules import much of torch.distributed.
    from fleet.train.torch import shards, stateful

    rank, world_size = (dist.get_rank(), dist.get_world_size()) if is_distributed() else (0, 1)
    writer = shards.Writer(rank, world_size)
    kinds = {name: stateful.kind_of(name, obj) for name, obj in state.items()}
    outlines = {name: stateful.save(name, state, writer) for name in _in_order(kinds)}
    writer.deduplicate()
    own = {
        "kinds": kinds,
        "outlines": outlines,
        "split": writer.split,
        "rng": rng.capture(get_device()),
        "gradient_orders": {name: ddp_buckets.order_of(obj) for name, obj in state.items()},
    }

    def write(folder: Path) -> None:
        try:
            torch.save(own, folder / _rank_file(rank), pickle_module=pickle_module())
        except (TypeError, pickle.PicklingError) as error:
            key_path, culprit = pickling.culprit(outlines)
            raise TypeError(f"cannot save {key_path}: a {type(culprit).__name__} cannot be pickled ({error})") from None
        if rank == 0:
            index = {"version": documents.VERSION, "world_size": world_size, "rank_bytes": writer.held_bytes}
            (folder / STATE_INDEX).write_text(json.dumps(index))
        writer.write(folder, link)

    return staging.Draft(writer.size, write, disjoint=True)


@functools.cache
def pickle_module() -> Any:
    """The script's own classes must come back as themselves on a restart, and also load outside the script."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: object) -> Any:
            reduced = script_names.reduce_with_copy(obj)
            return super().reducer_override(obj) if reduced is NotImplemented else reduced

    return types.SimpleNamespace(__name__="cloudpickle", Pickler=Pickler)


def _in_order(kinds: Mapping[str, str]) -> list[str]:
    """The same on all ranks, for FSDP's collectives.

    Modules go first: taking its state reshards one that a forward pass left whole, so that its optimizer's parameters
    can be found in it. Schedulers and the like go last, since they may look at their optimizers.
    """
    return sorted(kinds, key=lambda name: (kinds[name] != "module", kinds[name] != "optimizer", name))


def _resume_point() -> Checkpoint | None:
    current = session.current()
    if current and current.has_checkpointed and is_distributed():
        raise RuntimeError(
            "after a save, a rank holds only its own share of the latest checkpoint; "
            "call load_state before the first save, or pass it a checkpoint"
        )
    return current.latest_checkpoint() if current else None


def _saved_world_size(folder: Path, source: Checkpoint) -> int:
    if not (folder / STATE_INDEX).is_file():
        raise FormatError(f"the checkpoint at {location(source)} was not made by save_state: it has no {STATE_INDEX}")
    return int(documents.parse((folder / STATE_INDEX).read_bytes(), f"the state at {location(source)}")["world_size"])


def _rank_file(rank: int) -> str:
    return f"rank{rank}.pt"


def _read(path: Path, device: torch.device) -> Any:
    """What was on a GPU goes to this rank's device, which need not be the one that it was saved from."""

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" or device.type == "cpu" else storage.to(device=device)

    return torch.load(path, map_location=place, weights_only=False, pickle_module=pickles)
