"""Two ranks that train with DDP, save at every step, and go on until they are told to end."""

from tests.harness import Gate, log_of, reported, script, until
from tests.harness.jobs import PRELUDE

SOURCE = """
import torch, torch.distributed as dist

assert "SLURM_PROCID" not in os.environ and "SLURM_NTASKS" not in os.environ
dist.init_process_group("gloo")
model = torch.nn.Linear(1, 1, bias=False)
step, weight = json.loads(load("state", "[0, 0]"))
model.weight.data.fill_(weight)
parallel, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), lr=1)
ending = torch.zeros(1)
while not ending:
    optimizer.zero_grad()
    (-parallel(torch.tensor([2.0 * RANK]))).sum().backward()  # Between them, the ranks add 1 to the weight.
    optimizer.step()
    step += 1
    state = json.dumps([step, model.weight.item()])
    save({"step": step, "weight": model.weight.item()}, {"state": state})
    if train.should_checkpoint_and_stop():
        break
    time.sleep(0.3)
    ending += is_open("end")
    dist.all_reduce(ending)
"""


def write(monkeypatch):
    monkeypatch.setenv("GATES", str(Gate.folder()))
    return script(PRELUDE + SOURCE)


def commits_in(job, number):
    """Wait for a checkpoint from that attempt or a later one, and return the attempt."""

    def has_committed():
        assert job.status()["finished_at"] is None, log_of(job)
        rows = [row for row in job.metrics() if row["attempt"] >= number and row["rank"] == 0]
        return len(rows) > 3 and job.checkpoints()

    until(has_committed, f"attempt {number} to train", 180)
    return job.status()["attempts"][-1]


def ends_as_if_undisturbed(job):
    Gate.open("end")
    assert job.wait(180) == "succeeded", log_of(job)
    rows = reported(job)
    assert rows == [{"step": step, "weight": step} for step in range(1, len(rows) + 1)]
    assert "resuming from checkpoint" in log_of(job)
