"""The Core API, for programs that have a training loop of their own."""

from fleet.compat.determined.core.checkpoint import CheckpointContext, DownloadMode
from fleet.compat.determined.core.context import Context, TensorboardMode, init
from fleet.compat.determined.core.distributed import DistributedContext, DummyDistributedContext
from fleet.compat.determined.core.preempt import PreemptContext, PreemptMode
from fleet.compat.determined.core.searcher import SearcherContext, SearcherMode, SearcherOperation, Unit
from fleet.compat.determined.core.train import EarlyExitReason, TrainContext

__all__ = [
    "CheckpointContext",
    "Context",
    "DistributedContext",
    "DownloadMode",
    "DummyDistributedContext",
    "EarlyExitReason",
    "PreemptContext",
    "PreemptMode",
    "SearcherContext",
    "SearcherMode",
    "SearcherOperation",
    "TensorboardMode",
    "TrainContext",
    "Unit",
    "init",
]
