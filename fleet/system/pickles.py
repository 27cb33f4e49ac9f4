"""Loading pickles, including those in which an earlier release named code that has since moved.

Every pickle is loaded through this module. For `torch.load`, pass it as `pickle_module`.
A pickled tensor whose GPU this process lacks is loaded on the CPU.
"""

import importlib
import io
import pickle
from types import ModuleType
from typing import IO, Any

MOVED = {
    "fleet.data.iterator:Seat": "fleet.data.iterator:RankInfo",
    "fleet.data.position:Deal": "fleet.data.position:Assignment",
    "fleet.launch.documents:Bare": "fleet.launch.documents:Unquoted",
    "fleet.launch.sweeps:NeedsSuccess": "fleet.tune.callback:Callback",
    "fleet.store.s3": "fleet.store.objects.s3",
    "fleet.store.storage": "fleet.store.objects.storage",
    "fleet.store.storage:Folder": "fleet.store.objects.folder:Folder",
    "fleet.store.storage:Stat": "fleet.store.objects.listing:Stat",
    "fleet.store.storage:Stray": "fleet.store.objects.listing:Leftover",
    "fleet.train.torch.loader:_blank": "fleet.train.torch.loader:_new_prepared",
    "fleet.train.torch.order:Order": "fleet.train.torch.sampling:EpochSampler",
    "fleet.train.torch.order:Place": "fleet.train.torch.sampling:Position",
    "fleet.train.torch.order:Share": "fleet.train.torch.sampling:RankSampler",
    "fleet.train.torch.passes:Passes": "fleet.train.torch.epochs:EpochRunner",
    "fleet.train.torch.uneven:Agreement": "fleet.train.torch.stop_together:StopTogether",
    "fleet.tune.definition": "fleet.tune.engine.definition",
    "fleet.tune.definition:Advisers": "fleet.tune.engine.definition:Algorithms",
    "fleet.tune.hearing": "fleet.tune.engine.row_handlers",
    "fleet.tune.memory:Memory": "fleet.tune.engine.state:SweepState",
    "fleet.tune.packaging": "fleet.tune.runtime.packaging",
    "fleet.tune.params": "fleet.tune.engine.params",
    "fleet.tune.params:Objects": "fleet.tune.engine.params:SpaceObjects",
    "fleet.tune.policy": "fleet.tune.engine.policy",
    "fleet.tune.roster": "fleet.tune.engine.trial_set",
    "fleet.tune.roster:Roster": "fleet.tune.engine.trial_set:TrialSet",
    "fleet.tune.runner": "fleet.tune.runtime.trial_runner",
    "fleet.tune.snapshots": "fleet.tune.runtime.snapshots",
    "fleet.tune.workload": "fleet.tune.engine.trial_spec",
    "fleet.tune.workload:Shape": "fleet.tune.engine.trial_spec:TrialResources",
}
"""A released module, or `module:name` in one, and where it is now. An entry for a name wins over its module's."""

RENAMED_ATTRIBUTES = {
    "Definition": {"advisers": "algorithms", "shape": "resources"},
    "Snapshot": {"memory": "state"},
    "SweepState": {"advisers": "algorithms", "roster": "trial_set", "untaught": "searcher_lacks_history"},
    "TrialResources": {"resources": "from_config"},
    "TrialSet": {"_asked": "_requests"},
}
"""For each subclass of `RenamedAttributes`: its attributes' released names, and their present ones."""


class RenamedAttributes:
    def __setstate__(self, state: dict[str, Any]) -> None:
        renamed = RENAMED_ATTRIBUTES[type(self).__name__]
        vars(self).update({renamed.get(name, name): value for name, value in state.items()})


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # cloudpickle stores a module that a lambda refers to as a call of this function.
        if name == "subimport" and module.partition(".")[0] == "cloudpickle":
            return _import_module
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return _load_storage
        outer, dot, inner = name.partition(".")
        module, _, outer = MOVED.get(f"{module}:{outer}", f"{MOVED.get(module, module)}:{outer}").partition(":")
        return super().find_class(module, outer + dot + inner)


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()


def loads(data: bytes) -> Any:
    return load(io.BytesIO(data))


def _import_module(name: str) -> ModuleType:
    return importlib.import_module(MOVED.get(name, name))


def _load_storage(data: bytes) -> Any:
    import torch

    def place(on_cpu: Any, location: str) -> Any:
        """Returning None leaves it to torch, which restores the device."""
        kind, _, index = location.partition(":")
        lacking = kind == "cuda" and not (torch.cuda.is_available() and int(index or 0) < torch.cuda.device_count())
        return on_cpu if lacking else None

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)
