"""A sweep of trials that do nothing but wait, the same under Fleet and under Ray."""

import importlib
import json
import os
import sys
import time
from typing import Any


def run(library: str, journal: str, count: int, seconds: float, halving: bool = False) -> None:
    tune = importlib.import_module(f"{library}.tune")

    def note(kind: str, **fields: object) -> None:
        with open(journal, "a") as file:
            file.write(json.dumps({"kind": kind, "time": time.monotonic(), **fields}) + "\n")

    def trial(config: dict[str, Any]) -> None:
        began = time.monotonic()
        time.sleep(seconds)
        note("trial", began=began, process=os.getpid())
        importlib.import_module(f"{library}.tune").report({"score": config["x"]})

    scheduler = importlib.import_module(f"{library}.tune.schedulers").ASHAScheduler() if halving else None
    began = time.monotonic()
    results = tune.Tuner(
        trial,
        param_space={"x": tune.uniform(0, 1)},
        tune_config=tune.TuneConfig("max", "score", scheduler=scheduler, num_samples=count, reuse_actors=True),
        run_config=tune.RunConfig(verbose=0),
    ).fit()
    note("swept", began=began, right=sum(result.metrics["score"] == result.config["x"] for result in results))


if __name__ == "__main__":
    for module in sys.argv[2:]:
        importlib.import_module(module)
    run("fleet", os.devnull, 2, 0)  # Ray's driver, too, has made its imports and connections before it is timed.
    run("fleet", **json.loads(sys.argv[1]))
