# ruff: noqa: F811
"""Scripts that were written for `accelerate launch`."""

import pytest

from tests.integrations.frameworks import _nodes, finish, kill_at, logged, nodes, submit, weights  # noqa: F401

SCRIPT = """
    from accelerate import Accelerator
    from accelerate.utils import set_seed

    accelerator = Accelerator()
    set_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
    loader = torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=4)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
    state, done = os.path.expandvars("$FLEET_CHECKPOINT_DIR/epoch1"), 0
    partial = os.path.normpath(f"{state}/../../partial")
    if os.path.exists(state):
        accelerator.load_state(state)
        done = 1
    for epoch in range(done + 1, 4):
        at_step(epoch)
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
        if epoch == 1:
            accelerator.save_state(partial)
            accelerator.wait_for_everyone()
            if accelerator.is_main_process:
                os.rename(partial, state)
    train.log({"weights": digest(model), "batches": len(loader), "processes": accelerator.num_processes})
"""


@pytest.mark.parametrize("options", [{}, {"preload": ["accelerate"], "placement": "STRICT_SPREAD"}])
def test_the_ranks_train_one_model_on_shares_of_the_data(nodes, options):
    job = submit(SCRIPT, **options)
    assert weights(job)
    assert (logged(job, "processes"), logged(job, "batches")) == ([2], [2])


def test_a_killed_script_resumes_from_its_own_saved_state(nodes):
    job = submit(SCRIPT, [3], preload=["accelerate"], max_failures=1)
    kill_at(job, 3, checkpoints=1)
    assert weights(job) == weights(submit(SCRIPT, preload=["accelerate"]))
    assert logged(job, "did", attempt=2) == [2, 3]


@pytest.mark.parametrize(("options", "expected"), [({"workers": 1}, None), ({"env": {"ACCELERATE_USE_CPU": "0"}}, "0")])
def test_one_rank_is_left_alone_and_the_jobs_own_choice_stands(nodes, options, expected):
    source = "train.log({'value': [os.environ.get(f'ACCELERATE_{name}') for name in ('USE_CPU', 'TORCH_DEVICE')]})"
    assert logged(finish(submit(source, **options)), "value") == [[expected, None]]


def test_cpu_ranks_can_load_a_file_onto_their_accelerate_device(nodes):
    source = """
import accelerate, torch
torch.save(torch.ones(1), name := f"state{os.environ['RANK']}.pt")
train.log({"value": torch.load(name, map_location=accelerate.Accelerator().device).item()})
"""
    assert logged(finish(submit(source, preload=["accelerate"])), "value") == [1]
