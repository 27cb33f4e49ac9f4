"""Scripts for `fleet check-resume`, each with the faults that its arguments name, and a way to check one."""

import json

from tests.harness.cluster import cli, script

# It calls nothing of Fleet's unless it is told to report. It saves after every 4 steps, and an epoch has 6.
PLAIN = """
    import argparse, os, random, sys, time
    import torch

    parser = argparse.ArgumentParser()
    parser.add_argument("--resume")
    parser.add_argument("--steps", type=int, default=14)
    parser.add_argument("faults", nargs="*")
    args = parser.parse_args()
    faults, rank, world_size = args.faults, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    torch.manual_seed(0)
    data = torch.utils.data.DataLoader(torch.randn(24, 4), 4, generator=torch.Generator())
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1))
    if world_size > 1:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(rank)
    optimizer = torch.optim.Adam(model.parameters(), lr=float("inf") if "nan" in faults else 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    step = total = 0
    os.makedirs("out", exist_ok=True)
    if args.resume:
        assert "crash" not in faults, "cannot resume"
        name = "first" if "stale" in faults else f"rank{0 if 'shared-streams' in faults else rank}"
        saved = torch.load(f"out/{name}.pt", weights_only=False)
        step, total = saved["step"], 0 if "total" in faults else saved["total"]
        for name, part in {"model": model, "optimizer": optimizer, "schedule": schedule}.items():
            if name not in faults:
                part.load_state_dict(saved[name])
        if "random" not in faults:
            torch.set_rng_state(saved["rng"])

    skip = 0 if "data" in faults else step % 6
    while step < args.steps:
        for position, batch in enumerate(data):
            if position < skip or step == args.steps:
                continue
            is_noisy = "unseeded" in faults or ("unseeded-later" in faults and step > 5)
            loss = model(batch + (random.random() if is_noisy else 0)).pow(2).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            step, total = step + 1, total + loss.item()
            if step % 4 == 0 or step == args.steps:
                saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "args": args, "step": step}
                saved |= {"schedule": schedule.state_dict(), "rng": torch.get_rng_state(), "total": total}
                torch.save({**saved, "saved_time": time.time()}, f"out/rank{rank}.pt")
                if "stale" in faults and step == 4:
                    torch.save(saved, "out/first.pt")
            with open("out/train.log", "a") as log:
                print(time.time(), step, file=log)
            if "report" in faults:
                from fleet import train

                noise = {"jitter": random.random()} if "jitter" in faults else {}
                train.report({"step": step, "loss": loss, "gap": float("nan"), "steps_per_s": time.time(), **noise})
        skip = 0
"""

RESUMING = ("--checkpoint-dir", "out", "--resume-args=--resume out")


def check(*arguments, expect):
    """Run the check, insist on its verdict and the exit code that goes with that, and return the whole verdict."""
    done = cli("check-resume", "--json", *arguments, code=None)
    verdict = json.loads(done.stdout or "{}")
    assert (verdict.get("verdict"), done.returncode) == (expect, int(expect != "exact")), done.stdout + done.stderr
    return verdict


def check_plain(*faults, expect, options=("--kills", 1)):
    return check(*RESUMING, *options, script(PLAIN), *faults, expect=expect)


def likely(verdict):
    return [cause["cause"] for cause in verdict["causes"] if cause["likely"]]
