"""Search a digit classifier's hyperparameters with ASHA, then load the best trial's checkpoint and score it.

The data is the UCI handwritten digits, by E. Alpaydin and C. Kaynak, and comes with scikit-learn.
"""

import os
import tempfile

import torch

from fleet import tune
from fleet.tune.schedulers import ASHAScheduler

EPOCHS = 27
SPACE = {
    "width": tune.choice([16, 32, 64, 128, 256]),
    "batch_size": tune.choice([32, 64, 128]),
    "optimizer": {
        "lr": tune.loguniform(1e-4, 1),
        "momentum": tune.uniform(0, 0.95),
        "weight_decay": tune.loguniform(1e-6, 1e-1),
    },
}

Split = tuple[torch.Tensor, torch.Tensor]


def load_splits() -> list[Split]:
    """For training, for validation, and held out."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    return [(images[part], labels[part]) for part in order.split([1077, 360, 360])]


def make_model(width: int) -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10))


def accuracy(model: torch.nn.Module, split: Split) -> float:
    with torch.no_grad():
        return (model(split[0]).argmax(1) == split[1]).float().mean().item()


def train(config: dict, training: Split, validation: Split) -> None:
    torch.manual_seed(0)
    model = make_model(config["width"])
    optimizer = torch.optim.SGD(model.parameters(), **config["optimizer"])
    done = 0
    if checkpoint := tune.get_checkpoint():  # After a crash, or a pause.
        with checkpoint.as_directory() as folder:
            state = torch.load(os.path.join(folder, "state.pt"))
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["epoch"]

    images, labels = training
    for epoch in range(done + 1, EPOCHS + 1):
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch))
        for batch in order.split(config["batch_size"]):
            loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with tempfile.TemporaryDirectory() as folder:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
            torch.save(state, os.path.join(folder, "state.pt"))
            tune.report({"accuracy": accuracy(model, validation)}, checkpoint=tune.Checkpoint.from_directory(folder))


def main() -> None:
    training, validation, held_out = load_splits()
    results = tune.Tuner(
        tune.with_parameters(train, training=training, validation=validation),
        param_space=SPACE,
        tune_config=tune.TuneConfig(
            metric="accuracy",
            mode="max",
            num_samples=40,
            search_alg=tune.search.BasicVariantGenerator(random_state=0),
            scheduler=ASHAScheduler(max_t=EPOCHS, grace_period=3, reduction_factor=3),
        ),
        run_config=tune.RunConfig(name="tune-digits", checkpoint_config=tune.CheckpointConfig(num_to_keep=1)),
    ).fit()

    best = results.get_best_result()
    model = make_model(best.config["width"])
    with best.checkpoint.as_directory() as folder:
        model.load_state_dict(torch.load(os.path.join(folder, "state.pt"))["model"])
    epochs = sum(len(result.metrics_history) for result in results)
    print(f"best of {len(results)} trials, after {epochs} of {len(results) * EPOCHS} epochs: {best.config}")
    print(f"held-out accuracy: {accuracy(model, held_out):.1%}")


if __name__ == "__main__":
    main()
