"""A replacement runs the code between steps too. Whatever that code does, no wrong result comes of it."""

import pytest

from tests.harness import log_of, reported, run
from tests.train.recovery.scripts import assert_live, assert_restarted, calm_and_killed, source

EVALUATE = """
    @torch.no_grad()
    def evaluate(number):
        dist.all_reduce(total := model.module.eval()(batch(number)).sum())
        model.train()
        return total.item()
"""
LIVE = {
    "calls before the loop and at its top": """
        training = Recoverable(model=model, optimizer=optimizer)
        first = training.call(evaluate, 99)
        while training.step < 10:
            scores = [training.call(evaluate, each) for each in (97, 98)] if training.step % 5 == 0 else None
            if scores:
                training.save({"scores": scores})
            loss = training.run(step, batch(training.step))
            train.report({"loss": loss, "first": first, "scores": scores})
            if training.step % 5 == 0:
                train.report({"after": training.call(evaluate, 96)})
        end(model)
    """,
    "a prepared loader's batches with noise from the global stream, and a scheduler": """
        loader = prepare_data_loader(DataLoader(data, 4, shuffle=True))
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        training = Recoverable(model=model, optimizer=optimizer, decay=decay)
        while training.step < 10:
            for (inputs,) in loader:
                train.report({"loss": training.run(step, inputs + torch.randn(8))})
                decay.step()
        end(model)
    """,
    "batches from a named generator, which are made a step ahead": """
        import numpy
        dice = numpy.random.default_rng(RANK)
        training = Recoverable(model=model, optimizer=optimizer, dice=dice, ahead=batch(0))
        while training.step < 10:
            rows = dice.integers(0, 4, 4)
            loss = training.run(lambda inputs, rows: step(inputs[rows]), training.values["ahead"], rows)
            training.values["ahead"] = batch(training.step)
            train.report({"loss": loss})
        end(model)
    """,
    "a window and a meter that are used by their own names": """
        import collections

        class Meter:
            total = 0.0

        window, meter = collections.deque(maxlen=3), Meter()
        training = Recoverable(model=model, optimizer=optimizer, window=window, meter=meter)
        while training.step < 10:
            window.append(training.run(step, batch(training.step)).item())
            meter.total += window[-1]
            optimizer.zero_grad(set_to_none=False)
            train.report({"window": list(window), "total": meter.total})
        end(model)
    """,
    "calls through helpers": """
        def total(value):
            dist.all_reduce(value := torch.tensor(float(value)))
            return value.item()

        summed = torch.no_grad()(lambda value: (lambda: training.call(total, value))())
        training = Recoverable(model=model, optimizer=optimizer)
        first = summed(RANK + 1)
        while training.step < 10:
            train.report({"sum": summed(training.run(step, batch(training.step))), "first": first})
    """,
    "arguments that cannot be written": """
        training = Recoverable(model=model, optimizer=optimizer)
        while training.step < 10:
            inputs, ones = batch(training.step), torch.ones(8).expand(4, 8)
            train.report({"loss": training.run(lambda inputs, ones: step(inputs.add_(ones)), inputs, ones)})
    """,
}
TANGLED = """
    import dataclasses

    @dataclasses.dataclass(slots=True)
    class Control:
        decay: object
        weights: list
        average: list
        count: int = 0

    def step(inputs, plain=step):
        for average, weight in zip(control.average, control.weights):
            average.lerp_(weight.detach(), 0.1)
        return plain(inputs)

    decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    control = Control(decay, list(model.parameters()), [each.detach().clone() for each in model.parameters()])
    history, zeros = {"parts": ([], [])}, torch.zeros(8)
    losses = history["parts"][1]
    training = Recoverable(model=model, optimizer=optimizer, decay=decay, control=control, history=history, bias=zeros)
    while training.step < 10:
        losses.append(training.run(step, batch(training.step) + training.values["bias"]).item())
        training.values["bias"] = zeros if training.step == 8 else training.values["bias"] + 1
        control.count += 1
        control.decay.step()
        row = {"losses": history["parts"][1], "count": control.count, "average": control.average[0].sum()}
        (training.save if training.step == 4 else train.report)(row)
    end(model)
"""
RESTARTS = {
    "a loader that is not prepared, with a scheduler and noise": (
        "came to another batch",
        """
        loader = DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False), drop_last=True)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        training = Recoverable(model=model, optimizer=optimizer, decay=decay, losses=[])
        for epoch in range(training.step // 4, 3):
            for (inputs,) in loader:
                loss = training.run(lambda given: step(given["inputs"]), {"inputs": inputs + torch.randn(8)})
                training.values["losses"].append(loss.item())
                decay.step()
            training.save({"losses": training.values["losses"]})
        """,
    ),
    "passes that are cut short": (
        "in different passes",
        """
        loader = prepare_data_loader(DataLoader(data, 2, shuffle=True))
        training = Recoverable(model=model, optimizer=optimizer)
        for epoch in range(training.step // 4, 3):
            loader.sampler.set_epoch(epoch)
            for (inputs,) in itertools.islice(loader, 4):
                train.report({"loss": training.run(step, inputs)})
        """,
    ),
    "passes that are cut short, and followed by a call": (
        "have come to different calls",
        """
        loader = prepare_data_loader(DataLoader(data, 2, shuffle=True))
        training = Recoverable(model=model, optimizer=optimizer)
        for epoch in range(training.step // 4, 3):
            for (inputs,) in itertools.islice(loader, 4):
                training.run(step, inputs)
            train.report({"score": training.call(evaluate, 99)})
        """,
    ),
    "two steps with each batch": (
        "did not come to its predecessor's place",
        """
        loader = prepare_data_loader(DataLoader(data, 2, shuffle=True))
        training = Recoverable(model=model, optimizer=optimizer)
        for (inputs,) in loader:
            for _ in range(2):
                train.report({"loss": training.run(step, inputs)})
        """,
    ),
    "a cycle": (
        "itertools.cycle",
        """
        loader = prepare_data_loader(DataLoader(data, 2, shuffle=True))
        training = Recoverable(model=model, optimizer=optimizer)
        batches = itertools.cycle(loader)
        while training.step < 14:
            train.report({"loss": training.run(step, *next(batches))})
        """,
    ),
    "a table that is first written late": (
        "a tensor that had never changed",
        """
        def step(inputs, plain=step):
            table[100 + RANK] += training.step > 4
            return plain(inputs + table[100])

        training = Recoverable(model=model, optimizer=optimizer, table=(table := torch.zeros(20_000)))
        while training.step < 10:
            train.report({"loss": training.run(step, batch(training.step))})
        """,
    ),
    "a table that all ranks write alike at first": (
        "has begun to differ",
        """
        def step(inputs, plain=step):
            table[100 + RANK * (training.step > 4)] += 1
            return plain(inputs + table[100])

        training = Recoverable(model=model, optimizer=optimizer, table=(table := torch.zeros(20_000)))
        while training.step < 10:
            train.report({"loss": training.run(step, batch(training.step))})
        """,
    ),
    "a norm of the gradients after the step": (
        "reads gradients after a step",
        """
        training = Recoverable(model=model, optimizer=optimizer)
        while training.step < 10:
            training.run(step, batch(training.step))
            train.report({"norm": sum(each.grad.data.norm() for each in model.parameters())})
        """,
    ),
    "a file of its own at the top of the loop": (
        "takes a state_dict on its way",
        """
        training = Recoverable(model=model, optimizer=optimizer)
        while training.step < 10:
            if training.step == 5:
                torch.save(model.module.state_dict(), "weights.pt")
            train.report({"loss": training.run(step, batch(training.step))})
        """,
    ),
    "an optimizer that is not named": (
        "the ranks' weights differ",
        """
        training = Recoverable(model=model)
        while training.step < 10:
            train.report({"loss": training.run(step, batch(training.step))})
        """,
    ),
}


@pytest.mark.parametrize("name", LIVE)
def test_the_loop_recovers_live(cluster, name):
    assert_live(calm_and_killed(source(EVALUATE, LIVE[name]), "1@6", workers=2))


def test_values_keep_their_references_to_each_other_and_to_the_model(cluster):
    assert_live(calm_and_killed(source(TANGLED), "1@6", workers=2))
    assert_restarted(calm_and_killed(source("os.environ['FLEET_LIVE_RECOVERY'] = '0'", TANGLED), "1@6", 2), "=0")


def test_a_loop_that_draws_from_the_global_stream_recovers_in_the_middle_of_a_pass_too(cluster):
    (text,) = (text for name, text in LIVE.items() if "global stream" in name)
    assert_live(calm_and_killed(source(text), "1@8", workers=2))


@pytest.mark.parametrize("name", RESTARTS)
def test_a_loop_that_a_replacement_would_get_wrong_restarts(cluster, name):
    reason, text = RESTARTS[name]
    assert_restarted(calm_and_killed(source(EVALUATE, text, "end(model)"), "1@6", workers=2), reason)


@pytest.mark.parametrize("other", ["run(step, batch(0))", "save({})"])
def test_a_call_that_only_one_rank_makes_is_an_error_and_no_hang(cluster, other):
    text = f"""
        training = Recoverable(model=model, optimizer=optimizer)
        if RANK == 0:
            training.call(int)
        training.{other}
    """
    assert "all ranks must make the same calls" in run(source(text), "failed", workers=2).status()["error"]["message"]


def test_a_restart_passes_over_a_checkpoint_that_the_program_reported_itself(cluster):
    text = """
        SYNC = train.CheckpointUploadMode.SYNC
        training = Recoverable(model=model, optimizer=optimizer)
        while training.step < 10:
            training.run(step, batch(training.step))
            if training.step == 3:
                training.save(checkpoint_upload_mode=SYNC)
            if training.step == 5:
                (export := Path(f"export{RANK}")).mkdir(exist_ok=True)
                (export / str(RANK)).write_text("weights")
                train.report({}, train.Checkpoint.from_directory(export), checkpoint_upload_mode=SYNC)
        end(model)
    """
    calm = run(source(text), workers=2)
    killed = run(source(text), workers=2, max_failures=1, env={"FAULT": "1@6", "FLEET_LIVE_RECOVERY": "0"})
    assert "the newest checkpoint has no training state" in log_of(killed)
    assert reported(killed, 0)[-1] == reported(calm, 0)[-1]
