"""Tensors are loaded with one copy wherever their archives allow it, and with the same result as torch's."""

import pytest
import torch
from torch.distributed.checkpoint.state_dict_saver import save

from fleet.model.errors import DamagedCheckpointError
from fleet.train.torch import shard_files, shards

BASE = torch.arange(2**19).reshape(512, 1024) % 97
SAVED = {str(kind): BASE.to(kind) for kind in (torch.float32, torch.bfloat16, torch.bool, torch.complex64)}
SAVED |= {"scalar": BASE[1, 1], "transposed": BASE.t()}


@pytest.fixture
def unpickled(monkeypatch):
    """The calls of `torch.load`."""
    calls, load = [], torch.load
    monkeypatch.setattr(torch, "load", lambda *args, **options: calls.append(args) or load(*args, **options))
    return calls


def fill(folder, targets):
    reader = shards.Reader(folder, torch.device("cpu"), 1, 1, None)
    reader.fill({key: {shards._KEY: key} for key in targets}, lambda key_path, _: targets[key_path[0]])
    for key, target in targets.items():
        assert torch.equal(target, SAVED[key].to(target.dtype)), key


def test_a_state_is_loaded_without_torch_load_into_tensors_of_any_layout(tmp_path, unpickled):
    shard_files.write(SAVED, tmp_path, None, is_alone=True)
    shard_files.envelope.cache_clear()
    targets = {key: torch.zeros_like(tensor) for key, tensor in SAVED.items()}
    flat = torch.ones(BASE.numel() + 2)
    targets |= {"torch.float32": flat[1:-1].view(BASE.shape), "torch.complex64": targets["torch.complex64"].conj()}
    versions = {key: tensor._version for key, tensor in targets.items()}
    fill(tmp_path, targets)
    assert (unpickled, flat[0], flat[-1]) == ([], 1, 1)
    assert all(tensor._version > versions[key] for key, tensor in targets.items())


def test_another_type_of_the_same_size_and_another_writers_archive_are_left_to_torch(tmp_path, unpickled):
    shard_files.write(SAVED, tmp_path, None, is_alone=True)
    fill(tmp_path, {"torch.bfloat16": torch.zeros(BASE.shape, dtype=torch.float16)})
    assert len(unpickled) == 1
    with shard_files.unwrapped_errors():
        save(SAVED, checkpoint_id=tmp_path / "torch", no_dist=True)
    fill(tmp_path / "torch", {key: torch.zeros(tensor.shape, dtype=tensor.dtype) for key, tensor in SAVED.items()})


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    shard_files.write({"transposed": BASE.t()}, tmp_path, None, is_alone=True)
    with (tmp_path / "__0_0.distcp").open("r+b") as file:
        file.truncate(100_000)
    with pytest.raises(DamagedCheckpointError, match="ends in the middle of a tensor"):
        fill(tmp_path, {"transposed": torch.zeros_like(BASE.t())})
