"""A Transformers Trainer that runs until told to stop, saves every few steps, and resumes from its last save."""

import hashlib
import os

import torch
import torch.distributed as dist
import transformers
from common import CONFIG, FOLDER, RANK, note, should_stop
from transformers.trainer_utils import get_last_checkpoint

ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1


def digest(model: torch.nn.Module) -> str:
    return hashlib.sha256(model.transformer.ln_f.weight.detach().numpy().tobytes()).hexdigest()


class Journal(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        note("started", attempt=ATTEMPT, pid=os.getpid(), step=state.global_step, digest=digest(model))

    def on_step_end(self, args, state, control, model, **_):
        if RANK == 0:
            note("step", attempt=ATTEMPT, step=state.global_step)
        stopping = torch.tensor(should_stop(), dtype=torch.uint8)
        dist.broadcast(stopping, 0)
        control.should_training_stop = bool(stopping)

    def on_save(self, args, state, control, model, **_):
        dist.barrier()
        if RANK == 0:
            note("saving", step=state.global_step, digest=digest(model))


transformers.set_seed(0)
config = transformers.GPT2Config(vocab_size=4096, n_positions=32, n_embd=128, n_layer=4, n_head=4)
output, callbacks = str(FOLDER / "out"), [Journal()]
if CONFIG["library"]:
    from fleet.train.huggingface.transformers import FleetTrainReportCallback

    callbacks.append(FleetTrainReportCallback())
arguments = transformers.TrainingArguments(
    output, max_steps=10**6, per_device_train_batch_size=4, save_steps=20, use_cpu=True, disable_tqdm=True
)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(config.vocab_size, (1024, config.n_positions))]
trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows, callbacks=callbacks)
os.makedirs(output, exist_ok=True)
trainer.train(None if CONFIG["library"] else get_last_checkpoint(output))
