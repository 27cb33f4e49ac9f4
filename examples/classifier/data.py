"""CIFAR-10 from a folder, or else the digits that come with scikit-learn."""

import pickle
from pathlib import Path

import numpy
import torch
from torch.utils.data import TensorDataset


def load(folder: str | None) -> tuple[TensorDataset, TensorDataset]:
    """The training and the validation set: images as bytes, channels first, and their labels."""
    if folder:
        return _cifar(Path(folder).expanduser(), "data_batch_*"), _cifar(Path(folder).expanduser(), "test_batch*")
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, labels = torch.tensor(digits.images * 15, dtype=torch.uint8).unsqueeze(1), torch.tensor(digits.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    return TensorDataset(images[~held_out], labels[~held_out]), TensorDataset(images[held_out], labels[held_out])


def _cifar(folder: Path, pattern: str) -> TensorDataset:
    """Either of the two downloads, unpacked anywhere under the folder."""
    found = sorted(folder.rglob(pattern))
    if not found:
        raise FileNotFoundError(
            f"there is no {pattern} under {folder}; unpack CIFAR-10's Python or binary version there"
        )
    rows = numpy.concatenate([_rows(path) for path in found if path.parent == found[0].parent])
    return TensorDataset(torch.tensor(rows[:, 1:]).reshape(-1, 3, 32, 32), torch.tensor(rows[:, 0]).long())


def _rows(path: Path) -> numpy.ndarray:
    """A label, and then 3,072 values."""
    if path.suffix == ".bin":
        return numpy.fromfile(path, numpy.uint8).reshape(-1, 3073)
    batch = pickle.loads(path.read_bytes(), encoding="bytes")
    return numpy.column_stack([batch[b"labels"], batch[b"data"]]).astype(numpy.uint8)
