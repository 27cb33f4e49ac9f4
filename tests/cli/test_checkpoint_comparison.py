"""How `fleet check-resume` compares the files of two checkpoints."""

import argparse
import hashlib
import json
import os
import pickle
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp

from fleet.admin.resume_check import checkpoint_comparison
from fleet.admin.resume_check.exemptions import Exemptions


def compare(write, ignore=()):
    """`write(folder, change)` makes a checkpoint. It is called with a change of 0, and then of 1."""
    sides = []
    for change in (0, 1):
        folder = Path(f"checkpoints/{change}").absolute()
        folder.mkdir(parents=True)
        write(folder, change)
        hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}
        files = [{"path": name, "key": name, "sha256": digest} for name, digest in hashes.items()]
        sides.append((os.getcwd(), {"id": str(change), "files": files}))
    findings = checkpoint_comparison.compare(*sides, Exemptions(ignore))
    return {name: difference.text for name, difference in findings.differences.items()}


def weights(change, dtype=torch.float32):
    return {"same": torch.tensor([float("nan"), 1]).to(dtype), "w": torch.tensor([[1, 2], [3, 4 + change]]).to(dtype)}


def save_safetensors(tensors, path):
    header, data = {}, b""
    for name, tensor in tensors.items():
        end = len(data) + tensor.nbytes
        header[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": [len(data), end]}
        data += tensor.numpy().tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def arrays(tensors):
    return {name: tensor.numpy() for name, tensor in tensors.items()}


WRITERS = {
    "a.pt": torch.save,
    "bfloat16.pt": lambda tensors, path: torch.save({name: each.bfloat16() for name, each in tensors.items()}, path),
    "arrays.pt": lambda tensors, path: torch.save(arrays(tensors), path),
    "a.safetensors": save_safetensors,
    "a.npz": lambda tensors, path: numpy.savez(path, **arrays(tensors)),
    "compressed.npz": lambda tensors, path: numpy.savez_compressed(path, **arrays(tensors)),
    "a.pkl": lambda tensors, path: path.write_bytes(pickle.dumps(arrays(tensors), 5)),
    "*.distcp": lambda tensors, path: dcp.save(tensors, checkpoint_id=path.parent, no_dist=True),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", WRITERS)
def test_the_tensor_that_differs_is_named_in_each_format(name):
    found = compare(lambda folder, change: WRITERS[name](weights(change), folder / name))
    assert found == {f"w in {name}": "differs in 1 of 4 elements, by up to 1"}


def test_a_tensor_is_compared_by_its_elements_and_not_by_its_storage():
    def write(folder, change):
        matrix = torch.arange(12.0).view(3, 4)
        torch.save({"view": matrix[1:].t() if change else matrix[1:].t().contiguous().clone()}, folder / "a.pt")

    assert compare(write) == {}


def test_a_whole_pickled_model_is_compared_without_running_what_the_file_names():
    class Marker:
        def __reduce__(self):
            return os.mkdir, ("made",)

    def write(folder, change):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.constant_(model.weight, change)
        torch.save({"model": model, "marker": Marker()}, folder / "a.pt")

    assert compare(write) == {"model._parameters.weight in a.pt": "is 1.0 instead of 0.0"}
    assert not Path("made").exists()


def test_other_and_damaged_files_are_compared_by_their_bytes():
    def write(folder, change):
        (folder / "state.bin").write_bytes(bytes([change]))
        (folder / "cut.pt").write_bytes(b"PK" + bytes([change]))
        (folder / "progress.json").write_text(json.dumps({"seen": [1, change]}))
        if not change:
            (folder / "ema.pt").touch()

    assert compare(write) == {
        "cut.pt": "has other bytes",
        "ema.pt": "is missing",
        "seen in progress.json": "is [1, 1] instead of [1, 0]",
        "state.bin": "has other bytes",
    }


def test_logs_settings_times_and_ignored_values_are_left_out_but_no_weight_is():
    def write(folder, change):
        (folder / "train.log").write_text(str(change))
        (folder / "args.json").write_text(str(change))
        state = {"args": argparse.Namespace(resume=change), "elapsed": change, "note": change, "time_loss": change}
        torch.save({**state, "time_embedding": torch.tensor(change)}, folder / "a.pt")

    assert list(compare(write, ignore=["no?e"])) == ["time_loss in a.pt", "time_embedding in a.pt"]
