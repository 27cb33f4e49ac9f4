"""Train a classifier on the UCI handwritten digits with 2 ranks, then load its best checkpoint and score it.

The data is by E. Alpaydin and C. Kaynak, and comes with scikit-learn.
"""

import os
import tempfile

import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split

from fleet import train
from fleet.train.torch import TorchTrainer, enable_reproducibility, get_device, prepare_data_loader, prepare_model


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))


def accuracy(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    with torch.no_grad():
        return (model(images).argmax(1) == labels).float().mean().item()


def train_loop(config: dict) -> None:
    enable_reproducibility(0)
    network = make_model()
    model = prepare_model(network)
    loader = prepare_data_loader(DataLoader(TensorDataset(*config["train"]), batch_size=32, shuffle=True))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    validation = [tensor.to(get_device()) for tensor in config["validation"]]

    for epoch in range(1, config["epochs"] + 1):
        for images, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        metrics = {"epoch": epoch, "loss": loss, "accuracy": accuracy(network, *validation)}
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if train.get_context().get_world_rank() == 0:
                torch.save(network.state_dict(), os.path.join(folder, "model.pt"))
                checkpoint = train.Checkpoint.from_directory(folder)
            train.report(metrics, checkpoint)


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    parts = random_split(digits, [0.7, 0.1, 0.2], torch.Generator().manual_seed(0))
    training, validation, held_out = (digits[part.indices] for part in parts)

    result = TorchTrainer(
        train_loop,
        train_loop_config={"epochs": 60, "train": training, "validation": validation},
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(
            name="digits", checkpoint_config=train.CheckpointConfig(2, checkpoint_score_attribute="accuracy")
        ),
    ).fit()

    best, model = result.get_best_checkpoint("accuracy", "max"), make_model()
    with best.as_directory() as folder:
        model.load_state_dict(torch.load(os.path.join(folder, "model.pt"), map_location="cpu"))
    print(f"loaded {best.path}")
    print(f"held-out accuracy: {accuracy(model, *held_out):.1%} on {len(held_out[1])} images")


if __name__ == "__main__":
    main()
