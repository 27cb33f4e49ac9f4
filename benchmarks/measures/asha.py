"""How much of a random search's epochs ASHA needs, and how much accuracy it gives up: the digits example's sweep."""

import contextlib
import functools
import runpy
import tempfile

from benchmarks.bench import Bench
from benchmarks.table import Row, Series, Target, within
from benchmarks.workload import ROOT, check


def measure(bench: Bench) -> list[Row]:
    from fleet import tune

    bench.fleet()
    # Or else this repository would travel with the trials, and its `fleet` would keep them from being forked.
    bench.enter_context(contextlib.chdir(tempfile.mkdtemp(dir=bench.folder)))
    example = runpy.run_path(str(ROOT / "examples/tune_digits.py"))
    training, validation, _ = example["load_splits"]()
    count, epochs = bench.size(64, 8), example["EPOCHS"]

    def search(seeds: list[int], halving: bool) -> tuple[float, int]:
        """The best trial's last validation accuracy, and the epochs of all."""
        scheduler = tune.schedulers.ASHAScheduler(max_t=epochs, grace_period=3, reduction_factor=3) if halving else None
        searcher = tune.search.BasicVariantGenerator(random_state=len(seeds))
        seeds.append(len(seeds))
        results = tune.Tuner(
            tune.with_parameters(example["train"], training=training, validation=validation),
            param_space=example["SPACE"],
            tune_config=tune.TuneConfig("max", "accuracy", searcher, scheduler, count),
            run_config=tune.RunConfig(verbose=0, checkpoint_config=tune.CheckpointConfig(num_to_keep=1)),
        ).fit()
        spent = sum(len(result.metrics_history) for result in results)
        check(results.num_terminated == count and (halving or spent == count * epochs), f"wrong trials: {results}")
        return 100 * results.get_best_result().metrics["accuracy"], spent

    halved, full = bench.rounds(5, functools.partial(search, [], True), functools.partial(search, [], False))
    shortfall = [whole[0] - ours[0] for ours, whole in zip(halved, full, strict=True)]
    accuracies = Series([a for a, _ in halved], "%"), Series([a for a, _ in full], "%", "random search")
    spent = Series([n for _, n in halved], "epochs"), Series([n for _, n in full], "epochs", "random search")
    return [
        Row("ASHA's best accuracy on the digits", *accuracies),
        Row("its shortfall, in the worst seed", Series([max(shortfall)], "points"), target=Target("at most 1", most=1)),
        within("ASHA's epochs", *spent, 0.333),
    ]
