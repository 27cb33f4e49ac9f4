"""torchdata's loader, as one of a `Recoverable`'s names."""

import pytest

from tests.train.recovery.scripts import assert_live, calm_and_killed, source

LOOP = """
    from torchdata.stateful_dataloader import StatefulDataLoader

    sampler = DistributedSampler(data, shuffle=SHUFFLES)
    loader = StatefulDataLoader(data, 3, sampler=sampler, generator=torch.Generator())
    training = Recoverable(model=model, optimizer=optimizer, loader=loader)
    for epoch in range(training.step // len(loader), 3):
        sampler.set_epoch(epoch)
        for (inputs,) in loader:
            train.report({"epoch": epoch, "loss": training.run(step, inputs)})
    end(model)
"""


@pytest.mark.parametrize(("shuffles", "step"), [(False, 7), (True, 6), (True, 7), (True, 9)])
def test_a_replacement_comes_to_its_predecessors_batch_on_either_side_of_an_epochs_end(cluster, shuffles, step):
    assert_live(calm_and_killed(source(f"SHUFFLES = {shuffles}", LOOP), f"1@{step}", workers=2))
