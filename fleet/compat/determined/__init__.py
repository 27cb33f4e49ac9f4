"""Determined's names, over Fleet. A job that is made from an experiment file imports this package as `determined`."""

from fleet.compat.determined import core, errors, util
from fleet.compat.determined.cluster_info import ClusterInfo, TrialInfo, get_cluster_info
from fleet.compat.determined.errors import InvalidHP
from fleet.compat.determined.util import import_from_path

__all__ = [
    "LOG_FORMAT",
    "ClusterInfo",
    "InvalidHP",
    "TrialInfo",
    "core",
    "errors",
    "get_cluster_info",
    "import_from_path",
    "util",
]

__version__ = "0.38.1"
"""The release of Determined whose interface this is."""

LOG_FORMAT = "%(levelname)s: [%(process)s] %(name)s: %(message)s"

_TENSORFLOW = "Fleet trains with PyTorch: port the model to a PyTorchTrial, or run it as a script on the Core API."
_MODELS = "Use `fleet models`, or fleet.client.models."
_ABSENT = {
    "determined": "See docs/migrating-determined.md for what there is.",
    "determined.keras": _TENSORFLOW,
    "determined.estimator": _TENSORFLOW,
    "determined.tensorflow": _TENSORFLOW,
    "determined.launch.tensorflow": _TENSORFLOW,
    "determined.horovod": "Trials run on DDP, so use torch.distributed or context.distributed.",
    "determined.searcher": "Write the search as a fleet.tune searcher or scheduler, in a job file's `sweep`.",
    "determined.lightning": "Use fleet.train.lightning.",
    "determined.pytorch.lightning": "Use fleet.train.lightning.",
    "determined.pytorch.dsat": "Sweep over DeepSpeed's settings with an experiment's hyperparameters.",
    "determined.pytorch.experimental": "For batch inference, use the Core API, or map_batches in fleet.data.",
    "determined.experimental.core_v2": "Fleet tracks only its own jobs: start the script with `fleet run`.",
    "determined.experimental.client": "For anything but experiments, trials and checkpoints, use Fleet's own SDK.",
    **{f"determined.experimental.client.{name}": _MODELS for name in ("create_model", "get_model", "list_models")},
    "determined.experimental.model": _MODELS,
    "determined.common": "There is no master to call. Use determined.experimental.client, or Fleet's own SDK.",
    "determined.cli": "Use the `fleet` command.",
}
