"""Saves a model a few times, in the way that each library offers."""

import hashlib
import importlib
import os
import tempfile
import time

import torch
import torch.distributed as dist
from common import CONFIG, FOLDER, RANK, note, process_group, train_module

TENSORS = 16


def save(model: torch.nn.Module, folder: str) -> object:
    train = train_module()
    if CONFIG["library"] == "fleet":
        return importlib.import_module("fleet.train.torch").save_state({}, model=model)
    if RANK == 0:
        torch.save(model.state_dict(), os.path.join(folder, "model.pt"))
    return train and train.report({}, train.Checkpoint.from_directory(folder) if RANK == 0 else None)


def main() -> None:
    with process_group():
        torch.manual_seed(0)
        model = torch.nn.ParameterList(torch.rand(CONFIG["mebibytes"] * 2**18 // TENSORS) for _ in range(TENSORS))
        for number in range(CONFIG["saves"]):
            model[0].data += 1
            with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
                dist.barrier()
                began = time.monotonic()
                save(model, folder)
                note("saved", number=number, began=began)
                dist.barrier()
            if RANK == 0:
                # Nothing that has been saved may depend on the tensors any more.
                digest = hashlib.sha256(b"".join(tensor.detach().numpy().tobytes() for tensor in model)).hexdigest()
                note("weights", number=number, digest=digest)
            model[1].data += 1
            while not (FOLDER / f"go{number}").exists():
                time.sleep(0.05)


if __name__ == "__main__":
    main()
