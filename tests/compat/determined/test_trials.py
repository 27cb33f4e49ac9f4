"""Trial classes under Determined's names."""

import json

import pytest
import torch

from tests.compat.determined.experiments import outside_a_job, results, submit
from tests.harness import Gate, log_of, until
from tests.launch.trials import BASE, finished

TRIAL = BASE.replace("from fleet.launch import pytorch", "from determined import pytorch")
SETTINGS = {"hyperparameters": {"global_batch_size": 4}, "searcher": {"max_length": 9}, "scheduling_unit": 1}
BY_HAND = """
from determined.pytorch import samplers

class Trial(Base):
    def build_training_data_loader(self):
        context, data = self.context, records(12)
        context.experimental.disable_dataset_reproducibility_checks()
        order = samplers.ReproducibleShuffleSampler(torch.utils.data.SequentialSampler(data), context.get_trial_seed())
        order = samplers.DistributedSampler(samplers.RepeatSampler(order), context.distributed.size, RANK)
        batches = torch.utils.data.BatchSampler(order, context.get_per_slot_batch_size(), False)
        if context.get_data_config()["skips"]:
            batches = samplers.SkipBatchSampler(batches, context.get_initial_batch())
        return torch.utils.data.DataLoader(data, batch_sampler=batches)

    def train_batch(self, batch, epoch_idx, batch_idx):
        if (batch_idx, ATTEMPT, RANK) == (5, 1, 1) and is_open("faults"):
            wait_for("kill")
            os.kill(os.getpid(), signal.SIGKILL)
        print("trained", batch_idx, sorted(sum(self.context.distributed.allgather(batch[2].tolist()), [])))
        return super().train_batch(batch, epoch_idx, batch_idx)
"""


def trained(job):
    lines = [line.partition("trained ")[2].split(" ", 1) for line in job.logs(rank=0) if "trained " in line]
    return {int(batch): json.loads(records) for batch, records in lines}


def test_a_loader_that_is_built_from_the_samplers_resumes_exactly(cluster):
    options = {**SETTINGS, "min_checkpoint_period": {"batches": 4}, "max_restarts": 1}
    plain = finished(submit(TRIAL + BY_HAND, "program:Trial", 2, data={"skips": True}, **options))
    batches = trained(plain)
    assert sorted(batches[0] + batches[1] + batches[2]) == list(range(12)) != batches[3] + batches[4] + batches[5]
    Gate.open("faults")
    for skips in (True, False):
        (Gate.folder() / "kill").unlink(missing_ok=True)
        job = submit(TRIAL + BY_HAND, "program:Trial", 2, data={"skips": skips}, **options)
        until(job.checkpoints, "a checkpoint")
        Gate.open("kill")
        assert "resuming at 4" in log_of(finished(job))
        assert trained(job) == batches
        assert results(job) == results(plain)


def test_a_trainer_script_takes_its_latest_checkpoint_by_uuid_and_is_loaded_through_the_client(cluster):
    source = """
class Hook(pytorch.PyTorchCallback):
    def on_checkpoint_end(self, folder):
        Path(folder, "added").write_text("by the hook")

    def on_checkpoint_upload_end(self, uuid):
        print("uploaded", uuid)

class Trial(Base):
    def build_callbacks(self):
        return {"hook": Hook()}

    def train_batch(self, batch, epoch_idx, batch_idx):
        assert self.context.get_trial_id() == det.get_cluster_info().trial.trial_id
        if (batch_idx, ATTEMPT) == (3, 1):
            wait_for("kill")
            os.kill(os.getpid(), signal.SIGKILL)
        return super().train_batch(batch, epoch_idx, batch_idx)

if __name__ == "__main__":
    print("offered", latest := det.get_cluster_info().latest_checkpoint)
    with pytorch.init() as context:
        trainer = pytorch.Trainer(Trial(context), context)
        trainer.fit(max_length=pytorch.Batch(4), checkpoint_period=pytorch.Batch(2), latest_checkpoint=latest)
"""
    job = submit(TRIAL + source, hyperparameters={"global_batch_size": 4}, max_restarts=1)
    uuid = until(job.checkpoints, "a checkpoint")[0]["path"].rpartition("/")[2]
    Gate.open("kill")
    log = log_of(finished(job))
    assert all(text in log for text in (f"uploaded {uuid}", f"offered {uuid}", "resuming at 2"))
    client = """
    import sys
    from determined import pytorch
    from determined.experimental import client
    path = client.get_experiment(sys.argv[1]).top_checkpoint().download()
    trial = pytorch.load_trial_from_checkpoint_path(path, torch_load_kwargs={"map_location": "cpu"})
    loss = trial.loss(trial.build_validation_data_loader().dataset.tensors)
    print(open(path + "/added").read(), loss.item(), sep="|")
    """
    added, loss = outside_a_job(client, job.id).split("|")
    assert (added, float(loss)) == ("by the hook", pytest.approx(results(job)[-1]["loss"]))


def test_a_checkpoint_in_determineds_format_starts_a_trial_and_loads_outside_one(cluster, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.0, momentum=0.9)
    (folder := tmp_path / "theirs" / "code").mkdir(parents=True)
    (folder / "model_def.py").write_text(TRIAL)
    weights = {f"module.{name}": value for name, value in model.state_dict().items()}
    state = {"models_state_dict": [weights], "optimizers_state_dict": [optimizer.state_dict()], "callbacks": {}}
    torch.save(state, folder.parent / "state_dict.pth")
    index = {"trial_cls_spec": "model_def:Base", "experiment_config": {}, "hparams": {}, "trial_type": "PyTorchTrial"}
    (folder.parent / "load_data.json").write_text(json.dumps(index))
    job = finished(submit(TRIAL, "program:Base", 2, start_from=str(folder.parent), **SETTINGS))
    script = """
    import sys
    from determined import pytorch
    print(pytorch.load_trial_from_checkpoint_path(sys.argv[1]).model[0].bias.sum().item())
    """
    # The saved optimizer's rate is 0, so the job ends with the weights that it was given.
    for path in (str(folder.parent), job.checkpoint().path):
        assert float(outside_a_job(script, path)) == model[0].bias.sum().item()


def test_invalid_hyperparameters_end_a_trial_without_failing_it(cluster):
    source = "class Trial(Base):\n    def __init__(self, context):\n        raise det.InvalidHP('too wide')"
    assert "invalid hyperparameters: too wide" in log_of(finished(submit(TRIAL + source, "program:Trial", **SETTINGS)))


def test_a_trial_that_calls_horovod_reduces_over_its_ranks(cluster):
    source = """
from determined.horovod import hvd

class Trial(Base):
    def train_batch(self, batch, epoch_idx, batch_idx):
        own = torch.tensor([1.0 + hvd.rank()], requires_grad=True)
        mean, total = hvd.allreduce(own, name="count"), hvd.allreduce(own, op=hvd.Sum)
        total.backward()
        print("reduced", hvd.size(), mean.item(), total.item(), own.grad.item(), own.item() - RANK)
        return super().train_batch(batch, epoch_idx, batch_idx)
"""
    job = finished(submit(TRIAL + source, "program:Trial", 2, **{**SETTINGS, "searcher": {"max_length": 1}}))
    assert log_of(job).count("reduced 2 1.5 3.0 2.0 1.0") == 2
