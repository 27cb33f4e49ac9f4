"""A rank's position in its job: its rank numbers and the world's size."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainContext:
    """Outside a session, ranks are 0 and sizes are 1."""

    _world_rank: int = 0
    _world_size: int = 1
    _local_rank: int = 0
    _local_world_size: int = 1
    _node_rank: int = 0
    _name: str = ""

    def get_world_rank(self) -> int:
        return self._world_rank

    def get_world_size(self) -> int:
        return self._world_size

    def get_local_rank(self) -> int:
        return self._local_rank

    def get_local_world_size(self) -> int:
        return self._local_world_size

    def get_node_rank(self) -> int:
        return self._node_rank

    def get_experiment_name(self) -> str:
        """The run's name, or the job's id if it has none."""
        return self._name
