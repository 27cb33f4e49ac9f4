"""`Recoverable`: a training loop whose ranks can be replaced one by one, without losing a finished step."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist

from fleet.client.checkpoint import Checkpoint
from fleet.model.layout import STATE_INDEX
from fleet.train import functions, metrics, rejoining, session, staging
from fleet.train.functions import CheckpointUploadMode
from fleet.train.partial_checkpoint import PartialCheckpoint
from fleet.train.torch import host_group, state
from fleet.train.torch.prepare import is_distributed
from fleet.train.torch.recovery import values

if TYPE_CHECKING:
    from fleet.train.torch.recovery.units import Units

P = ParamSpec("P")
T = TypeVar("T")

_STEP, _VALUES, _PLACES = "step", ".values", ".places"
_SEVERAL = "the program has made more than one Recoverable, or trained more than one Trial"


class Recoverable:
    """Holds all that training needs to go on, named as for `save_state`. Every rank makes one, and the same calls.

    The objects are filled from a peer if this rank replaces another, or else from the job's resume point.
    """

    def __init__(self, **objects: Any) -> None:
        from fleet.train.torch import stateful

        if _STEP in objects:
            raise TypeError("Recoverable counts the steps itself; to keep something else, give it another name")
        state.check_names(objects, "Recoverable")
        self.values = {name: obj for name, obj in objects.items() if stateful.kind_of(name, obj) == "value"}
        """The plain values among the names. Change them here. Containers, arrays and generators change in place."""
        if plain := [name for name, obj in self.values.items() if isinstance(obj, torch.utils.data.DataLoader)]:
            raise TypeError(f"{plain[0]} has no position to restore; pass it through prepare_data_loader first")
        self._objects = {name: obj for name, obj in objects.items() if name not in self.values}
        self._all_values, step = values.Values(self.values, self._objects), 0
        streams = {name for name, each in self.values.items() if isinstance(each, values.STREAM_TYPES)}
        holders = {_VALUES: values.Values(self.values, self._objects, lambda name: name not in streams)}
        if streams:
            holders[values.STREAMS] = values.Values(self.values, {}, streams.__contains__)
        if not is_replacement():
            if current := session.current():
                _pass_over_other_checkpoints(current)
            loaded = state.load_state(**objects, step=0)
            step, places = loaded[_STEP], loaded.get(_PLACES, self._all_values.places())
            if any(loaded[name] is not each for name, each in self.values.items()):
                self._all_values.load_state_dict(({name: loaded[name] for name in self.values}, places))
        self._loop = RecoverableLoop(self._objects | holders, step)

    @property
    def step(self) -> int:
        """The number of finished steps."""
        return self._loop.step

    def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Take one step: forward, backward and `optimizer.step()`. If a peer fails, it is undone and run again."""
        return self._loop.run(function, *args, **kwargs)

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """As `run`, for work that needs the other ranks and changes no weights, such as a validation. It is no step."""
        return self._loop.call(function, *args, **kwargs)

    def save(
        self,
        metrics: Mapping[str, Any] | None = None,
        *,
        checkpoint_dir_name: str | None = None,
        checkpoint_upload_mode: CheckpointUploadMode = CheckpointUploadMode.ASYNC,
    ) -> None:
        """As `save_state`, with all the names and the step."""
        staging.check_name(checkpoint_dir_name)
        mode = CheckpointUploadMode(checkpoint_upload_mode)
        if current := state.session_for_saving("Recoverable.save"):
            places = {_PLACES: self._all_values.places()} if self.values else {}
            self._loop.save(
                metrics or {},
                lambda: state.draft({**self._objects, **self.values, **places, _STEP: self.step}, current.link),
                name=checkpoint_dir_name,
                wait=mode is CheckpointUploadMode.SYNC,
                snapshot=functions.is_snapshot(current, mode),
            )


class RecoverableLoop:
    """The part of `Recoverable` that Trials use too, which resume from checkpoints in their own way."""

    def __init__(self, objects: Mapping[str, Any], step: int, obstacle: str = "", *, is_implicit: bool = False) -> None:
        """A program that has not asked for live recovery `is_implicit`, and must not be worse off for having it.

        It goes without rather than copy much at each step. And if a replacement fails in the step that its predecessor
        did, the attempt restarts at no further cost, since a restart may be what the program counts on.
        """
        self._step, self._session = step, session.current()
        self._units: Units | None = None
        current = self._session
        if not (current and current.link.greeting.get("replaces_ranks") and is_distributed()):
            return
        if current.link.set_up.is_over:
            # A replacement would come to the program's first one, and take this one's state for that one's.
            if current.link.set_up.is_alone:
                rejoining.give_up(current.link, _SEVERAL)
            current.link.tell("offer_recovery", obstacle=_SEVERAL)
            return
        from fleet.train.torch.recovery import obstacles, units

        if is_replacement():
            self._units = units.Units(objects, current, step, is_implicit=is_implicit)
            self._units.join()
            return
        found = [obstacle or obstacles.find(objects, current.link)] * dist.get_world_size()
        if not host_group.all_agree(found[0]):
            dist.all_gather_object(found, found[0], host_group.get())
        if not (obstacle := next(filter(None, found), "")):
            self._units = units.Units(objects, current, step, is_implicit=is_implicit)
            self._units.start()
        current.link.set_up.is_over = True
        # Any rank may be the first to fail, and its worker must have told the coordinator before that.
        current.link.tell("offer_recovery", obstacle=obstacle)

    @property
    def step(self) -> int:
        return self._units.step if self._units else self._step

    @property
    def is_entering(self) -> bool:
        """Whether the next `run` will only return what this rank's predecessor got from it."""
        return bool(self._units and self._units.is_entering)

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        if self._units:
            return cast(T, self._units.run("run", function, (args, kwargs))[0])
        result = function(*args, **kwargs)
        self._step += 1
        return result

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return (
            cast(T, self._units.run("call", function, (args, kwargs))[0]) if self._units else function(*args, **kwargs)
        )

    def save(
        self,
        reported: object,
        draft: Callable[[], staging.Draft],
        *,
        name: str | None,
        wait: bool,
        snapshot: bool = False,
    ) -> None:
        """Report with a checkpoint. The unit is its staging, so that either all ranks hand their parts over or none."""
        current = self._session
        assert current
        if self._units is None:
            current.emit(reported, draft(), report=True, name=name, wait=wait, snapshot=snapshot)
            return
        metrics.encode(reported)  # Bad metrics are refused before anything is staged.
        staged: list[tuple[staging.Draft, Path]] = []

        def stage() -> None:
            if staged:
                staging.discard(current.link, *staged.pop())
            made = draft()
            staged.append((made, staging.stage(current.link, made, replaces=True, snapshot=snapshot)))

        if self._units.run("save", stage, ((), {}))[1]:
            made = dataclasses.replace(staged[0][0], staged=staged[0][1])
            current.emit(reported, made, report=True, name=name, wait=wait, snapshot=snapshot)
        else:
            current.emit(reported, report=True, snapshot=snapshot, is_lost=True)


def _pass_over_other_checkpoints(current: session.RankSession) -> None:
    """The program may also report checkpoints of its own, such as an export, and the newest may be one of those."""
    offered = current.latest_checkpoint() if current.link.greeting.get("resuming") and not current.progress else None
    if offered is None or isinstance(offered, PartialCheckpoint) or Path(offered.path, STATE_INDEX).exists():
        return
    from fleet.client.job import get_job

    job = get_job(current.link.greeting["job_id"])
    for each in reversed(job.checkpoints()):
        if each["job_id"] == job.id and STATE_INDEX in each["files"]:
            warnings.warn(f"the newest checkpoint has no training state, so this resumes {each['path']}", stacklevel=3)
            current.resume_from(Checkpoint(each["path"]))
            return


def is_replacement() -> bool:
    """Whether this rank replaces another, and has yet to get that one's state."""
    current = session.current()
    return bool(current and current.link.set_up.is_alone and not current.link.set_up.is_over)
