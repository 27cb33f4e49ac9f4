"""Train on a shuffled Parquet file with 2 ranks, lose one in mid-epoch, and go on from the very next batch.

The data is the UCI handwritten digits, by E. Alpaydin and C. Kaynak, which comes with scikit-learn.
"""

import os
import signal
import tempfile

import pyarrow
import pyarrow.parquet
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits

from fleet import data, train
from fleet.train.torch import TorchTrainer, get_device, load_state, prepare_model, save_state

EPOCHS = 10


def train_loop(config: dict) -> None:
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    model = prepare_model(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    saved = load_state(model=model, optimizer=optimizer, epoch=0, step=0)
    step = saved["step"]

    for epoch in range(saved["epoch"], EPOCHS):
        for batch in train.get_dataset_shard("train").iter_torch_batches(batch_size=32):
            loss = torch.nn.functional.cross_entropy(model(batch["pixels"]), batch["digit"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % 20 == 0:
                save_state({"step": step, "loss": loss}, model=model, optimizer=optimizer, epoch=epoch, step=step)
            if step == config["kill_at"] and saved["step"] == 0 and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)

    # Every test row goes to one rank, so the ranks add up their counts.
    right_and_all = torch.zeros(2, device=get_device())
    with torch.no_grad():
        for batch in train.get_dataset_shard("test").iter_torch_batches():
            right_and_all[0] += (network(batch["pixels"]).argmax(1) == batch["digit"]).sum()
            right_and_all[1] += len(batch["digit"])
    dist.all_reduce(right_and_all)
    train.report({"step": step, "loss": loss, "accuracy": right_and_all[0] / right_and_all[1]})


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        images, labels = load_digits(return_X_y=True)
        pyarrow.parquet.write_table(
            pyarrow.table({"pixels": list(images), "digit": labels}), f"{folder}/digits.parquet"
        )
        digits = data.read_parquet(folder).map_batches(lambda b: {**b, "pixels": (b["pixels"] / 16).astype("float32")})
        training, test = digits.train_test_split(0.2, shuffle=True, seed=0)

        for label, kill_at in (("undisturbed", None), ("killed at step 50", 50)):
            result = TorchTrainer(
                train_loop,
                train_loop_config={"kill_at": kill_at},
                scaling_config=train.ScalingConfig(num_workers=2),
                run_config=train.RunConfig(failure_config=train.FailureConfig(max_failures=1)),
                datasets={"train": training, "test": test},
            ).fit()
            print(f"{label}: {result.metrics}")


if __name__ == "__main__":
    main()
