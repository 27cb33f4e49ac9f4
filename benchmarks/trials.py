"""A sweep of trials that do nothing but wait, the same under Fleet, under Ray and in bare forks."""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any


def run(library: str, journal: str, count: int, seconds: float, halving: bool = False, reuse: bool = False) -> None:
    def note(kind: str, **fields: object) -> None:
        with open(journal, "a") as file:
            file.write(json.dumps({"kind": kind, "time": time.monotonic(), **fields}) + "\n")

    def trial(config: dict[str, Any]) -> None:
        began = time.monotonic()
        time.sleep(seconds)
        note("trial", began=began, process=os.getpid())
        if library:
            importlib.import_module(f"{library}.tune").report({"score": config["x"]})

    if not library:
        began = time.monotonic()
        note("swept", began=began, right=_in_forks(trial, count))
        return
    tune = importlib.import_module(f"{library}.tune")
    scheduler = importlib.import_module(f"{library}.tune.schedulers").ASHAScheduler() if halving else None
    began = time.monotonic()
    results = tune.Tuner(
        trial,
        param_space={"x": tune.uniform(0, 1)},
        tune_config=tune.TuneConfig("max", "score", scheduler=scheduler, num_samples=count, reuse_actors=reuse),
        run_config=tune.RunConfig(verbose=0),
    ).fit()
    note("swept", began=began, right=sum(result.metrics["score"] == result.config["x"] for result in results))


def _in_forks(trial: Callable[[dict[str, Any]], None], count: int, at_once: int = 2) -> int:
    """The floor. Returns how many succeeded."""
    succeeded = 0
    for number in range(count + at_once):
        if number >= at_once:
            succeeded += os.wait()[1] == 0
        if number < count and os.fork() == 0:
            trial({})
            os._exit(0)
    return succeeded


if __name__ == "__main__":
    for module in sys.argv[3:]:
        importlib.import_module(module)
    # Ray's driver, too, has made its imports and connections before it is timed.
    run(sys.argv[1], os.devnull, 2, 0)
    run(sys.argv[1], **json.loads(sys.argv[2]))
