"""A rank's numbers, under Determined's names."""


class Place:
    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    """The number of this rank's node."""
    cross_size: int

    def get_rank(self) -> int:
        return self.rank

    def get_size(self) -> int:
        return self.size

    def get_local_rank(self) -> int:
        return self.local_rank

    def get_local_size(self) -> int:
        return self.local_size

    def get_cross_rank(self) -> int:
        return self.cross_rank

    def get_cross_size(self) -> int:
        return self.cross_size

    def get_num_agents(self) -> int:
        return self.cross_size
