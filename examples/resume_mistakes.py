"""A small training script for `fleet check-resume`. It resumes exactly, unless it is told to forget something.

fleet check-resume --workers 2 examples/resume_mistakes.py
fleet check-resume --workers 2 examples/resume_mistakes.py --forget optimizer
"""

import argparse

import torch
from torch.utils.data import DataLoader, TensorDataset

from fleet.train.torch import enable_reproducibility, load_state, prepare_data_loader, prepare_model, save_state

STEPS, SAVE_EVERY = 60, 10


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--forget", choices=["checkpoint", "optimizer", "random", "data"])
    forget = parser.parse_args().forget

    torch.distributed.init_process_group("gloo")
    enable_reproducibility(0)
    points = torch.randn(512, 8)
    loader = prepare_data_loader(DataLoader(TensorDataset(points, points.sum(1, keepdim=True)), 16, shuffle=True))
    model = prepare_model(torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    state = {"model": model, "optimizer": optimizer, "data": loader}
    restored = {name: part for name, part in state.items() if name != forget}
    step = 0 if forget == "checkpoint" else load_state(**restored, step=0, restore_rng=forget != "random")["step"]

    while step < STEPS:
        for inputs, targets in loader:
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % SAVE_EVERY == 0:
                save_state({"step": step, "loss": loss}, **state, step=step)
            if step == STEPS:
                break


if __name__ == "__main__":
    main()
