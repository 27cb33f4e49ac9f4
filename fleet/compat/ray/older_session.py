"""`ray.air.session`, which had a function for each of the context's methods."""

from collections.abc import Callable
from typing import Any

from fleet.compat.ray import older_checkpoints  # noqa: F401
from fleet.compat.ray.for_train import get_context, report
from fleet.train import get_checkpoint, get_dataset_shard

_OF_CONTEXT = (
    "get_experiment_name", "get_local_rank", "get_local_world_size", "get_node_rank", "get_trial_dir", "get_trial_id",
    "get_trial_name", "get_trial_resources", "get_world_rank", "get_world_size",
)  # fmt: skip

__all__ = ["get_checkpoint", "get_dataset_shard", "report"]
__all__ += _OF_CONTEXT


def _of_context(name: str) -> Callable[[], Any]:
    return lambda: getattr(get_context(), name)()


globals().update({name: _of_context(name) for name in _OF_CONTEXT})
