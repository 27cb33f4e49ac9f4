"""The file that Fleet adds for each rank to a Lightning checkpoint, as version 1 stored it."""

import zipfile
from pathlib import Path

import torch

from fleet.train.lightning.rank_state import RankState
from fleet.train.torch import rng


def test_a_version_1_rank_file_restores_the_random_streams():
    with zipfile.ZipFile(Path(__file__).parents[1] / "formats/v1/pickles.zip") as archive:
        archive.extract("lightning/fleet_rank0.pt")
    rank_state = RankState.read(Path("lightning"), 0)
    rng.restore(rank_state.streams, torch.device("cpu"))
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(0)))
    assert (rank_state.fit, rank_state.world_size) == (1, 1)
