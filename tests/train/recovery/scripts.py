"""Small programs that are put together from parts, and run with a kill and without."""

import textwrap

from tests.harness import log_of, reported, start
from tests.train.recovery import helpers

OPENING = """
    import contextlib, copy, itertools, random
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
    from fleet.train.torch import Recoverable, prepare_data_loader, prepare_model

    def fault(step):
        marker = Path(os.environ["GATES"], os.environ["FLEET_JOB_ID"])
        if f"{RANK}@{step}" == os.getenv("FAULT") and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def network():
        return nn.Sequential(nn.Linear(8, 150), nn.Dropout(0.2), nn.Linear(150, 150), nn.Linear(150, 8))

    def step(inputs):
        optimizer.zero_grad()
        (loss := (model(inputs) - inputs).square().mean()).backward()
        optimizer.step()
        fault(training.step)
        return loss

    def batch(number):
        return torch.randn(4, 8, generator=torch.Generator().manual_seed(10 * number + RANK))

    def end(*modules):
        train.report({"weights": [each.double().sum().item() for m in modules for each in m.state_dict().values()]})

    dist.init_process_group("gloo")
    data = TensorDataset(torch.randn(36, 8, generator=torch.Generator().manual_seed(0)))
    torch.manual_seed(RANK)
    model = prepare_model(network())
    optimizer = torch.optim.Adam(model.parameters())
"""
PLAIN_LOOP = """
    training = Recoverable(model=model, optimizer=optimizer)
    while training.step < 10:
        loss = training.run(step, batch(training.step))
        (training.save if training.step == 4 else train.report)({"loss": loss})
    end(model)
"""


def source(*parts):
    return "".join(textwrap.dedent(part) + "\n" for part in (OPENING, *parts))


def calm_and_killed(text, fault, workers=3):
    options = {"workers": workers, "placement": "SPREAD", "cpus_per_worker": 0.5}
    calm, killed = start(text, **options), start(text, **options, max_failures=1, env={"FAULT": fault})
    for job in (calm, killed):
        helpers.finish(job)
    for rank in range(workers):
        assert reported(killed, rank) == reported(calm, rank), log_of(killed)
    assert killed.status()["failures"] == 1
    return killed


def assert_live(job):
    assert (len(job.status()["attempts"]), len(helpers.replacements(job))) == (1, 1), log_of(job)


def assert_restarted(job, reason):
    assert len(job.status()["attempts"]) == 2, log_of(job)
    (line,) = (line for line in job.logs() if "cannot go on by replacing ranks" in line)
    assert reason in line
