"""DeepSpeedTrial and DetCallback. These need requirements-integrations.txt."""

import fleet
from tests.compat.determined.experiments import LAYER, results, submit
from tests.compat.determined.test_core import ASHA
from tests.harness import Gate, log_of, until
from tests.launch.trials import finished

DATA = """
import torch

inputs = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))
targets = inputs.sum(1, keepdim=True).sin()

def network():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))

def die_once(step):
    if (step, ATTEMPT, RANK) == (4, 1, 1) and is_open("faults"):
        wait_for("kill")
        os.kill(os.getpid(), signal.SIGKILL)
"""
DEEPSPEED = """
import deepspeed
from determined.pytorch import DataLoader
from determined.pytorch.deepspeed import DeepSpeedTrial, overwrite_deepspeed_config

deepspeed.ops.__compatible_ops__ = {}  # Or it would compile an all-reduce over shared memory.

class Trial(DeepSpeedTrial):
    def __init__(self, context):
        self.context, model = context, network()
        base = {"train_batch_size": 8, "gradient_accumulation_steps": 2}
        config = overwrite_deepspeed_config(base, {"zero_optimization": {"stage": 1, "reduce_bucket_size": 1000}})
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        self.engine = context.wrap_model_engine(engine)

    def build_training_data_loader(self):
        return DataLoader(list(zip(inputs, targets)), self.context.train_micro_batch_size_per_gpu, shuffle=True)

    def build_validation_data_loader(self):
        return DataLoader(list(zip(inputs, targets)), 5)

    def evaluate_batch(self, dataloader_iter, batch_idx):
        given, wanted = next(dataloader_iter)
        return {"loss": (self.engine(given) - wanted).square().mean()}

    def train_batch(self, dataloader_iter, epoch_idx, batch_idx):
        die_once(batch_idx)
        self.engine.backward(loss := self.evaluate_batch(dataloader_iter, batch_idx)["loss"])
        self.engine.step()
        return loss
"""
PIPELINE = """
class Pipeline(Trial):
    def __init__(self, context):
        self.context, layers = context, list(network())
        model = deepspeed.PipelineModule(layers, 2, loss_fn=torch.nn.functional.mse_loss, partition_method="uniform")
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        config = {"train_batch_size": 10, "gradient_accumulation_steps": 2}
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        self.engine = context.wrap_model_engine(engine)

    def train_batch(self, dataloader_iter, epoch_idx, batch_idx):
        return self.engine.train_batch(dataloader_iter)

    def evaluate_batch(self, dataloader_iter, batch_idx):
        return {"loss": self.engine.eval_batch(dataloader_iter)}
"""
TRANSFORMERS = """
import transformers
from determined.transformers import DetCallback

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = network()

    def forward(self, given, labels):
        if self.training:
            die_once(trainer.state.global_step)
        return {"loss": (self.network(given) - labels).square().mean() + info.trial.hparams.get("offset", 0)}

info, rows = det.get_cluster_info(), [{"given": given, "labels": wanted} for given, wanted in zip(inputs, targets)]
transformers.set_seed(0)
args = transformers.TrainingArguments(
    "out", max_steps=6, per_device_train_batch_size=2, learning_rate=0.01, logging_steps=1, use_cpu=True, report_to=[],
    eval_strategy="steps", eval_steps=3, save_steps=info.user_data["save_steps"], disable_tqdm=True,
)
with det.core.init(distributed=det.core.DistributedContext.from_torch_distributed()) as core:
    callback = DetCallback(core, args, user_data={"note": 1})
    trainer = transformers.Trainer(Model(), args, train_dataset=rows, eval_dataset=rows, callbacks=[callback])
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    print("finished")
"""


def plain_and_killed(*arguments, **options):
    plain = finished(submit(*arguments, **options))
    Gate.open("faults")
    killed = submit(*arguments, **options, max_restarts=1)
    until(killed.checkpoints, "a checkpoint", 300)
    Gate.open("kill")
    assert len(finished(killed).status()["attempts"]) == 2
    assert killed.status()["warnings"] == []
    return plain, killed


def test_a_deepspeed_trial_resumes_exactly(cluster):
    entrypoint = "python3 -m determined.launch.deepspeed --trial program:Trial"
    options = {"scheduling_unit": 1, "min_checkpoint_period": {"batches": 3}}
    plain, killed = plain_and_killed(DATA + DEEPSPEED, entrypoint, 2, {"max_length": 6}, **options)
    assert results(killed) == results(plain)
    assert results(plain)[-1].keys() >= {"loss", "train/loss", "batches"}
    assert {"det_state_dict_rank1.pth", "model0/mp_rank_00_model_states.pt"} <= set(plain.checkpoints()[-1]["files"])


def test_a_pipeline_takes_all_of_a_batchs_micro_batches_in_one_call(cluster):
    entrypoint = "python3 -m determined.launch.deepspeed --trial program:Pipeline"
    job = finished(submit(DATA + DEEPSPEED + PIPELINE, entrypoint, 2, {"max_length": {"epochs": 2}}))
    assert results(job)[-1].items() >= {"batches": 4, "records": 40}.items()
    assert job.checkpoints()[-1]["ranks"] == [0, 1]


def test_det_callback_resumes_exactly(cluster):
    arguments = (DATA + TRANSFORMERS, LAYER + "python3 program.py", 2, {"metric": "eval_loss"})
    jobs = plain_and_killed(*arguments, data={"save_steps": 3})
    plain, killed = (
        [(row["step"], row.get("train/loss"), row.get("eval_loss")) for row in results(job)] for job in jobs
    )
    assert killed == plain
    assert plain[-1][0] == 6
    assert "checkpoint-6/my_data.json" in jobs[1].checkpoints()[-1]["files"]


def test_asha_stops_a_trainer_which_saves_first(cluster):
    searcher = {**ASHA, "metric": "eval_loss", "time_metric": "batches", "max_time": 6}
    space = {"space": {"offset": {"grid_search": [0, 100]}}, "num_samples": 1}
    sweep = finished(submit(DATA + TRANSFORMERS, searcher=searcher, data={"save_steps": 100}, sweep=space))
    trials = [fleet.get_job(trial["job"]) for trial in sweep.trials()]
    assert [trial.checkpoints()[-1]["metrics"]["batches"] for trial in trials] == [6, 3]
    assert ["] finished" in log_of(trial) for trial in trials] == [True, False]
